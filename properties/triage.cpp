// Confirms and shrinks a failure.
#include "properties/triage.hpp"

#include <algorithm>
#include <chrono>

#include "properties/shrink.hpp"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kConfirmations = 5;
constexpr int kPatientConfirmations = 20;  // when the first ones all pass
constexpr int kFlakyTries = 4;             // for each candidate while shrinking

Result run_case(const Setting& setting, WorkerPool& pool, const Property& property, const Case& c,
                const std::vector<Case>& after) {
  for (const Case& earlier : after) {
    Trial trial(setting.kernel, pool, earlier, setting.conditions);
    Result result = check({.name = "accuracy", .check = [](Trial& t) { t.run(t.call()); }}, trial);
    // Its worker is gone, so the case would no longer follow it.
    if (!result.findings.empty() && result.findings[0].symptom <= Symptom::hang) return result;
  }
  Trial trial(setting.kernel, pool, c, setting.conditions);
  return check(property, trial);
}

class Triage {
 public:
  Triage(const Setting& setting, const Result& failed)
      : setting_(setting),
        property_(find_property(failed.property)),
        symptom_(failed.findings.front().symptom),
        gross_(is_gross(failed)),
        pool_(setting.kernel.command, 1),
        failure_{.result = failed, .original = failed.c} {}

  Failure run(const History* history) && {
    confirm(history);
    start_ = Clock::now();
    if (failure_.failed_runs > 1 && setting_.shrink_seconds > 0) {
      shrink_case();
      find_passing_neighbours();
    }
    return std::move(failure_);
  }

 private:
  [[nodiscard]] bool fails_alike(const Result& result) const {
    return !result.findings.empty() && result.findings.front().symptom == symptom_ &&
           (!gross_ || is_gross(result));
  }

  [[nodiscard]] bool has_time() const {
    return std::chrono::duration<double>(Clock::now() - start_).count() < setting_.shrink_seconds;
  }

  // A hang costs its whole timeout each time, so candidates get a tenth of it.
  Result attempt(const Case& c) {
    Setting hurried = setting_;
    if (symptom_ == Symptom::hang) hurried.conditions.timeout /= 10;
    return failure_.after.empty() ? run_case(hurried, pool_, property_, c, {})
                                  : replay(hurried, property_, c, failure_.after);
  }

  // The run that found the failure counts as the first.
  void confirm(const History* history) {
    const auto rerun = [&] {
      ++failure_.runs;
      failure_.failed_runs +=
          run_case(setting_, pool_, property_, failure_.original, {}).outcome == Outcome::fail;
    };
    rerun();
    if (failure_.failed_runs == 1 && find_sequence(history)) {
      failure_.failed_runs = 2;
      return;
    }
    const bool slow = symptom_ == Symptom::hang || symptom_ == Symptom::sanitizer;
    if (slow && failure_.failed_runs == 2) return;
    while (failure_.runs < (failure_.failed_runs == 1 ? kPatientConfirmations : kConfirmations) &&
           has_time()) {
      rerun();
    }
  }

  // Looks for the earlier calls that the failure needs: ever more of the latest, then fewer of
  // them.
  bool find_sequence(const History* history) {
    std::vector<Case> calls;
    const auto fails_after = [&](const std::vector<Case>& after) {
      return has_time() && fails_alike(replay(setting_, property_, failure_.original, after));
    };
    bool found = false;
    for (size_t count = 1; history != nullptr && !found && has_time(); count *= 8) {
      std::reverse(calls.begin(), calls.end());
      for (; history != nullptr && calls.size() < count; history = history->earlier.get()) {
        calls.push_back(parse_case(history->line));
      }
      std::reverse(calls.begin(), calls.end());
      found = fails_after(calls);
    }
    if (!found) return false;
    for (int64_t block = std::ssize(calls); block > 0; block /= 2) {
      for (int64_t start = 0; start < std::ssize(calls);) {
        auto fewer = calls;
        fewer.erase(fewer.begin() + start,
                    fewer.begin() + std::min(start + block, std::ssize(fewer)));
        if (fails_after(fewer)) {
          calls = std::move(fewer);
        } else {
          start += block;
        }
      }
    }
    // Failing with none of them means that it was chance after all.
    failure_.after = calls;
    return !calls.empty();
  }

  void shrink_case() {
    const Result original = failure_.result;
    const bool in_domain = holds(setting_.kernel.domain, original.c);
    const bool flaky = failure_.failed_runs < failure_.runs;
    const Case smallest = shrink(original.c, [&](const Case& c) {
      if (!holds(setting_.where, c) || (in_domain && !setting_.kernel.takes(c))) return false;
      for (int tries = flaky ? kFlakyTries : 1; tries > 0 && has_time(); --tries) {
        Result result = attempt(c);
        if (!fails_alike(result)) continue;
        failure_.result = std::move(result);
        return true;
      }
      return false;
    });
    // Candidates shared a worker, and those of a hang had less time.
    if (!flaky && smallest != original.c) {
      const Result fresh = replay(setting_, property_, smallest, failure_.after);
      failure_.result = fails_alike(fresh) ? fresh : original;
    }
    failure_.result.index = original.index;
    for (Case& earlier : failure_.after) {
      earlier = shrink(Case(earlier), [&](const Case& c) {
        const Case kept = std::exchange(earlier, c);
        const bool fails = has_time() && fails_alike(attempt(failure_.result.c));
        earlier = kept;
        return fails;
      });
    }
  }

  void find_passing_neighbours() {
    if (failure_.failed_runs < failure_.runs) return;
    const Case& c = failure_.result.c;
    const auto offer = [&](const std::string& key, const Case& other) {
      if (!has_time() || !inconsistency(other).empty()) return;
      const Result result = attempt(other);
      if (result.outcome == Outcome::pass && !result.weak) {
        failure_.passing.push_back(key + "=" + other.text(key));
      }
    };
    for (const auto& dimension : c.signature->dimensions) {
      const int64_t size = c.integer(dimension.name);
      if (dimension.axis != Axis::channel && size > 1 && c.keys.contains(dimension.name)) {
        offer(dimension.name, c.with(dimension.name, size - 1));
      }
    }
    for (const auto& key : optional_keys(c)) offer(key, pruned(c.without(key)));
  }

  const Setting& setting_;
  const Property& property_;
  Symptom symptom_;
  bool gross_;
  WorkerPool pool_;
  Failure failure_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

Result replay(const Setting& setting, const Property& property, const Case& c,
              const std::vector<Case>& after) {
  WorkerPool pool(setting.kernel.command, 1);
  return run_case(setting, pool, property, c, after);
}

Failure triage(const Setting& setting, const Result& failed, const History* history) {
  return explain(setting, Triage(setting, failed).run(history));
}

}  // namespace attncheck
