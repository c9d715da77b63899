// Draws and checks the cases of one kernel on several threads.
#include "properties/runner.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/text.hpp"
#include "properties/causes.hpp"

namespace attncheck {
namespace {

constexpr int64_t kHostCases = 500;
constexpr int64_t kGpuCases = 2000;
constexpr size_t kMostCauses = 4;  // that are shrunk; the rest stay in the results

struct Job {
  const Property* property;
  int64_t index;  // among the cases of that property
};

struct Finished {
  std::optional<Result> result;
  std::shared_ptr<History> history;
};

// Failures that look alike, before they are shrunk.
struct Group {
  Result first;
  std::shared_ptr<History> history;
  int64_t cases = 1;
};

class Run {
 public:
  Run(const Kernel& kernel, const Plan& plan, const Observer& observer)
      : plan_(plan),
        observer_(observer),
        setting_{.kernel = kernel,
                 .conditions = plan.conditions,
                 .where = parse_where(kernel.op->signature, plan.where),
                 .shrink_seconds = plan.shrink_seconds},
        pool_(kernel.command, std::min(kernel.max_workers, plan.conditions.threads)),
        cases_(plan.cases > 0            ? plan.cases
               : plan.seconds > 0        ? INT64_MAX / 2
               : kernel.device == "host" ? kHostCases
                                         : kGpuCases) {
    plan_rotation();
  }

  Summary run() && {
    observer_.on_start();
    parallel_for(plan_.conditions.threads, plan_.conditions.threads, [&](int64_t) {
      try {
        work();
      } catch (...) {
        stopped_ = true;
        throw;
      }
    });
    report_failures();
    note_omissions();
    summary_.seconds = elapsed();
    return std::move(summary_);
  }

  [[nodiscard]] std::vector<GivenCase> draw(int64_t count) const {
    std::vector<GivenCase> drawn;
    for (int64_t i = 0; i < count && !rotation_.empty(); ++i) {
      const auto [property, c] = case_at(std::ssize(plan_.given) + plan_.sanitized_cases + i);
      if (c) drawn.push_back({property, *c});
    }
    return drawn;
  }

 private:
  [[nodiscard]] double elapsed() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  // Each property takes as many turns in the rotation as its weight, and all take one early.
  void plan_rotation() {
    const Kernel& kernel = setting_.kernel;
    const auto can_draw = [&](const Property& property) {
      return generate({.op = kernel.op, .has_backward = true}, property, setting_.where, 0, 0)
          .has_value();
    };
    if (std::ranges::none_of(properties(), can_draw)) {
      throw UsageError(
          fmt::format("no case of {} meets '{}'", kernel.op->signature.name, plan_.where));
    }
    for (const auto& name : plan_.properties) find_property(name);
    for (const Property& property : properties()) {
      const bool named = std::ranges::count(plan_.properties, property.name) > 0;
      if (!named && (!plan_.properties.empty() || property.weight == 0)) continue;
      if (const auto first = generate(kernel, property, setting_.where, plan_.seed, 0)) {
        require_memory(*first);
        for (int turn = 0; turn < std::max(property.weight, 1); ++turn)
          rotation_.push_back({&property, turn});
      } else {
        summary_.inapplicable.emplace_back(property.name);
      }
    }
    std::ranges::sort(rotation_, {}, [](const Job& j) { return std::pair(j.index, j.property); });
    if (rotation_.empty() || plan_.only_given) cases_ = 0;
  }

  [[nodiscard]] Job job(int64_t index) const {
    if (index < plan_.sanitized_cases) return {&find_property("sanitizer"), index};
    const auto [round, turn] = std::div(index - plan_.sanitized_cases, std::ssize(rotation_));
    const auto [property, first] = rotation_[turn];
    return {property, first + round * std::max(property->weight, 1)};
  }

  [[nodiscard]] std::pair<const Property*, std::optional<Case>> case_at(int64_t index) const {
    if (index < std::ssize(plan_.given)) return {plan_.given[index].property, plan_.given[index].c};
    const auto [property, own_index] = job(index - std::ssize(plan_.given));
    return {property, generate(setting_.kernel, *property, setting_.where, plan_.seed, own_index)};
  }

  Finished check_case(int64_t index) {
    const auto [property, c] = case_at(index);
    if (!c) return {};
    Conditions conditions = plan_.conditions;
    conditions.threads = 1;
    Trial trial(setting_.kernel, pool_, *c, conditions);
    trial.result.index = index;
    if (memory_needed(*c) * plan_.conditions.threads <= memory_available()) {
      return {.result = check(*property, trial), .history = trial.history};
    }
    const std::lock_guard one_at_a_time(large_case_);
    if (memory_needed(*c) > memory_available()) return {};
    return {.result = check(*property, trial), .history = trial.history};
  }

