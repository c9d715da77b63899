// Picks the cases that the caller repeats, and runs them there.
#include "runner/in_caller.hpp"

#include <fmt/core.h>

#include <bit>
#include <cstdlib>

#include "fixtures/phase.hpp"
#include "properties/generate/features.hpp"
#include "runner/results/fault_words.hpp"
#include "runner/results/formatting.hpp"
#include "runner/results/traceback.hpp"

namespace attncheck::inline runner {
namespace {

constexpr size_t kFirstCases = 12;
constexpr size_t kFirstLargeCases = 3;  // with --model, every case is large
constexpr double kLargeWork = 1e8;
constexpr uint64_t kRoundHeadDim = 16;
// The caller cannot say that it is compiling, so no call of it counts as a hang.
constexpr double kNoTimeout = 1e6;
constexpr size_t kMessageLength = 200;

// The number of a socket to the caller, or null.
const char* caller_socket() { return std::getenv("ATTNCHECK_CALLER"); }

// Of the cases that passed, the first ones, and each that has a feature which none before it had.
class Selection {
 public:
  void offer(const Result& result) {
    if (result.outcome != Outcome::pass || result.weak) return;
    const Case c = as_passed(result);
    const bool is_large = result.property == "limits" || operator_of(c).work(c) > kLargeWork;
    if (is_large && cases.size() >= kFirstLargeCases) return;
    const size_t known = features_.size();
    if (c.has_backward()) features_.insert("gradients in " + c.text("dtype"));
    for (const Feature& feature : features_of(*c.signature)) {
      for (const FeatureClass& each : feature) {
        if (each.holds(c)) features_.insert(each.name);
      }
    }
    // A cache is often keyed by a size, and a test has most likely filled it for a round one.
    for (const Dimension& x : c.signature->dimensions) {
      const auto size = uint64_t(c.integer(x.name));
      if (std::has_single_bit(size) || (x.axis == Axis::channel && size % kRoundHeadDim == 0))
        features_.insert(x.name + "=" + c.text(x.name));
    }
    if (cases.size() >= kFirstCases && features_.size() == known) return;
    // compute-sanitizer cannot watch a process that is already running, and a capture can leave one
    // in any state.
    const bool needs_worker = result.property == "sanitizer" || result.property == "graph";
    cases.push_back({&find_property(needs_worker ? "accuracy" : result.property), c});
  }

  std::vector<GivenCase> cases;

 private:
  std::set<std::string> features_;
};

// Empty where it passes.
std::string what_is_amiss(const Result& result) {
  if (result.outcome == Outcome::fail) {
    const Finding& finding = result.findings[0];
    return describe_symptom(finding) + ": " +
           in_one_line(without_frames(finding.message), kMessageLength);
  }
  if (result.outcome == Outcome::out_of_memory) return "it runs out of memory";
  const std::string refusal = result.reason + result.backward_refusal;
  if (result.outcome == Outcome::pass && refusal.empty()) return "";
  return "it refuses the case: " + in_one_line(refusal, kMessageLength);
}

}  // namespace

Case as_passed(const Result& result) {
  return result.backward_refusal.empty() ? result.c : result.c.with("grad", "none");
}

std::string objection_of_caller(const Setting& setting, const std::vector<GivenCase>& passed) {
  if (caller_socket() == nullptr) return "";
  const Phase phase("repeating", "cases in the calling process");
  Kernel kernel = setting.kernel;
  // With this variable, a worker hands its channel to the caller, as it does for in_process.
  kernel.command.insert(kernel.command.begin(),
                        {"env", std::string("ATTNCHECK_RELAY=") + caller_socket()});
  Execution execution = setting.execution;
  execution.timeout = kNoTimeout;
  execution.where = setting.where;
  WorkerPool pool(kernel.command, 1);
  for (const auto& [property, c] : passed) {
    Phase::count_call();
    Trial trial(kernel, pool, c, execution);
    const std::string amiss = what_is_amiss(check(*property, trial));
    if (amiss.empty()) continue;
    return fmt::format(
        "the function passed '{}' in a worker process, but in your own process {}\n"
        "Your process has state that workers lack, as in a cache, a C extension or a "
        "thread-local. Pass in_process=True to check the function as it is set up there",
        c.line(), amiss);
  }
  return "";
}

void confirm_in_caller(Task& task) {
  if (caller_socket() == nullptr) return;
  const auto selection = std::make_shared<Selection>();
  task.observer.amend = [selection](const Result& result) { selection->offer(result); };
  task.observer.on_end = [selection, &kernel = task.kernel, plan = task.plan](Summary& summary) {
    if (summary.verdict() != Verdict::passed) return;
    const Setting setting{kernel, plan.execution, parse_where(kernel.op->signature, plan.where)};
    std::string objection = objection_of_caller(setting, selection->cases);
    if (!objection.empty()) return summary.omissions.push_back(std::move(objection));
    summary.remarks.push_back({"repeated", counted(std::ssize(selection->cases), "case") +
                                               " in the calling process, with the same verdict"});
  };
}

}  // namespace attncheck::inline runner
