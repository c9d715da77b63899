// One case of one kernel, as a property sees it: run the kernel, judge what it gave, object.
#pragma once

#include <optional>

#include "harness/arena.hpp"
#include "harness/worker.hpp"
#include "properties/judge/judge.hpp"

namespace attncheck::inline properties {

class Cache;
class CallTimes;

// How a trial runs its calls.
struct Execution {
  uint64_t schedule = 0;  // added to the case's seed to seed the host executor
  double timeout = 20;    // seconds for a small case; a large one gets more
  int threads = 1;
  std::shared_ptr<Cache> cache;      // null: nothing is shared with other trials
  std::shared_ptr<CallTimes> times;  // null: the time of the calls is not kept
  Where where;                       // what a case must meet that is derived from the trial's own
};

class Trial {
 public:
  // Thrown by `run` when the kernel gave nothing to judge; `result` says why.
  struct Ended {};

  // `given` inputs replace those that the case would generate, and must outlive the trial.
  Trial(const Kernel& kernel, WorkerPool& pool, const Case& c, const Execution& execution,
        const Arrays* given = nullptr);

  const Kernel& kernel;
  WorkerPool& pool;
  const Case c;  // as the kernel takes it
  const Execution execution;
  Result result;
  std::shared_ptr<History> history;  // of the worker, before its latest calls for this trial
  // Of the further cases that its property checked. The next kernel shares their references.
  std::shared_ptr<void> further_trials;

  // They include what was observed, once `expected` has been called.
  const Arrays& inputs();
  const Expectations& expected();
  // The case as it stands, to be varied by the property.
  Call call();

  // Runs the calls one after the other in one worker. Each is also checked for stray writes.
  std::vector<Outputs> run(const std::vector<Call>& calls);
  Outputs run(const Call& call) { return std::move(run(std::vector{call})[0]); }
  // The same, in a worker that the caller has leased.
  std::vector<Outputs> run_in(Worker& worker, const std::vector<Call>& calls);
  // For calls with other cases and inputs.
  RunKernel runner();
  // What the kernel chooses by itself for that case, such as its dropout mask.
  Array observe(const Case& other);
  // Sends one call to a worker of the caller's own.
  Reply send(Worker& worker, const Call& call, const Arena& arena, double patience = 1);
  // Ends the trial unless the kernel ran, for the trial's case or another.
  void require_ok(const Reply& reply) { require_ok(reply, c); }
  void require_ok(const Reply& reply, const Case& called);
  // Takes from a reply the dtypes of the outputs, a refused backward pass and a stray write.
  void adopt_dtypes(const Reply& reply, Outputs& outputs);

  Judgement compare(const Outputs& outputs);
  // Compares, and records the errors and findings. Returns whether all was within bounds.
  bool judge(const Outputs& outputs);
  void object(Finding finding);

 private:
  [[noreturn]] void end(Outcome outcome, std::string reason);
  [[noreturn]] void end_with_fault(const Reply& reply, const std::string& cause = "");
  [[nodiscard]] double time_limit(const Case& called) const;
  Reply ask(Worker& worker, const Call& call, const Arena& arena);
  // `lease` gives the worker once the calls are laid out.
  std::vector<Outputs> run(const std::vector<Call>& calls,
                           const std::function<std::shared_ptr<Worker>()>& lease);

  std::string configurations_;  // that autotuned kernels ran with
  const Arrays* given_;
  std::shared_ptr<Cache> cache_;
  std::shared_ptr<const Arrays> drawn_;
  std::optional<Arrays> observed_;  // the inputs, with what was observed
  std::shared_ptr<const Expectations> expected_;
};

// How many elements differ in their bits, and the first of them. NaNs count as equal.
struct Difference {
  int64_t count = 0;
  int64_t first = 0;
};
Difference difference(const Array& a, const Array& b);

}  // namespace attncheck::inline properties
