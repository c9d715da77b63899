// Draws and checks the cases of one kernel on several threads. Results come out in the order of
// their cases, whatever the number of threads.
#pragma once

#include <functional>

#include "properties/summary.hpp"
#include "properties/triage.hpp"

namespace attncheck {

struct Plan {
  std::vector<std::string> properties;  // empty: all but `sanitizer`
  std::string where;
  uint64_t seed = 0;
  int64_t cases = 0;            // 0: the device's default, or no limit when `seconds` is set
  double seconds = 0;           // 0: no limit
  int64_t sanitized_cases = 0;  // beside the others
  int64_t shard = 0;            // runs the cases whose index leaves this remainder
  int64_t shards = 1;
  int64_t max_failures = 20;
  double shrink_seconds = 30;  // for each failure
  Conditions conditions;       // its threads work on as many cases at once
};

// Called by one thread at a time.
struct Observer {
  std::function<void(const Result&, double progress)> on_result = [](const Result&, double) {};
  std::function<void(const Failure&)> on_failure = [](const Failure&) {};
};

// Throws UsageError where no case of the operator meets `where`, or one is too large.
Summary verify(const Kernel& kernel, const Plan& plan, const Observer& observer = {});

// Throws UsageError.
void require_memory(const Case& c);

}  // namespace attncheck
