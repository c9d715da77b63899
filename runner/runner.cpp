// Groups kernels into parties that can share cases, and runs one party after the other.
#include "runner/runner.hpp"

#include <algorithm>
#include <deque>

#include "runner/schedule/side_by_side.hpp"

namespace attncheck::inline runner {
namespace {

constexpr size_t kMostTogether = 4;  // kernels, each of which keeps at least one worker

bool can_share(const Kernel& a, const Kernel& b) {
  return a.op == b.op && a.device == b.device &&
         parse_profile(a.profile) == parse_profile(b.profile);
}

}  // namespace

std::vector<Summary> verify(const std::vector<Task>& tasks) {
  std::deque<Run> runs;
  std::vector<std::vector<Run*>> parties;
  for (const Task& task : tasks) {
    auto party = std::ranges::find_if(parties, [&](const auto& x) {
      return x.size() < kMostTogether && can_share(x[0]->kernel, task.kernel);
    });
    (party != parties.end() ? *party : parties.emplace_back()).push_back(&runs.emplace_back(task));
  }
  std::map<const Run*, Summary> ended;
  for (const auto& party : parties) {
    run_side_by_side(party);
    for (Run* run : party) {
      try {
        if (run->error) run->report_failures();
        if (!run->error) ended[run] = run->conclude();
      } catch (...) {
        run->error = std::current_exception();
      }
    }
  }
  // One kernel's error has cost no other its verdict.
  for (const Run& run : runs) {
    if (run.error) std::rethrow_exception(run.error);
  }
  std::vector<Summary> summaries;
  summaries.reserve(runs.size());
  for (const Run& run : runs) summaries.push_back(std::move(ended.at(&run)));
  return summaries;
}

Summary verify(const Kernel& kernel, const Plan& plan, const Observer& observer) {
  return verify({{kernel, plan, observer}})[0];
}

}  // namespace attncheck::inline runner
