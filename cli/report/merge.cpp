// Makes one report of several folders: whole runs, shards, retries and copies.
#include "cli/report/merge.hpp"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <unordered_set>

#include "cli/common/console.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using Strings = std::vector<std::string>;
namespace fs = std::filesystem;

constexpr size_t kMostShardsNamed = 10;  // a run may be split into a million

// The shards of one run.
struct SplitRun {
  std::vector<const FolderPart*> shards;
  Summary whole;  // of all their results
};

// The folder itself, or the shards that a campaign has put into it.
std::set<fs::path> runs_in(const fs::path& folder) {
  if (!fs::is_directory(folder) || fs::exists(folder / kRunFile)) return {folder};
  std::set<fs::path> shards;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.filename().string().starts_with("shard-") && fs::exists(path / kRunFile))
      shards.insert(path);
  }
  return shards.empty() ? std::set{folder} : shards;
}

// All that decides which cases are drawn and how they are judged. Shards may differ in their GPU.
std::string plan_of(const RunInfo& run, const KernelRecord& record) {
  const Kernel& k = record.kernel;
  return nlohmann::json{run.seed, run.selection, run.version,   k.name,    k.op->signature.name,
                        k.device, k.profile,     record.domain, k.options, k.flags,
                        k.learned}
      .dump();
}

std::string incomplete(const FolderPart& part) {
  const std::string shard = fmt::format("shard {}/{}", part.run.shard + 1, part.run.shards);
  const std::string what = (part.run.shards > 1 ? shard : "the run") + " in " + part.folder;
  if (part.ending.is_unfinished()) return what + " did not finish: run it again";
  return fmt::format("{} holds {} of its {}: copy the folder anew, or run it again", what,
                     part.lines, counted(part.due(), "result"));
}

// What a run that failed left out. Of many shards that ended early for one reason, one is named.
void take_omissions(const FolderPart& part, Summary& summary) {
  const auto wording = [](const std::string& text) { return split(text, "0123456789"); };
  for (std::string text : part.ending.summary.omissions) {
    if (part.run.shards > 1)
      text = fmt::format("in shard {}/{}, {}", part.run.shard + 1, part.run.shards, text);
    if (std::ranges::count(summary.omissions, wording(text), wording) == 0)
      summary.omissions.push_back(text);
  }
}

void take_verdict(const FolderPart& part, Summary& summary) {
  const Ending& ending = part.ending;
  if (part.fresh_lines > 0) summary.seconds += ending.summary.seconds;
  if (part.run.shards == 1 && !part.complete()) add_once(summary.omissions, incomplete(part));
  if (ending.verdict == "fail") take_omissions(part, summary);
  // Any gap of a shard but its omissions may be filled by the other shards.
  const std::string gap = ending.asked ? join(ending.summary.omissions, "\n") : ending.gap;
  if (ending.asked && ending.verdict == "unchecked" && gap.empty()) return;
  if (ending.verdict == "fail" && summary.verdict() != Verdict::failed) {
    summary.alarms.push_back({"failed", "the run in " + part.folder + " recorded a failure"});
  } else if (!contains({"pass", "fail", "unfinished"}, ending.verdict)) {
    add_once(summary.omissions,
             gap.empty() ? "the run's verdict was " + ending.verdict + ": run it again" : gap);
  }
}

// A shard that was tried again needs to be complete only once.
Strings gaps_of(SplitRun& split, const Signature& signature, bool name_the_run) {
  auto& [shards, whole] = split;
  std::set<int64_t> present;
  std::set<int64_t> complete;
  for (const FolderPart* part : shards) {
    present.insert(part->run.shard);
    if (!part->complete()) continue;
    complete.insert(part->run.shard);
    whole.asked = part->ending.asked.value_or(Asked());
  }
  Strings gaps;
  for (const FolderPart* part : shards) {
    if (!complete.contains(part->run.shard)) gaps.push_back(incomplete(*part));
  }
  const int64_t count = shards[0]->run.shards;
  Strings missing;
  for (int64_t i = 0; i < count && missing.size() <= kMostShardsNamed; ++i) {
    if (present.contains(i)) continue;
    missing.push_back(missing.size() < kMostShardsNamed ? fmt::format("{}/{}", i + 1, count)
                                                        : "and more");
  }
  if (!missing.empty()) {
    gaps.push_back((missing.size() == 1 ? "missing shard: " : "missing shards: ") +
                   join(missing, ", ") +
                   (name_the_run ? ", to go with `" + shards[0]->run.command + "`" : "") +
                   ". Run what is missing with --shard, and give `report` all the folders");
  }
  whole.hold_to_asked(signature);
  if (gaps.empty() && whole.verdict() == Verdict::unchecked) gaps.push_back(whole.gap());
  return gaps;
}

