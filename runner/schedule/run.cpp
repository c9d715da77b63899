// Counts one kernel's results, diagnoses its failures, and concludes.
#include "runner/schedule/run.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "harness/reserve.hpp"
#include "properties/models/models.hpp"
#include "runner/schedule/interrupt.hpp"

namespace attncheck::inline runner {
namespace {

// So that a kernel with many faults still gets its verdict soon, they share this many times
// --shrink-time. Each gets half of what is left, and at least the second figure.
constexpr double kShrinkTimes = 2;
constexpr double kLeastShrinkShare = 0.1;
// Shrinking can end at another fault than the one that the case showed. It is then shrunk again.
constexpr int kMostFaultsInCase = 3;
// A run of the default length ends after so many times --timeout, two minutes, if the function is
// so slow that cases had to be shortened. Its cases then depend on the machine's speed anyway.
constexpr double kTimeoutsOfSlowRun = 6;
constexpr int64_t kLeastCasesOfSlowRun = 64;  // two turns of every property
constexpr int64_t kLeastPartOfFailedRun = 4;  // it checks one in so many of its cases, or more

}  // namespace

void Run::stop() {
  stopped = true;
  for (const auto& each : pools_) {
    if (const auto open = each.lock()) open->close();
  }
}

std::shared_ptr<WorkerPool> Run::resize(int size) {
  workers = size;
  auto fresh = std::make_shared<WorkerPool>(kernel.command, size);
  pools_.push_back(fresh);
  return std::exchange(pool, std::move(fresh));
}

bool Run::may_end_early() const {
  return plan.time_left > 0 && plan.cases == 0 && plan.seconds == 0 && plan.shards == 1;
}

bool Run::is_overdue() const { return may_end_early() && elapsed_ >= plan.time_left; }

// Cases that are under way still count for a slow kernel. For one that has failed they are dropped,
// since each further fault among them would take seconds.
void Run::end_if_due() {
  const int64_t done = summary_.cases.total();
  const int64_t usual = order.end() - order.first_drawn();
  late |= may_end_early() && summary_.shortened > 0 && done >= kLeastCasesOfSlowRun &&
          elapsed_ >= kTimeoutsOfSlowRun * plan.execution.timeout;
  if (!is_overdue() || summary_.cases.failed == 0 || done < usual / kLeastPartOfFailedRun ||
      done >= usual)
    return;
  note_early_end(done, "it had failed, and the verdict was due");
  stop();
}

void Run::note_early_end(int64_t done, const char* cause) {
  summary_.remarks.push_back(
      {"ended early",
       fmt::format("after {0} of the usual {1} cases, because {2}; --cases {1} runs them all", done,
                   order.end() - order.first_drawn(), cause)});
}

double Run::seconds_to_shrink() const {
  double left = kShrinkTimes * plan.shrink_seconds - shrinking_;
  if (may_end_early() && plan.shrink_seconds == Plan{}.shrink_seconds)
    left = std::min(left, plan.time_left - elapsed_);
  return std::max(left / 2, kLeastShrinkShare * plan.shrink_seconds);
}

bool Run::deliver(Result& result, double elapsed) {
  const double progress = std::max(double(result.index + plan.shards) / double(order.end()),
                                   plan.seconds > 0 ? elapsed / plan.seconds : 0);
  // What a drawn case varies may lie in a backward pass that the kernel refused.
  if (result.outcome == Outcome::pass && !result.backward_refusal.empty() &&
      result.index >= order.first_drawn()) {
    result.weak |= !find_property(result.property).applies(kernel, result.c.with("grad", "none"));
  }
  if (result.property == "workloads") {
    const Layer* layer = layer_of(result.c, plan.layers.empty() ? usual_layers() : plan.layers);
    result.layer = layer != nullptr ? layer->name() : "";
    result.exact_layer = layer != nullptr && layer->is_shape_of(result.c);
  }
  observer.amend(result);
  summary_.add(result);
  elapsed_ = elapsed;
  end_if_due();
  observer.on_result(result, std::min(progress, 1.0));
  if (result.outcome != Outcome::fail) return false;
  const Result fresh = faults_.unexplained(result);
  if (fresh.findings.empty()) {
    // Only a new worker can tell whether a fault without a trigger is to blame.
    if (!faults_.unexplained(result, true).findings.empty()) return true;
    count_failure(result);
    return false;
  }
  if (summary_.cases.failed == plan.max_failures) stop();
  return true;
}

Setting Run::setting() const {
  Setting setting{kernel, plan.execution, order.where, plan.shrink_seconds};
  setting.may_compile = !is_overdue();
  setting.execution.where = order.where;
  setting.execution.cache = nullptr;  // shrinking would fill it with cases that never return
  return setting;
}

void Run::diagnose(const Result& result, const History* history) {
  const Phase phase("shrinking", "a failure");
  Setting hurried = setting();
  hurried.unexplained = [this](Result x) {
    Phase::count_call();
    return faults_.unexplained(std::move(x), true);
  };
  hurried.beside_flaky = faults_.has_flaky_one();
  hurried.is_known = [this](const Failure& x) { return faults_.has_cause_of(x); };
  for (int round = 1; round <= kMostFaultsInCase; ++round) {
    Result fresh = faults_.unexplained(result);
    if (fresh.findings.empty() && !faults_.unexplained(result, true).findings.empty()) {
      fresh = replay(hurried, find_property(result.property), result.c);
      fresh.index = result.index;
      if (!fresh.after.empty()) return;
    }
    if (fresh.findings.empty()) return;
    // A failure that looks like a known fault often turns out to be that fault.
    const bool looks_new = !faults_.has_look_of(fresh);
    if (looks_new) observer.on_discovery(fresh);
    const auto start = Clock::now();
    hurried.shrink_seconds = seconds_to_shrink();
    // Shrinking takes several new workers, and one on a GPU needs a second or two to start.
    if (kernel.device != "host") fill_reserve(kernel.command);
    Failure failure = isolate(hurried, fresh, history);
    shrinking_ += seconds_since(start);
    elapsed_ += seconds_since(start);
    if (!looks_new && !faults_.has_cause_of(failure)) observer.on_discovery(fresh);
    faults_.add(std::move(failure), fresh);
  }
}

void Run::go_on(const Result& result) {
  count_failure(result);
  steering = std::make_shared<KnownFaults>(faults_);
}

void Run::count_failure(const Result& result) {
  faults_.count(result);
  const std::string dead_end = summary_.cases.failed == plan.max_failures
                                   ? "of --max-failures"
                                   : faults_.dead_end(summary_.cases.total());
  if (dead_end.empty()) return;
  summary_.omissions.push_back(
      fmt::format("the run ended after {} cases, because {}", summary_.cases.total(), dead_end));
  stop();
}

Summary Run::conclude() {
  const auto start = Clock::now();
  summary_.inapplicable = order.inapplicable;
  report_failures();
  note_omissions();
  summary_.seconds = seconds + seconds_since(start);
  observer.on_end(summary_);
  return std::move(summary_);
}

// What the conditions ask for by name must have been compared.
void Run::note_omissions() {
  const Signature& signature = kernel.op->signature;
  const auto allowed = [&](const std::string& key, const std::string& value) {
    return allows(order.where, signature, key, value);
  };
  if (interrupted()) summary_.omissions.emplace_back("the run was interrupted");
  if (late && !stopped && plan.seconds == 0 && next < order.end())
    note_early_end(next - order.first_drawn(), "the kernel is slow");
  if (!kernel.doubt.empty()) summary_.omissions.push_back(kernel.doubt);
  Asked& asked = summary_.asked;
  asked = {.properties = plan.properties, .gradients = !allowed("grad", "none")};
  if (plan.sanitized_cases > 0) asked.properties.emplace_back("sanitizer");
  const bool names_dtypes = std::ranges::any_of(
      order.where, [](const Clause& x) { return x.key == "dtype" && x.relation == "="; });
  for (const auto& name : dtype_names()) {
    if (names_dtypes && allowed("dtype", name)) asked.dtypes.push_back(name);
  }
  if (!plan.layers.empty()) note_layers();
  // Another shard may hold it: `report` judges them together.
  if (plan.shards == 1) summary_.hold_to_asked(signature);
}

// Each layer of --model must be compared, unless it has another operator or --where rules it out.
void Run::note_layers() {
  const Signature& signature = kernel.op->signature;
  Where limits = kernel.domain;
  limits.insert(limits.end(), kernel.lacks.begin(), kernel.lacks.end());
  std::vector<std::string> others;
  for (const Layer& layer : plan.layers) {
    if (layer.shape.signature != &signature) {
      others.push_back(layer.name() + ", which is " + layer.shape.signature->name);
    } else if (const Clause* condition = obstacle(order.where, layer)) {
      others.push_back(fmt::format("{}, which {} rules out", layer.name(), condition->text()));
    } else if (const Clause* limit = obstacle(limits, layer)) {
      summary_.omissions.push_back(fmt::format(
          "the kernel takes only {}, and so not the layer '{}'. If it is meant only for the "
          "model's other layers, rule this one out with --where",
          limit->text(), layer.name()));
    } else {
      summary_.asked.layers.push_back(layer.name());
    }
  }
  if (others.size() == plan.layers.size()) {
    summary_.omissions.push_back(fmt::format("the model has no layer of {}{}", signature.name,
                                             order.where.empty() ? "" : " that meets --where"));
  }
  if (!summary_.asked.layers.empty())
    summary_.remarks.push_back({"layers", join(summary_.asked.layers, "\n")});
  if (!others.empty()) summary_.remarks.push_back({"other layers", join(others, "\n")});
}

void Run::report_failures() {
  auto& failures = summary_.failures = faults_.ranked();
  if (failures.empty()) return;
  const Phase phase("explaining", "the faults");
  parallel_for(std::ssize(failures), std::min(plan.execution.threads, kernel.max_workers),
               [&](int64_t i) {
                 failures[i] = explain(setting(), std::move(failures[i]));
                 failures[i].cases = std::max<int64_t>(failures[i].cases, 1);
               });
  for (const Failure& failure : failures) observer.on_failure(failure);
}

}  // namespace attncheck::inline runner
