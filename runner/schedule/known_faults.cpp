// Explains failures by known faults, and steers later cases away from those.
#include "runner/schedule/known_faults.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "properties/generate/shrink.hpp"
#include "runner/diagnose/causes.hpp"
#include "runner/diagnose/trigger.hpp"

namespace attncheck::inline runner {
namespace {

constexpr int kMostSightings = 24;    // each costs a shrink
constexpr int64_t kMostRepeats = 20;  // of a fault that hides all others and cannot be avoided
constexpr int64_t kFrequent = 4;      // such a fault shows in one of so many cases, or more
constexpr int64_t kMostHangs = 3;     // each costs a whole timeout
constexpr size_t kExamplesKept = 16;  // of a fault's failing cases, against which hints are tried
constexpr int64_t kShortestUseful = 16;  // tokens. Steering below this would leave little to check

// Whether a case that shows it can show no other fault in its values.
bool hides_others(const Case& c, const Finding& finding) {
  return finding.symptom <= Symptom::error || finding.symptom == Symptom::stray_write ||
         (is_about_values(finding) && c.operand(finding.tensor).role == Role::output);
}

// One in so many cases still goes where a fault shows, since another may lie there too. 0: none
// does, because it would cost a timeout or a new worker.
int64_t period_of_visits(const Failure& failure) {
  const Finding& finding = failure.result.findings[0];
  return finding.symptom <= Symptom::hang ? 0 : hides_others(failure.result.c, finding) ? 8 : 2;
}

// The conditions of a trigger of which a case can break one and still be worth checking.
Where ways_out(const Where& trigger, const Failure& failure) {
  const auto& dimensions = failure.result.c.signature->dimensions;
  Where ways = trigger;
  std::erase_if(ways, [&](const Clause& x) {
    if (x.key == "grad") return !hides_others(failure.result.c, failure.result.findings[0]);
    const auto dimension = std::ranges::find(dimensions, x.key, &Dimension::name);
    return dimension != dimensions.end() && dimension->axis == Axis::token && x.relation == ">=" &&
           std::stoll(x.values[0]) <= kShortestUseful;
  });
  return ways;
}

// Spreads the indices, whose low bits choose the property and the scenario.
uint64_t scrambled(int64_t index) { return uint64_t(index) * 0x9e3779b97f4a7c15 >> 32; }

}  // namespace

bool KnownFaults::Fault::explains(const Result& result, const Finding& finding) const {
  return std::ranges::any_of(sightings, [&](const Sighting& x) {
    const bool graver = !x.gross && !is_subtle(result) && is_about_values(result.findings[0]);
    const bool unlike =
        x.only && std::ranges::count(result.findings, *x.only, &Finding::symptom) == 0;
    return x.marks.contains(mark_of(finding)) && !graver && !unlike &&
           (!x.trigger || holds(*x.trigger, result.c));
  });
}

void KnownFaults::add(Failure failure, const Result& found) {
  ++sightings_;
  spdlog::debug("shrunk to '{}', with the trigger '{}'", failure.result.c.line(), failure.trigger);
  Sighting sighting{.trigger = trigger_of(failure),
                    .marks = marks_of(failure.result),
                    .gross = !is_subtle(failure.result) || !is_subtle(found)};
  if (failure.is_hurried) sighting.only = failure.result.findings[0].symptom;
  // A wrong gradient can vanish from a small case, as dk does for a single key.
  if (is_about_values(found.findings[0]) &&
      (!sighting.trigger || holds(*sighting.trigger, found.c))) {
    sighting.marks.merge(marks_of(found));
  }
  auto same = std::ranges::find_if(
      faults_, [&](const Fault& x) { return have_one_cause(x.failure, failure); });
  if (same == faults_.end()) {
    failure.cases = 0;
    same = faults_.insert(same, {.failure = std::move(failure)});
  } else if (const auto shown = trigger_of(same->failure); shown && sighting.trigger) {
    // Two guesses that have nothing in common do not show that the fault is always there.
    const Where both = widened(*shown, *sighting.trigger);
    if (!both.empty() || !(failure.is_hurried || same->failure.is_hurried)) {
      same->failure.trigger = to_string(both);
    } else if (!failure.is_hurried) {
      same->failure.trigger = failure.trigger;
    }
  }
  same->sightings.push_back(std::move(sighting));
}

void KnownFaults::count(const Result& result) {
  for (Fault& fault : faults_) {
    const auto shows = [&](const Finding& x) { return fault.explains(result, x); };
    if (std::ranges::none_of(result.findings, shows)) continue;
    ++fault.failure.cases;
    auto& examples = fault.failure.examples;
    if (examples.size() < kExamplesKept && result.after.empty()) examples.push_back(result.c);
  }
}

bool KnownFaults::has_cause_of(const Failure& failure) const {
  return std::ranges::any_of(faults_,
                             [&](const Fault& x) { return have_one_cause(x.failure, failure); });
}

bool KnownFaults::has_look_of(const Result& result) const {
  const std::string mark = mark_of(result.findings[0]);
  return std::ranges::any_of(faults_, [&](const Fault& x) {
    return std::ranges::count(x.failure.result.findings, mark, mark_of) > 0;
  });
}

bool KnownFaults::has_flaky_one() const {
  return std::ranges::any_of(faults_, comes_and_goes, &Fault::failure);
}

Result KnownFaults::unexplained(Result result, bool fresh) const {
  if (result.outcome != Outcome::fail) return result;
  std::vector<Finding> left;
  bool hidden = false;
  for (const Finding& finding : result.findings) {
    // Wrong values follow from a wrong output, and say nothing of their own.
    if (hidden && is_about_values(finding)) continue;
    if (std::ranges::any_of(faults_, [&](const Fault& x) {
          const bool by_itself = x.failure.after.empty() && !comes_and_goes(x.failure);
          return (!fresh || by_itself || (!x.failure.after.empty() && !result.after.empty())) &&
                 x.explains(result, finding);
        })) {
      hidden |= hides_others(result.c, finding);
    } else {
      left.push_back(finding);
    }
  }
  if (left.empty()) {
    result.outcome = std::ranges::any_of(result.findings, is_about_values) || hidden
                         ? Outcome::known
                         : Outcome::pass;
  }
  result.findings = std::move(left);
  return result;
}

std::optional<GivenCase> KnownFaults::case_at(const CaseOrder& order, int64_t index) const {
  std::optional<GivenCase> drawn = order.at(index);
  if (!drawn || order.turn(index).stage < Turn::Stage::sanitized) return drawn;
  const uint64_t chance = scrambled(index);
  Where detours;
  bool avoids = false;
  bool costly = false;
  for (const Fault& fault : faults_) {
    const int64_t period = period_of_visits(fault.failure);
    for (const Sighting& sighting : fault.sightings) {
      const Where trigger = sighting.trigger.value_or(Where{});
      const Where ways = ways_out(trigger, fault.failure);
      if (ways.empty()) continue;
      // Each condition is broken in turn, so that every feature is still checked without the rest.
      const Clause& way = ways[chance / 8 % ways.size()];
      Clause& detour = detours.emplace_back(negated(way));
      std::ranges::copy_if(trigger, std::back_inserter(detour.premises),
                           [&](const Clause& x) { return x.text() != way.text(); });
      if (detour.holds(drawn->c)) continue;
      avoids |= period == 0 || chance % period != 0;
      costly |= period == 0;
    }
  }
  if (!avoids) return drawn;
  std::optional<GivenCase> other = order.at(index, detours);
  return other || costly ? other : drawn;
}

std::string KnownFaults::dead_end(int64_t cases) const {
  if (sightings_ >= kMostSightings)
    return fmt::format("{} failures had been shrunk, which is the most for one run", sightings_);
  int64_t hangs = 0;
  for (const Fault& fault : faults_) {
    const Failure& failure = fault.failure;
    const Finding& finding = failure.result.findings[0];
    const bool unavoidable = std::ranges::any_of(fault.sightings, [&](const Sighting& x) {
      return ways_out(x.trigger.value_or(Where{}), failure).empty();
    });
    if (finding.symptom == Symptom::hang) hangs += unavoidable ? kMostHangs : failure.cases;
    if (hangs >= kMostHangs) return "each further hang would cost a whole timeout";
    // Its trigger may be missing only because the search had no time. Then most cases pass.
    const bool frequent = finding.symptom <= Symptom::hang || failure.cases * kFrequent >= cases;
    if (unavoidable && frequent && hides_others(failure.result.c, finding) &&
        failure.cases >= kMostRepeats) {
      return "a fault shows again and again, and no kind of case was found that avoids it";
    }
  }
  return "";
}

std::vector<Failure> KnownFaults::ranked() const {
  std::vector<Failure> failures(faults_.size());
  std::ranges::transform(faults_, failures.begin(), &Fault::failure);
  std::ranges::stable_sort(failures, {}, rank_of);
  return failures;
}

}  // namespace attncheck::inline runner
