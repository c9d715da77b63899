// Shows a failure that several folders hold once, and the gravest first.
#include <map>
#include <tuple>

#include "cli/report/merge.hpp"
#include "runner/diagnose/causes.hpp"
#include "runner/diagnose/trigger.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

// For each kernel: nobody reads more, and the page must stay small.
constexpr size_t kMostFailures = 40;
// For each folder whose run did not live to group its failures, which mostly have one cause.
constexpr size_t kMostUnshrunk = 3;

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

// A failure as one folder has it.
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
  // The gravest sighting stands for its cause. Of several, the earliest does, as in one run.
  std::ranges::stable_sort(all, {}, [](const Sighting& x) {
    return std::tuple(x.part->failures.empty(), rank_of(x.failure), x.first->index);
  });
  return all;
}

// Whether a run that knew the first would have put the second down to it.
bool accounts_for(const Failure& known, const Failure& other) {
  const auto trigger = trigger_of(known);
  return trigger && holds(*trigger, other.result.c) && look_alike(known.result, other.result) &&
         mark_of(known.result.findings[0]) == mark_of(other.result.findings[0]);
}

// Each folder has grouped its own failures already.
bool belongs(const Sighting& x, const std::vector<const Sighting*>& group) {
  const Sighting& leader = *group[0];
  const bool shrunk = x.failure.runs > 1 && leader.failure.runs > 1;
  if (shrunk && x.part != leader.part && have_one_cause(leader.failure, x.failure)) return true;
  return std::ranges::any_of(group, [&](const Sighting* y) {
    if (x.failure.reproduce == y->failure.reproduce) return true;
    if (x.part == y->part || x.part->run.shards == 1 || x.part->plan != y->part->plan) return false;
    // Triggers tell apart two faults that have one symptom.
    const bool triggered = !x.failure.trigger.empty() && !y->failure.trigger.empty();
    return triggered ? accounts_for(y->failure, x.failure) : look_alike(*x.first, *y->first);
  });
}

// Shrinking can end at different sizes of one fault.
std::string common_trigger(const std::vector<const Sighting*>& group) {
  auto common = trigger_of(group[0]->failure);
  if (!common) return "";
  for (const Sighting* x : group) {
    const auto own = trigger_of(x->failure);
    if (own && !holds(*common, x->failure.result.c)) common = widened(*common, *own);
  }
  return to_string(*common);
}

// Shards and plans add up. A copy, a retry or another split of one plan holds the same cases again.
int64_t count_cases(const std::vector<const Sighting*>& group) {
  std::map<std::string, std::map<int64_t, std::map<int64_t, int64_t>>> plans;
  for (const Sighting* x : group) {
    int64_t& cases = plans[x->part->plan][x->part->run.shards][x->part->run.shard];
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

}  // namespace

std::vector<Failure> distinct_failures(const std::vector<FolderPart>& parts, size_t index,
                                       const Kernel& kernel) {
  const std::vector<Sighting> all = sightings(parts, index, kernel);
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
  for (const auto& group : groups) {
    Failure& failure = failures.emplace_back(group[0]->failure);
    failure.cases = count_cases(group);
    failure.trigger = common_trigger(group);
  }
  std::ranges::stable_sort(failures, {}, rank_of);
  return failures;
}

}  // namespace attncheck
