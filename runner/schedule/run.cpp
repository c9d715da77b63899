// Counts one kernel's results, groups its failures, and concludes.
#include "runner/schedule/run.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"
#include "runner/diagnose/causes.hpp"

namespace attncheck::inline runner {
namespace {

constexpr size_t kMostCauses = 4;  // that are shrunk; the rest stay in the results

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

void Run::deliver(Result result, std::shared_ptr<History> history, double elapsed) {
  const double progress = std::max(double(result.index + plan.shards) / double(order.end()),
                                   plan.seconds > 0 ? elapsed / plan.seconds : 0);
  // What a drawn case varies may lie in a backward pass that the kernel refused.
  if (result.outcome == Outcome::pass && !result.backward_refusal.empty() &&
      result.index >= order.first_drawn()) {
    result.weak |= !find_property(result.property).applies(kernel, result.c.with("grad", "none"));
  }
  observer.amend(result);
  summary_.add(result);
  observer.on_result(result, std::min(progress, 1.0));
  if (result.outcome != Outcome::fail) return;
  // Each further hang would cost a whole timeout.
  if (summary_.cases.failed >= plan.max_failures || result.findings[0].symptom == Symptom::hang) {
    stop();
  }
  const auto group =
      std::ranges::find_if(groups_, [&](const Group& g) { return look_alike(g.first, result); });
  if (group != groups_.end()) {
    ++group->cases;
  } else {
    groups_.push_back({.first = std::move(result), .history = std::move(history)});
  }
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
  if (!kernel.doubt.empty()) summary_.omissions.push_back(kernel.doubt);
  Asked& asked = summary_.asked;
  asked = {.properties = plan.properties, .gradients = !allowed("grad", "none")};
  if (plan.sanitized_cases > 0) asked.properties.emplace_back("sanitizer");
  const bool names_dtypes = std::ranges::any_of(
      order.where, [](const Clause& x) { return x.key == "dtype" && x.relation == "="; });
  for (const auto& name : dtype_names()) {
    if (names_dtypes && allowed("dtype", name)) asked.dtypes.push_back(name);
  }
  // Another shard may hold it: `report` judges them together.
  if (plan.shards == 1) summary_.hold_to_asked(signature);
}

void Run::report_failures() {
  Setting setting{kernel, plan.execution, order.where, plan.shrink_seconds};
  setting.execution.where = order.where;
  setting.execution.cache = nullptr;  // shrinking would fill it with cases that never return
  auto& failures = summary_.failures;
  for (const Group& group : groups_) {
    if (failures.size() == kMostCauses) break;
    Failure failure = triage(setting, group.first, group.history.get());
    failure.cases = group.cases;
    const auto same = std::ranges::find_if(
        failures, [&](const Failure& f) { return have_one_cause(f, failure); });
    if (same != failures.end()) {
      same->cases += failure.cases;
    } else {
      failures.push_back(std::move(failure));
    }
  }
  for (const Failure& failure : failures) observer.on_failure(failure);
}

}  // namespace attncheck::inline runner
