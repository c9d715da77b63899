// Reads the folders of runs, finished or not.
#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <set>
#include <unordered_set>

#include "cli/report/merge.hpp"
#include "runner/results/records.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/files/read_json.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using nlohmann::json;
using Strings = std::vector<std::string>;
namespace fs = std::filesystem;

void add_remarks(std::vector<Remark>& remarks, const json& object, const char* key) {
  for (const json& remark : object.value(key, json::array()))
    add_once(remarks, {.kind = remark.at("kind"), .text = remark.at("text")});
}

// Gives whatever goes wrong in `read` its place.
void reading(const std::string& place, const std::function<void()>& read) {
  try {
    read();
  } catch (const json::exception& error) {
    const std::string cause = error.what();
    throw UsageError(place + ": " + cause.substr(cause.find(']') + 2, 200));
  } catch (const UsageError& error) {
    throw UsageError(place + ": " + error.what());
  }
}

FolderPart read_part(const json& run, const json& entry, size_t kernel) {
  // All that decides which cases are drawn and how they are judged. Shards may differ in their GPU.
  json plan{run.at("seed"), run.value("selection", ""), run.value("attncheck", "")};
  for (const char* key : {"name", "op", "device", "profile", "domain", "options", "flags"})
    plan.push_back(entry.value(key, json()));
  FolderPart part{
      .kernel = kernel,
      .plan = plan.dump(),
      .command = run.at("command"),
      .shard = run.at("shard"),
      .shards = run.at("shards"),
      .verdict = entry.at("verdict"),
      .gap = entry.value("gap", ""),
      .recorded = entry.value("results", int64_t{0}) + entry.value("measurements", int64_t{0}),
      .seconds = entry.value("seconds", 0.0)};
  if (part.shard < 1 || part.shard > part.shards)
    throw UsageError(fmt::format("there is no shard {}/{}", part.shard, part.shards));
  if (entry.contains("asked")) {
    const json& asked = entry.at("asked");
    part.asked = {.properties = asked.at("properties"),
                  .dtypes = asked.at("dtypes"),
                  .gradients = asked.at("gradients")};
    for (const auto& name : part.asked.dtypes) parse_dtype(name);
    // Any other gap of a shard may be filled by the rest.
    part.gap = join(entry.at("omissions"), "\n");
    if (part.verdict == "unchecked" && part.gap.empty()) part.verdict = "pass";
  }
  return part;
}

class Reader {
 public:
  void add(const fs::path& folder) {
    if (!fs::is_regular_file(folder / kRunFile)) {
      throw UsageError(fmt::format("{} holds no run.json: give a folder that --out has filled",
                                   folder.string()));
    }
    const std::string text = join(read_lines(folder / kRunFile), "\n");
    Parts parts;
    reading(folder / kRunFile, [&] { parts = read_run(parse_json(text)); });
    for (auto& [name, part] : parts) part.folder = folder;
    read_file(folder / kResultsFile, parts, &Reader::add_result);
    if (fs::exists(folder / kMeasurementsFile))
      read_file(folder / kMeasurementsFile, parts, &Reader::add_measurement);
    for (auto& [name, part] : parts) parts_.push_back(std::move(part));
  }

  Report finish() && {
    merge(parts_, std::move(wholes_), report_);
    return std::move(report_);
  }

 private:
  using Parts = std::map<std::string, FolderPart>;  // of one folder, by the kernel's name

  size_t find_or_add(const json& entry) {
    const Kernel kernel{.name = entry.at("name"),
                        .flags = entry.value("flags", Strings()),
                        .op = &find_operator(entry.at("op").get<std::string>()),
                        .device = entry.at("device"),
                        .device_name = entry.at("device_name"),
                        .versions = entry.at("versions"),
                        .profile = entry.at("profile"),
                        .notes = entry.at("notes")};
    const auto identity = [](const Kernel& k) {
      return std::tie(k.name, k.op, k.device, k.device_name, k.versions, k.profile);
    };
    auto& kernels = report_.kernels;
    for (size_t i = 0; i < kernels.size(); ++i) {
      if (identity(kernels[i].kernel) == identity(kernel)) return i;
    }
    kernels.push_back({.kernel = kernel, .domain = entry.at("domain")});
    return kernels.size() - 1;
  }

