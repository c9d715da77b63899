// Confirms and shrinks a failure.
#include "runner/diagnose/triage.hpp"

#include <algorithm>
#include <chrono>
#include <set>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/shrink.hpp"
#include "properties/ordinary.hpp"
#include "runner/diagnose/causes.hpp"
#include "runner/diagnose/edges.hpp"
#include "runner/diagnose/trigger.hpp"
#include "runner/schedule/interrupt.hpp"
#include "runner/variants/allowance.hpp"

namespace attncheck::inline runner {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kConfirmations = 5;
constexpr int kPatientConfirmations = 20;  // when the first ones all pass
constexpr int kFlakyTries = 4;             // for each candidate while shrinking
constexpr int kRunsBesideFlaky = 4;        // in all of which a candidate must fail
// A fault may show only on some data, as a missing rescale does where a later tile holds the
// maximum. The smallest case is drawn anew until it has failed so often, or with so many seeds.
constexpr int kHitsOfRate = 3;
constexpr int kMostSeeds = 64;
constexpr double kShareForSeeds = 0.01;  // of the time, for the seeds of one case
constexpr double kShareForShrinking =
    2.0 / 3;  // of the time; the search for the trigger gets the rest

Result run_case(const Setting& setting, WorkerPool& pool, const Property& property, const Case& c,
                const std::vector<Case>& after) {
  for (const Case& earlier : after) {
    Trial trial(setting.kernel, pool, earlier, setting.execution);
    Result result = check({.name = "accuracy", .check = [](Trial& t) { t.run(t.call()); }}, trial);
    // Its worker is gone, so the case would no longer follow it.
    if (!result.findings.empty() && result.findings[0].symptom <= Symptom::hang) return result;
  }
  Trial trial(setting.kernel, pool, c, setting.execution);
  return setting.unexplained(check(property, trial));
}

// An earlier call of the same shape as `from` must follow it to `to`, or it would leave nothing
// stale.
Case following(Case earlier, const Case& from, const Case& to) {
  const Case before = earlier;
  for (const auto& key : case_keys(*from.signature)) {
    const bool is_size = contains(names_of(from.signature->dimensions), key);
    if (!is_size && !from.keys.contains(key) && !to.keys.contains(key)) continue;
    if (before.text(key) != from.text(key)) continue;
    earlier = to.keys.contains(key) ? earlier.with(key, to.text(key)) : earlier.without(key);
  }
  return simplified(pruned(earlier));
}

bool have_one_shape(const Case& a, const Case& b) {
  return std::ranges::all_of(a.signature->dimensions,
                             [&](const Dimension& x) { return a.text(x.name) == b.text(x.name); });
}

class Triage {
 public:
  Triage(const Setting& setting, const Result& failed)
      : setting_(setting),
        // A property's later call is a case of its own, once the calls before it are known.
        property_(find_property(failed.after.empty() ? failed.property : "accuracy")),
        symptom_(failed.findings.front().symptom),
        mark_(mark_of(failed.findings.front())),
        gross_(is_gross(failed)),
        pool_(setting.kernel.command, 1),
        failure_{.result = failed, .original = failed.c, .found_by = failed.property} {
    failure_.result.property = property_.name;
    suspected_ = std::exchange(failure_.result.after, {});
  }

  Failure run(const History* history) && {
    confirm(history);
    start_ = Clock::now();
    if (failure_.failed_runs == 1 || setting_.shrink_seconds == 0) return std::move(failure_);
    if (comes_and_goes(failure_) && setting_.is_known(failure_)) return std::move(failure_);
    const bool steady = !comes_and_goes(failure_) && failure_.after.empty();
    const Where edges = steady ? needed_edges() : Where{};
    if (!edges.empty()) {
      // Few cases lie at an edge, so little can hide behind a trigger that names nothing else.
      failure_.trigger = to_string(edges);
      if (setting_.is_known(failure_)) return std::move(failure_);
    }
    shrink_case(edges);
    share_ = 1;
    if (steady && edges.empty()) {
      // A search that was cut short has not shown that the fault is always there.
      const Where found = trigger();
      if (!found.empty() || !failure_.is_hurried) failure_.trigger = to_string(found);
    }
    if (steady) find_passing_neighbours();
    return std::move(failure_);
  }

 private:
  [[nodiscard]] bool fails_alike(const Result& result) const {
    return !result.findings.empty() && result.findings.front().symptom == symptom_ &&
           (symptom_ != Symptom::error || mark_of(result.findings.front()) == mark_) &&
           (!gross_ || is_gross(result));
  }

