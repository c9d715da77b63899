// Shows a failure that several folders hold once, and judges the shards of a run together.
#include "cli/report/merge.hpp"

#include <fmt/core.h>

#include "cli/common/console.hpp"
#include "fixtures/text.hpp"
#include "runner/diagnose/causes.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

using Strings = std::vector<std::string>;

// For each kernel.
constexpr size_t kMostFailures = 40;
constexpr size_t kMostUnshrunk = 3;
constexpr size_t kMostShardsNamed = 10;

Failure unshrunk(const Kernel& kernel, const Result& result) {
  return {
      .result = result,
      .original = result.c,
      .after = result.after,
      .hints = {result.after.empty() ? "the run did not shrink this case; --shrink does"
                                     : "the run did not shrink this case"},
      .reproduce = reproducer(kernel, {}, result.c,
                              result.after.empty() ? result.property : "accuracy", result.after)};
}

struct Sighting {
  const FolderPart* part;
  Failure failure;
  const Result* first;  // as it was found
};

std::vector<Sighting> sightings(const std::vector<FolderPart>& parts, size_t index,
                                const Kernel& kernel) {
  std::vector<Sighting> all;
  for (const FolderPart& part : parts) {
    if (part.kernel != index) continue;
    for (const Failure& failure : part.failures) {
      const auto first = std::ranges::find(part.failed, failure.result.index, &Result::index);
      all.push_back({&part, failure, first == part.failed.end() ? &failure.result : &*first});
    }
    for (size_t i = 0; part.failures.empty() && i < std::min(part.failed.size(), kMostUnshrunk);
         ++i)
      all.push_back({&part, unshrunk(kernel, part.failed[i]), &part.failed[i]});
  }
  // The earliest case stands for its cause, as in a run that was not split.
  std::ranges::stable_sort(all, {}, [](const Sighting& x) {
    return std::pair(x.part->failures.empty(), x.first->index);
  });
  return all;
}

// Each folder has grouped its own failures already.
bool belongs(const Sighting& x, const std::vector<const Sighting*>& group) {
  const Sighting& leader = *group[0];
  const bool shrunk = x.failure.runs > 1 && leader.failure.runs > 1;
  if (shrunk && x.part != leader.part && have_one_cause(leader.failure, x.failure)) return true;
  return std::ranges::any_of(group, [&](const Sighting* y) {
    return x.failure.reproduce == y->failure.reproduce ||
           (x.part != y->part && x.part->shards > 1 && look_alike(*x.first, *y->first) &&
            x.part->plan == y->part->plan);
  });
}

// Shards and plans add up. A copy, a retry or another split of one plan holds the same cases again.
int64_t count_cases(const std::vector<const Sighting*>& group) {
  std::map<std::string, std::map<int64_t, std::map<int64_t, int64_t>>> plans;
  for (const Sighting* x : group) {
    int64_t& cases = plans[x->part->plan][x->part->shards][x->part->shard];
    cases = std::max(cases, x->failure.cases);
  }
  int64_t total = 0;
  for (const auto& [plan, splits] : plans) {
    int64_t most = 0;
    for (const auto& [count, shards] : splits) {
      int64_t sum = 0;
      for (const auto& [shard, cases] : shards) sum += cases;
      most = std::max(most, sum);
    }
    total += most;
  }
  return total;
}

std::vector<Failure> distinct_failures(const std::vector<Sighting>& all) {
  std::vector<std::vector<const Sighting*>> groups;
  for (const Sighting& x : all) {
    const auto group = std::ranges::find_if(groups, [&](const auto& g) { return belongs(x, g); });
    if (group != groups.end()) {
      group->push_back(&x);
    } else if (groups.size() < kMostFailures) {
      groups.push_back({&x});
    }
  }
  std::vector<Failure> failures;
  for (const auto& group : groups)
    failures.emplace_back(group[0]->failure).cases = count_cases(group);
  return failures;
}