class Merger {
 public:
  void add(const fs::path& folder) {
    const RunRecord run = read_run(folder);
    add_once(report_.commands, run.info.command);
    for (const Remark& remark : run.info.remarks) add_once(report_.remarks, remark);
    current_.clear();
    for (const KernelRecord& record : run.kernels) {
      current_[record.kernel.name] = {.folder = folder,
                                      .kernel = add_kernel(record),
                                      .plan = plan_of(run.info, record),
                                      .run = run.info,
                                      .ending = record.ending};
    }
    read_records(folder, run, [&](const LineRecord& line) {
      std::visit([&](const auto& record) { this->add_line(record); }, line);
    });
    for (auto& [name, part] : current_) parts_.push_back(std::move(part));
  }

  Report finish() && {
    for (const FolderPart& part : parts_) take_verdict(part, report_.kernels[part.kernel].summary);
    judge_split_runs();
    for (size_t i = 0; i < report_.kernels.size(); ++i) {
      KernelReport& entry = report_.kernels[i];
      entry.summary.failures = distinct_failures(parts_, i, entry.kernel);
      // Each run has been judged by itself on whether its weak tensors leave a gap.
      entry.summary.evidence.clear();
    }
    return std::move(report_);
  }

 private:
  // Returns its place in the report, where an earlier folder may have put it.
  size_t add_kernel(const KernelRecord& record) {
    const auto identity = [](const Kernel& k) {
      return std::tie(k.name, k.op, k.device, k.device_name, k.versions, k.profile, k.learned);
    };
    auto& kernels = report_.kernels;
    auto entry = std::ranges::find_if(
        kernels, [&](const auto& x) { return identity(x.kernel) == identity(record.kernel); });
    if (entry == kernels.end()) entry = kernels.insert(entry, {record.kernel, record.domain});
    const Summary& recorded = record.ending.summary;
    for (const auto& x : recorded.alarms) add_once(entry->summary.alarms, x);
    for (const auto& x : recorded.remarks) add_once(entry->summary.remarks, x);
    for (const auto& x : recorded.inapplicable) add_once(entry->summary.inapplicable, x);
    return entry - kernels.begin();
  }

  // Counts a line, and returns whether it is the first of its kernel with that identity.
  bool count_line(FolderPart& part, const std::string& identity) {
    const bool fresh = seen_.insert(fmt::format("{} {}", part.kernel, identity)).second;
    ++part.lines;
    part.fresh_lines += fresh;
    return fresh;
  }

  void add_line(const Result& result) {
    FolderPart& part = current_.at(result.kernel);
    KernelReport& entry = report_.kernels[part.kernel];
    const bool fresh = count_line(part, fmt::format("{} {} {} {}", result.index, result.property,
                                                    to_string(result.outcome), result.c.keys));
    entry.figures.add(result, !fresh);
    if (fresh) entry.summary.add(result);
    if (part.run.shards > 1) splits_[{part.plan, part.run.shards}].whole.add(result);
    if (result.outcome == Outcome::fail) part.failed.push_back(result);
  }

  void add_line(const Failure& failure) {
    current_.at(failure.result.kernel).failures.push_back(failure);
  }

  void add_line(const MeasurementRecord& record) {
    Measurement m = record.measurement;
    FolderPart& part = current_.at(m.kernel);
    if (!count_line(part, as_json(record).dump())) return;
    if (record.peer) m.kernel = *record.peer;
    if (!record.peer) report_.kernels[part.kernel].summary.add(m);
    report_.measurements.push_back({part.kernel, record.peer.has_value(), part.folder, m});
  }

  void judge_split_runs() {
    std::map<std::string, int> splits_of_kernel;
    for (const FolderPart& part : parts_) {
      if (part.run.shards == 1) continue;
      auto& shards = splits_[{part.plan, part.run.shards}].shards;
      splits_of_kernel[report_.kernels[part.kernel].kernel.name] += shards.empty();
      shards.push_back(&part);
    }
    for (auto& [key, split] : splits_) {
      const Kernel& kernel = report_.kernels[split.shards[0]->kernel].kernel;
      const Strings gaps = gaps_of(split, kernel.op->signature, splits_of_kernel[kernel.name] > 1);
      std::set<size_t> entries;
      for (const FolderPart* part : split.shards) entries.insert(part->kernel);
      for (const size_t i : entries) {
        for (const auto& gap : gaps) add_once(report_.kernels[i].summary.omissions, gap);
      }
    }
  }

  Report report_;
  std::map<std::string, FolderPart> current_;  // of the folder being read, by the kernel's name
  std::vector<FolderPart> parts_;              // of the folders before it
  std::unordered_set<std::string> seen_;
  std::map<std::pair<std::string, int64_t>, SplitRun> splits_;  // by plan and number of shards
};

}  // namespace

Report read_report(const std::vector<std::string>& folders) {
  Merger merger;
  for (const auto& folder : folders) {
    for (const auto& run : runs_in(folder)) merger.add(run);
  }
  return std::move(merger).finish();
}

}  // namespace attncheck