  // Whether the case ran to its end with only known wrong values, which hide no other symptom.
  [[nodiscard]] bool is_clear_of_it(const Result& result) const {
    return result.outcome == Outcome::known && !result.tensors.empty() &&
           !is_about_values(failure_.result.findings.front());
  }

  [[nodiscard]] bool has_time() const {
    return !interrupted() && std::chrono::duration<double>(Clock::now() - start_).count() <
                                 share_ * setting_.shrink_seconds;
  }

  // A hang costs its whole timeout each time, so candidates get a tenth of it.
  Result attempt(const Case& c, const std::vector<Case>& after, bool fresh) try {
    Setting hurried = setting_;
    if (symptom_ == Symptom::hang) hurried.execution.timeout /= 10;
    const bool repeats = setting_.beside_flaky && !comes_and_goes(failure_);
    for (int run = 1;; ++run) {
      Result result = fresh ? replay(hurried, property_, c, after)
                            : run_case(hurried, pool_, property_, c, after);
      if (!repeats || result.outcome != Outcome::fail || run == kRunsBesideFlaky) return result;
    }
  } catch (const UsageError& error) {
    // Its strides are possible in the default layout, but not in the kernel's.
    return {.c = c, .outcome = Outcome::unsupported, .reason = error.what()};
  }

  // The edges without which the case passes; it is taken off the others. This has no time limit,
  // because a fault without a trigger would be found again and again.
  Where needed_edges() {
    Where needed;
    std::set<std::string> tried;
    while (true) {
      auto edges = edges_of(failure_.result.c, setting_.kernel);
      std::erase_if(edges, [&](const Edge& x) { return tried.contains(x.condition.text()); });
      if (edges.empty()) break;
      const auto& [condition, without] = edges.front();
      tried.insert(condition.text());
      if (!holds(setting_.where, without) || !holds(needed, without)) continue;
      if (!setting_.may_compile && !compilations_.admits(without)) {
        needed.push_back(condition);
        continue;
      }
      std::vector<Case> others(edges.size());
      std::ranges::transform(edges, others.begin(), &Edge::without);
      compilations_.expect(std::move(others));
      compilations_.prepare(without);
      Result result = attempt(without, {}, false);
      result.index = failure_.result.index;
      if (fails_alike(result) && result.after.empty()) {
        failure_.result = std::move(result);
      } else if (result.outcome == Outcome::pass || result.outcome == Outcome::fail ||
                 is_clear_of_it(result)) {
        needed.push_back(condition);
      }
    }
    return needed;
  }