std::string incomplete(const FolderPart& part) {
  const std::string shard = fmt::format("shard {}/{}", part.shard, part.shards);
  const std::string what = (part.shards > 1 ? shard : "the run") + " in " + part.folder;
  return part.verdict == "unfinished" ? what + " did not finish"
                                      : fmt::format("{} holds {} of its {}", what, part.results,
                                                    counted(part.recorded, "result"));
}

void take_verdict(const FolderPart& part, Summary& summary) {
  if (part.fresh > 0) summary.seconds += part.seconds;
  if (part.shards == 1 && !part.complete()) add_once(summary.omissions, incomplete(part));
  if (part.verdict == "fail" && summary.verdict() != Verdict::failed) {
    summary.alarms.push_back({"failed", "the run in " + part.folder + " recorded a failure"});
  } else if (!contains({"pass", "fail", "unfinished"}, part.verdict)) {
    add_once(summary.omissions,
             part.gap.empty() ? "the run's verdict was " + part.verdict : part.gap);
  }
}

// `shards` belong to one run, and `whole` holds their results. A shard that was tried again needs
// to be complete only once.
Strings gaps_of_split(const std::vector<const FolderPart*>& shards, Summary& whole,
                      const Signature& signature, bool name_the_run) {
  std::set<int64_t> present;
  std::set<int64_t> complete;
  for (const FolderPart* part : shards) {
    present.insert(part->shard);
    if (!part->complete()) continue;
    complete.insert(part->shard);
    whole.asked = part->asked;
  }
  Strings gaps;
  for (const FolderPart* part : shards) {
    if (!complete.contains(part->shard)) gaps.push_back(incomplete(*part));
  }
  const int64_t count = shards[0]->shards;
  Strings missing;
  for (int64_t i = 1; i <= count && missing.size() <= kMostShardsNamed; ++i) {
    if (present.contains(i)) continue;
    missing.push_back(missing.size() < kMostShardsNamed ? fmt::format("{}/{}", i, count)
                                                        : "and more");
  }
  if (!missing.empty()) {
    gaps.push_back((missing.size() == 1 ? "missing shard: " : "missing shards: ") +
                   join(missing, ", ") +
                   (name_the_run ? ", to go with `" + shards[0]->command + "`" : ""));
  }
  whole.hold_to_asked(signature);
  if (gaps.empty() && whole.verdict() == Verdict::unchecked) gaps.push_back(whole.gap());
  return gaps;
}

}  // namespace

void merge(const std::vector<FolderPart>& parts, Wholes wholes, Report& report) {
  std::map<Wholes::key_type, std::vector<const FolderPart*>> splits;
  std::map<std::string, int> splits_of_kernel;
  for (const FolderPart& part : parts) {
    KernelReport& entry = report.kernels[part.kernel];
    take_verdict(part, entry.summary);
    if (part.shards == 1) continue;
    auto& shards = splits[{part.plan, part.shards}];
    splits_of_kernel[entry.kernel.name] += shards.empty();
    shards.push_back(&part);
  }
  for (const auto& [key, shards] : splits) {
    const Kernel& kernel = report.kernels[shards[0]->kernel].kernel;
    const Strings gaps =
        gaps_of_split(shards, wholes[key], kernel.op->signature, splits_of_kernel[kernel.name] > 1);
    std::set<size_t> entries;
    for (const FolderPart* part : shards) entries.insert(part->kernel);
    for (const size_t i : entries) {
      for (const auto& gap : gaps) add_once(report.kernels[i].summary.omissions, gap);
    }
  }
  for (size_t i = 0; i < report.kernels.size(); ++i) {
    KernelReport& entry = report.kernels[i];
    entry.summary.failures = distinct_failures(sightings(parts, i, entry.kernel));
    // Each run has been judged by itself on whether its weak tensors leave a gap.
    entry.summary.evidence.clear();
  }
}

}  // namespace attncheck