  void work() {
    const int64_t end = cases_ + plan_.sanitized_cases + std::ssize(plan_.given);
    while (!stopped_) {
      const bool late = plan_.seconds > 0 && elapsed() >= plan_.seconds;
      if (late && plan_.shard + next_ * plan_.shards >= std::ssize(plan_.given)) return;
      const int64_t position = next_++;
      const int64_t index = plan_.shard + position * plan_.shards;
      if (index >= end) return;
      Finished finished = check_case(index);
      const std::lock_guard lock(mutex_);
      waiting_.emplace(position, std::move(finished));
      for (; !stopped_ && waiting_.contains(delivered_); ++delivered_) {
        const double share = double((delivered_ + 1) * plan_.shards) / double(end);
        deliver(std::move(waiting_.extract(delivered_).mapped()),
                std::max(share, plan_.seconds > 0 ? elapsed() / plan_.seconds : 0));
      }
    }
  }

  void deliver(Finished finished, double progress) {
    if (!finished.result) return;
    observer_.amend(*finished.result);
    const Result& result = *finished.result;
    summary_.add(result);
    observer_.on_result(result, std::min(progress, 1.0));
    if (result.outcome != Outcome::fail) return;
    // Each further hang would cost a whole timeout.
    stopped_ =
        summary_.cases.failed >= plan_.max_failures || result.findings[0].symptom == Symptom::hang;
    const auto group =
        std::ranges::find_if(groups_, [&](const Group& g) { return look_alike(g.first, result); });
    if (group != groups_.end()) {
      ++group->cases;
    } else {
      groups_.push_back({.first = result, .history = std::move(finished.history)});
    }
  }

  // What the conditions ask for by name must have been compared.
  void note_omissions() {
    const Signature& signature = setting_.kernel.op->signature;
    const auto allowed = [&](const std::string& key, const std::string& value) {
      return allows(setting_.where, signature, key, value);
    };
    Asked& asked = summary_.asked;
    asked = {.properties = plan_.properties, .gradients = !allowed("grad", "none")};
    if (plan_.sanitized_cases > 0) asked.properties.emplace_back("sanitizer");
    const bool names_dtypes = std::ranges::any_of(
        setting_.where, [](const Clause& x) { return x.key == "dtype" && x.relation == "="; });
    for (const auto& name : names_of(kDTypes)) {
      if (names_dtypes && allowed("dtype", name)) asked.dtypes.push_back(name);
    }
    // Another shard may hold it: `report` judges them together.
    if (plan_.shards == 1) summary_.hold_to_asked(signature);
  }

  void report_failures() {
    auto& failures = summary_.failures;
    for (const Group& group : groups_) {
      if (failures.size() == kMostCauses) break;
      Failure failure = triage(setting_, group.first, group.history.get());
      failure.cases = group.cases;
      const auto same = std::ranges::find_if(
          failures, [&](const Failure& f) { return have_one_cause(f, failure); });
      if (same != failures.end()) {
        same->cases += failure.cases;
      } else {
        failures.push_back(std::move(failure));
      }
    }
    for (const Failure& failure : failures) observer_.on_failure(failure);
  }

  const Plan& plan_;
  const Observer& observer_;
  Setting setting_;
  WorkerPool pool_;
  int64_t cases_;
  std::vector<Job> rotation_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::atomic<int64_t> next_ = 0;
  std::atomic<bool> stopped_ = false;
  std::mutex large_case_;

  std::mutex mutex_;  // guards the rest
  std::map<int64_t, Finished> waiting_;
  int64_t delivered_ = 0;
  std::vector<Group> groups_;
  Summary summary_;
};

}  // namespace

Summary verify(const Kernel& kernel, const Plan& plan, const Observer& observer) {
  return Run(kernel, plan, observer).run();
}

std::vector<GivenCase> draw_cases(const Kernel& kernel, const Plan& plan, int64_t count) {
  return Run(kernel, plan, {}).draw(count);
}

std::string describe_selection(const Plan& plan) {
  return fmt::format("properties={} cases={} seconds={} sanitized={} where={}",
                     join(plan.properties, ","), plan.cases, plan.seconds, plan.sanitized_cases,
                     join(split(plan.where), " "));
}

void require_memory(const Case& c) {
  if (memory_needed(c) <= memory_available()) return;
  throw UsageError(
      fmt::format("the case is too large for memory: checking '{}' takes about {:.1f} GiB, and "
                  "this machine has {:.1f}",
                  c.line(), memory_needed(c) / 0x1p30, memory_available() / 0x1p30));
}

}  // namespace attncheck