  // The earlier calls for a case that takes the place of the failure's own.
  [[nodiscard]] std::optional<std::vector<Case>> calls_before(const Case& c) const {
    std::vector<Case> after = failure_.after;
    for (Case& earlier : after) {
      if (!have_one_shape(earlier, failure_.result.c)) continue;
      earlier = following(earlier, failure_.result.c, c);
      if (!inconsistency(earlier).empty()) return std::nullopt;
    }
    return after;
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
    // Each of these runs costs a new worker, a timeout or a sanitizer.
    const bool slow = symptom_ <= Symptom::hang || symptom_ == Symptom::sanitizer;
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
      return fails_alike(replay(setting_, property_, failure_.original, after));
    };
    if (!suspected_.empty() && fails_after(suspected_)) {
      failure_.after = suspected_;
      return true;
    }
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
        if (has_time() && fails_after(fewer)) {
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

  // Returns false, with nothing changed, if the smallest case does not fail in a fresh worker.
  bool shrink_in(bool fresh_workers, const Where& edges) {
    const Failure original = failure_;
    const bool in_domain = holds(setting_.kernel.domain, original.result.c);
    const bool flaky = comes_and_goes(failure_);
    const Case smallest = compilations_.shrink(original.result.c, [&](const Case& c) {
      if (!holds(setting_.where, c) || (in_domain && !setting_.kernel.takes(c))) return false;
      if (!holds(edges, c) || (is_edge(c) && !is_edge(original.result.c))) return false;
      const auto after = has_time() ? calls_before(c) : std::nullopt;
      for (int tries = flaky ? kFlakyTries : 1; after && tries > 0 && has_time(); --tries) {
        Result result = attempt(c, *after, fresh_workers);
        if (!fails_alike(result) || !result.after.empty()) continue;
        failure_.result = std::move(result);
        failure_.after = *after;
        return true;
      }
      return false;
    });
    // Candidates may have shared a worker, and those of a hang had less time.
    // A crash ends its worker, so the candidates that failed had few calls before them.
    if (!flaky && symptom_ != Symptom::crash && smallest != original.result.c) {
      failure_.result = replay(setting_, property_, smallest, failure_.after);
      if (!fails_alike(failure_.result)) failure_ = original;
    }
    failure_.result.index = original.result.index;
    return failure_.result.c == smallest;
  }

  void shrink_case(const Where& edges) {
    // In one worker it is quick, but what a candidate leaves behind can make the next one fail.
    if (!shrink_in(false, edges) && !failure_.after.empty()) shrink_in(true, edges);
    for (Case& earlier : failure_.after) {
      if (have_one_shape(earlier, failure_.result.c)) continue;
      earlier = compilations_.shrink(Case(earlier), [&](const Case& c) {
        const Case kept = std::exchange(earlier, c);
        const bool fails =
            has_time() && fails_alike(attempt(failure_.result.c, failure_.after, true));
        earlier = kept;
        return fails;
      });
    }
  }

  // Any finding with the fault's mark counts: its error may be smaller in another case.
  Shows shows_with_seed(const Case& c, int step) {
    const Result result = attempt(c.with("seed", c.integer("seed") ^ step), {}, false);
    // Only a later call of the property failed, and that is another case.
    if (!result.after.empty()) return Shows::no;
    const std::string mark = mark_of(failure_.result.findings.front());
    if (std::ranges::count(result.findings, mark, mark_of) > 0) return Shows::yes;
    if (result.outcome == Outcome::unsupported) return Shows::refused;
    const bool passes = (result.outcome == Outcome::pass && !result.weak) || is_clear_of_it(result);
    return passes ? Shows::no : Shows::unknown;
  }

  [[nodiscard]] bool has_time_for_seeds(Clock::time_point since) const {
    return has_time() && std::chrono::duration<double>(Clock::now() - since).count() <
                             kShareForSeeds * setting_.shrink_seconds;
  }

  // With how many seeds a case must pass before the fault counts as absent from it.
  int seeds_needed() {
    if (!is_about_values(failure_.result.findings.front())) return 1;
    int seeds = 0;
    int hits = 0;
    for (const auto start = Clock::now();
         hits < kHitsOfRate && seeds < kMostSeeds && has_time_for_seeds(start);) {
      hits += shows_with_seed(failure_.result.c, ++seeds) == Shows::yes;
    }
    return hits == seeds ? 1 : 2 * seeds;
  }

  Shows shows(const Case& c) {
    const auto [known, is_new] = answers_.try_emplace(c.line(), Shows::unknown);
    Shows& answer = known->second;
    const bool is_taken = setting_.kernel.takes(c);
    if (!is_new) return answer;
    if ((!is_taken && !setting_.kernel.guards_domain) || !has_time() || !compilations_.admits(c)) {
      failure_.is_hurried |= is_taken;
      return answer = is_taken ? Shows::unknown : Shows::refused;
    }
    answer = shows_with_seed(c, 0);
    const auto start = Clock::now();
    for (int step = 1; answer == Shows::no && step < seeds_ && has_time_for_seeds(start); ++step) {
      if (shows_with_seed(c, step) == Shows::yes) answer = Shows::yes;
    }
    return answer;
  }

  Where trigger() {
    seeds_ = seeds_needed();
    const bool subtle = is_subtle(failure_.result);
    // A search that gets no answers shows which cases the real one will probably ask for.
    std::vector<Case> asked;
    const auto note = [&](const Case& c) {
      asked.push_back(c);
      return Shows::unknown;
    };
    find_trigger(failure_.result.c, note, subtle);
    compilations_.expect(std::move(asked));
    return find_trigger(failure_.result.c, [&](const Case& c) { return shows(c); }, subtle);
  }

  void find_passing_neighbours() {
    const Case& c = failure_.result.c;
    const auto offer = [&](const std::string& key, const Case& other) {
      if (inconsistency(other).empty() && shows(other) == Shows::no) {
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
  std::string mark_;
  bool gross_;
  WorkerPool pool_;
  CompileAllowance compilations_{setting_.kernel, setting_.execution, setting_.may_compile};
  Failure failure_;
  std::vector<Case> suspected_;           // the calls that its property made just before it
  std::map<std::string, Shows> answers_;  // by case line
  int seeds_ = 1;                         // see `seeds_needed`
  double share_ = kShareForShrinking;     // of the time that may have passed
  Clock::time_point start_ = Clock::now();
};

}  // namespace

Result replay(const Setting& setting, const Property& property, const Case& c,
              const std::vector<Case>& after) {
  WorkerPool pool(setting.kernel.command, 1);
  return run_case(setting, pool, property, c, after);
}

Failure isolate(const Setting& setting, const Result& failed, const History* history) {
  return Triage(setting, failed).run(history);
}

Failure triage(const Setting& setting, const Result& failed, const History* history) {
  return explain(setting, isolate(setting, failed, history));
}

}  // namespace attncheck::inline runner
