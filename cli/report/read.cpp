// Reads the folders of runs, finished or not, and merges them.
#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <unordered_set>

#include "cli/console.hpp"
#include "cli/report/lines.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using nlohmann::json;
using Strings = std::vector<std::string>;
namespace fs = std::filesystem;

// For each kernel.
constexpr size_t kMostFailures = 40;
constexpr size_t kMostUnshrunk = 3;
constexpr size_t kMostShardsNamed = 10;

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::find(list.begin(), list.end(), item) == list.end()) list.push_back(item);
}

void add_remarks(std::vector<Remark>& remarks, const json& object, const char* key) {
  for (const json& remark : object.value(key, json::array()))
    add_once(remarks, {.kind = remark.at("kind"), .text = remark.at("text")});
}

Failure unshrunk(const Kernel& kernel, const Result& result) {
  Strings words{"attncheck",  "repro",         result.c.line(), "--kernel",   kernel.name,
                "--property", result.property, "--device",      kernel.device};
  words.insert(words.end(), kernel.flags.begin(), kernel.flags.end());
  for (auto& word : words) word = shell_quote(word);
  return {.result = result,
          .original = result.c,
          .hints = {"the run did not shrink this case; --shrink does"},
          .reproduce = join(words, " ")};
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

class Merger {
 public:
  void add(const fs::path& folder) {
    if (!fs::is_regular_file(folder / "run.json")) {
      throw UsageError(fmt::format("{} holds no run.json: give a folder that --out has filled",
                                   folder.string()));
    }
    const std::string text = join(read_lines(folder / "run.json"), "\n");
    Parts parts;
    reading(folder / "run.json", [&] { parts = read_run(json::parse(text)); });
    read_results(folder / "results.jsonl", parts);
    for (const auto& [name, part] : parts) conclude(folder, part);
  }

  Report finish() && {
    for (const auto& [run, shards] : shards_) name_missing(shards);
    // Each run has judged by itself whether its weak tensors leave a gap.
    for (KernelReport& entry : report_.kernels) entry.summary.evidence.clear();
    return std::move(report_);
  }

 private:
  // What one folder holds of one kernel.
  struct Part {
    size_t kernel;
    std::string verdict;
    std::string gap;
    int64_t recorded;  // how many results run.json says that there are
    double seconds;
    int64_t results = 0;
    int64_t fresh = 0;  // those that no earlier folder had
    bool shrunk = false;
    std::vector<Result> failed;
  };
  using Parts = std::map<std::string, Part>;

  struct Shards {
    int64_t count = 0;
    std::set<int64_t> seen;
    std::set<size_t> kernels;
  };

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
    kernels.back().summary.inapplicable = entry.value("inapplicable", Strings());
    return kernels.size() - 1;
  }

  Parts read_run(const json& run) {
    check_format(run);
    add_once(report_.commands, run.at("command").get<std::string>());
    add_remarks(report_.remarks, run, "remarks");
    Parts parts;
    for (const json& entry : run.at("kernels")) {
      const size_t kernel = find_or_add(entry);
      parts[entry.at("name")] = {.kernel = kernel,
                                 .verdict = entry.at("verdict"),
                                 .gap = entry.value("gap", ""),
                                 .recorded = entry.value("results", int64_t{0}),
                                 .seconds = entry.value("seconds", 0.0)};
      Summary& summary = report_.kernels[kernel].summary;
      add_remarks(summary.alarms, entry, "alarms");
      add_remarks(summary.remarks, entry, "remarks");
      Shards& shards = shards_[json{entry.at("name"), entry.at("device"), run.at("seed"),
                                    run.at("shards"), run.value("selection", "")}
                                   .dump()];
      shards.count = run.at("shards");
      shards.seen.insert(run.at("shard").get<int64_t>());
      shards.kernels.insert(kernel);
    }
    return parts;
  }

  void read_results(const fs::path& path, Parts& parts) {
    const bool killed = std::ranges::any_of(
        parts, [](const auto& part) { return part.second.verdict == "unfinished"; });
    if (killed && !fs::exists(path)) return;
    Strings lines = read_lines(path);
    const auto blank = [](const auto& x) {
      return x.find_first_not_of(" \t") == std::string::npos;
    };
    while (!lines.empty() && blank(lines.back())) lines.pop_back();
    if (killed && !lines.empty() && !json::accept(lines.back())) lines.pop_back();
    for (size_t i = 0; i < lines.size(); ++i) {
      if (blank(lines[i])) continue;
      reading(fmt::format("{}:{}", path.string(), i + 1),
              [&] { add_line(json::parse(lines[i]), parts); });
    }
  }

  void add_line(const json& line, Parts& parts) {
    check_format(line);
    const auto named = parts.find(line.at("kernel"));
    if (named == parts.end()) throw UsageError("run.json does not list this line's kernel");
    Part& part = named->second;
    KernelReport& entry = report_.kernels[part.kernel];
    const Result result = read_result(entry.kernel, line);
    if (line.contains("failure")) {
      part.shrunk = true;
      return add_failure(entry, read_failure(result, line.at("failure")));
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
    if (result.outcome == Outcome::fail && part.failed.size() < kMostUnshrunk)
      part.failed.push_back(result);
  }

  static void add_failure(KernelReport& entry, Failure failure) {
    auto& failures = entry.summary.failures;
    const auto same = [&](const Failure& f) { return f.reproduce == failure.reproduce; };
    if (failures.size() < kMostFailures && std::ranges::none_of(failures, same))
      failures.push_back(std::move(failure));
  }

  void conclude(const fs::path& folder, const Part& part) {
    KernelReport& entry = report_.kernels[part.kernel];
    Summary& summary = entry.summary;
    if (part.fresh > 0) summary.seconds += part.seconds;
    if (!part.shrunk) {
      for (const Result& result : part.failed) add_failure(entry, unshrunk(entry.kernel, result));
    }
    const auto omit = [&](const std::string& text) { add_once(summary.omissions, text); };
    if (part.verdict == "unfinished") {
      omit(fmt::format("the run in {} did not finish", folder.string()));
    } else if (part.results < part.recorded) {
      omit(fmt::format("{} holds {} of its {}", folder.string(), part.results,
                       counted(part.recorded, "result")));
    }
    if (part.verdict == "fail" && summary.verdict() != Verdict::failed) {
      summary.alarms.push_back({"failed", "the run in " + folder.string() + " recorded a failure"});
    } else if (!contains({"pass", "fail", "unfinished"}, part.verdict)) {
      omit(part.gap.empty() ? "the run's verdict was " + part.verdict : part.gap);
    }
  }

  void name_missing(const Shards& shards) {
    Strings missing;
    for (int64_t i = 1; i <= shards.count && missing.size() <= kMostShardsNamed; ++i) {
      if (shards.seen.contains(i)) continue;
      missing.push_back(missing.size() < kMostShardsNamed ? fmt::format("{}/{}", i, shards.count)
                                                          : "and more");
    }
    if (missing.empty()) return;
    for (const size_t kernel : shards.kernels) {
      add_once(
          report_.kernels[kernel].summary.omissions,
          (missing.size() == 1 ? "missing shard: " : "missing shards: ") + join(missing, ", "));
    }
  }

  Report report_;
  std::unordered_set<std::string> seen_;
  std::map<std::string, Shards> shards_;  // by kernel and run
};

}  // namespace

Report read_report(const std::vector<std::string>& folders) {
  Merger merger;
  for (const auto& folder : folders) merger.add(folder);
  return std::move(merger).finish();
}

}  // namespace attncheck
