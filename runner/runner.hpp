// Draws and checks the cases of kernels on several threads. Results come out in the order of their
// cases, whatever the number of threads.
#pragma once

#include <functional>

#include "runner/diagnose/triage.hpp"
#include "runner/results/summary.hpp"

namespace attncheck::inline runner {

struct GivenCase {
  const Property* property;
  Case c;

  bool operator==(const GivenCase&) const = default;
};

struct Plan {
  std::vector<std::string> properties;  // empty: all but `sanitizer`
  std::string where;
  std::vector<Layer> layers;  // of the one model that `workloads` draws; empty: any
  uint64_t seed = 0;
  int64_t cases = 0;            // 0: the device's default, or no limit when `seconds` is set
  double seconds = 0;           // 0: no limit
  int64_t sanitized_cases = 0;  // beside the others
  int64_t shard = 0;            // runs the cases whose index leaves this remainder
  int64_t shards = 1;
  int64_t max_failures = 0;    // failing cases; 0: go on while there is more to find
  double shrink_seconds = 30;  // for each failure
  Execution execution;         // its threads work on as many cases at once
  // Run before the drawn cases, whatever the limits on those. Their indices start at 0.
  std::vector<GivenCase> given;
  bool only_given = false;
  // Seconds after which a run of the default length should end, if it has failed by then. With 0,
  // no run ends early, not even that of a slow function.
  double time_left = 0;
};

// The cases that a plan draws, in words; its shard and seed are no part of that.
std::string describe_selection(const Plan& plan);

// Called by one thread at a time.
struct Observer {
  std::function<void()> on_start = [] {};  // once the plan has been found valid
  std::function<void(const Result&, double progress)> on_result = [](const Result&, double) {};
  // A failure that no known fault explains, before it is shrunk.
  std::function<void(const Result&)> on_discovery = [](const Result&) {};
  // Each fault, the gravest first, once the cases have ended.
  std::function<void(const Failure&)> on_failure = [](const Failure&) {};
  // May change a result before it counts, as to make a failure a known one.
  std::function<void(Result&)> amend = [](Result&) {};
  std::function<void(Summary&)> on_end = [](Summary&) {};  // may add to it
};

// Throws UsageError where no case of the operator meets `where`, or one is too large.
Summary verify(const Kernel& kernel, const Plan& plan, const Observer& observer = {});

struct Task {
  const Kernel& kernel;
  Plan plan;
  Observer observer;
};

// Each gets the results that it would get alone. Kernels of one operator, device and profile run
// side by side, and share the inputs and the reference of each case that they have in common.
std::vector<Summary> verify(const std::vector<Task>& tasks);

// Whether the plan has a case for the kernel. Throws UsageError for conditions that do not parse.
bool can_draw(const Kernel& kernel, const Plan& plan);

// The first cases that `verify` would draw, without running them.
std::vector<GivenCase> draw_cases(const Kernel& kernel, const Plan& plan, int64_t count);

// Throws UsageError.
void require_memory(const Case& c);

}  // namespace attncheck::inline runner