  Parts read_run(const json& run) {
    check_format(run);
    add_once(report_.commands, run.at("command").get<std::string>());
    add_remarks(report_.remarks, run, "remarks");
    Parts parts;
    for (const json& entry : run.at("kernels")) {
      const size_t kernel = find_or_add(entry);
      parts[entry.at("name")] = read_part(run, entry, kernel);
      Summary& summary = report_.kernels[kernel].summary;
      add_remarks(summary.alarms, entry, "alarms");
      add_remarks(summary.remarks, entry, "remarks");
      for (const auto& name : entry.value("inapplicable", Strings()))
        add_once(summary.inapplicable, name);
    }
    return parts;
  }

  void read_file(const fs::path& path, Parts& parts,
                 void (Reader::*add_line)(const json&, FolderPart&)) {
    const bool killed = std::ranges::any_of(
        parts, [](const auto& part) { return part.second.verdict == "unfinished"; });
    if ((killed || parts.empty()) && !fs::exists(path)) return;
    Strings lines = read_lines(path);
    const auto blank = [](const auto& x) {
      return x.find_first_not_of(" \t") == std::string::npos;
    };
    while (!lines.empty() && blank(lines.back())) lines.pop_back();
    if (killed && !lines.empty() && !json::accept(lines.back())) lines.pop_back();
    for (size_t i = 0; i < lines.size(); ++i) {
      if (blank(lines[i])) continue;
      reading(fmt::format("{}:{}", path.string(), i + 1), [&] {
        const json line = parse_json(lines[i]);
        check_format(line);
        const auto named = parts.find(line.at("kernel"));
        if (named == parts.end()) throw UsageError("run.json does not list this line's kernel");
        (this->*add_line)(line, named->second);
      });
    }
  }

  void add_measurement(const json& line, FolderPart& part) {
    KernelReport& entry = report_.kernels[part.kernel];
    Measured measured{.kernel = part.kernel,
                      .peer = line.contains("peer"),
                      .folder = part.folder,
                      .measurement = read_measurement(entry.kernel, line)};
    ++part.results;
    if (!seen_.insert(std::to_string(part.kernel) + line.dump()).second) return;
    ++part.fresh;
    if (!measured.peer) entry.summary.add(measured.measurement);
    report_.measurements.push_back(std::move(measured));
  }

  void add_result(const json& line, FolderPart& part) {
    KernelReport& entry = report_.kernels[part.kernel];
    const Result result = read_result(entry.kernel, line);
    if (line.contains("failure")) {
      part.failures.push_back(read_failure(result, line.at("failure")));
      return;
    }
    const bool fresh =
        seen_
            .insert(fmt::format("{} {} {} {} {}", part.kernel, result.index, result.property,
                                to_string(result.outcome), line.at("case").get<std::string>()))
            .second;
    ++part.results;
    part.fresh += fresh;
    entry.figures.add(result, !fresh);
    if (fresh) entry.summary.add(result);
    if (part.shards > 1) wholes_[{part.plan, part.shards}].add(result);
    if (result.outcome == Outcome::fail) part.failed.push_back(result);
  }

  Report report_;
  std::unordered_set<std::string> seen_;
  std::vector<FolderPart> parts_;
  Wholes wholes_;
};

// The folder itself, or the shards that a campaign has put into it.
std::set<fs::path> runs_in(const fs::path& folder) {
  if (!fs::is_directory(folder) || fs::exists(folder / kRunFile)) return {folder};
  std::set<fs::path> shards;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path& path = entry.path();
    if (path.filename().string().starts_with("shard-") && fs::exists(path / kRunFile)) {
      shards.insert(path);
    }
  }
  return shards.empty() ? std::set{folder} : shards;
}

}  // namespace

Report read_report(const std::vector<std::string>& folders) {
  Reader reader;
  for (const auto& folder : folders) {
    for (const auto& run : runs_in(folder)) reader.add(run);
  }
  return std::move(reader).finish();
}

}  // namespace attncheck
