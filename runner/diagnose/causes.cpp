// Which failures are shown as one, and in which order.
#include "runner/diagnose/causes.hpp"

#include <set>

#include "fixtures/text.hpp"
#include "properties/generate/shrink.hpp"
#include "properties/ordinary.hpp"
#include "runner/diagnose/trigger.hpp"

namespace attncheck::inline runner {
namespace {

constexpr int64_t kOneTile = 64;  // tokens. Below it, a least length says little about a fault

// The keys of a trigger that tell one fault from another. An error near its bound shows or not by
// the data, the dtype and the sizes of a sum, so for such a fault those are left out.
std::set<std::string> features(const Failure& failure, bool subtle) {
  const Case& c = failure.result.c;
  std::set<std::string> keys;
  for (const Clause& x : trigger_of(failure).value_or(Where{})) {
    const auto& dimensions = c.signature->dimensions;
    const auto dimension = std::ranges::find(dimensions, x.key, &Dimension::name);
    const auto size = parse_integer(x.values[0]);
    const bool is_size = dimension != dimensions.end() && size > 0;
    if (x.key == "inputs" || x.key == "grad" || (subtle && (is_size || x.key == "dtype"))) continue;
    if (is_size && (size == 1 || (dimension->axis == Axis::token && size <= kOneTile))) continue;
    keys.insert(x.modulus.empty() ? x.key : x.key + "%");
  }
  return keys;
}

std::set<std::string> features(const Failure& failure) {
  return features(failure, is_subtle(failure.result));
}

// A fault that always shows may well have been found at an edge.
bool is_at_edge(const Failure& failure) {
  const auto trigger = trigger_of(failure);
  return is_edge(failure.result.c) && !(trigger && trigger->empty());
}

// Without triggers: the case but for its data, its dtype and its head dims.
Case skeleton(Case c) {
  for (const char* key : {"seed", "inputs", "dtype", "grad"}) c.keys.erase(key);
  for (const auto& dimension : c.signature->dimensions) {
    if (dimension.axis == Axis::channel) c.keys.erase(dimension.name);
  }
  return c;
}

}  // namespace

bool is_about_values(const Finding& finding) { return finding.symptom >= Symptom::unwritten; }

bool is_subtle(const Result& result) {
  return result.findings[0].symptom >= Symptom::out_of_bound && !is_gross(result);
}

std::string mark_of(const Finding& finding) {
  const bool across_calls =
      finding.symptom == Symptom::dependence || finding.symptom == Symptom::nondeterministic;
  if (is_about_values(finding) && !across_calls) return finding.tensor;
  const auto lines = split(finding.message, "\n");
  const bool raised = finding.symptom == Symptom::error && !lines.empty();
  return to_string(finding.symptom) + " " + finding.tensor +
         (raised ? join(split(lines.back(), "0123456789"), "") : "");
}

std::set<std::string> marks_of(const Result& result) {
  // An overwritten input is no cause of wrong values, which get a diagnosis of their own.
  const bool overwrites = result.findings[0].symptom == Symptom::input_changed;
  std::set<std::string> marks;
  for (const Finding& finding : result.findings) {
    if (!overwrites || !is_about_values(finding)) marks.insert(mark_of(finding));
  }
  return marks;
}

bool comes_and_goes(const Failure& failure) { return failure.failed_runs < failure.runs; }

bool look_alike(const Result& a, const Result& b) {
  return a.findings[0].symptom == b.findings[0].symptom &&
         a.findings[0].tensor == b.findings[0].tensor && is_gross(a) == is_gross(b);
}

bool have_one_cause(const Failure& a, const Failure& b) {
  const bool alike = marks_of(a.result).contains(mark_of(b.result.findings[0]));
  if (alike && comes_and_goes(a) && comes_and_goes(b)) return true;
  if (!alike || is_at_edge(a) != is_at_edge(b)) return false;
  // A guess is no reason to put finite wrong values down to a fault that gives NaN.
  if ((a.is_hurried || b.is_hurried) &&
      a.result.findings[0].symptom != b.result.findings[0].symptom)
    return false;
  if (a.trigger.empty() || b.trigger.empty()) return skeleton(a.result.c) == skeleton(b.result.c);
  // Extreme patterns each have faults of their own.
  const bool by_values = !has_moderate_values(a.result.c) && !has_moderate_values(b.result.c);
  // A trigger that names fewer features, and holds for the other's case, is the better account.
  // One that names others must not hold for a neighbour of that case which passes.
  const auto covers = [](const Failure& x, const Failure& y) {
    const Where trigger = trigger_of(x).value_or(Where{});
    const auto refutes = [&](const std::string& change) {
      const size_t equals = change.find('=');
      return holds(trigger, y.result.c.with(change.substr(0, equals), change.substr(equals + 1)));
    };
    return !features(x).empty() && holds(trigger, y.result.c) &&
           (std::ranges::includes(features(y), features(x)) ||
            std::ranges::none_of(y.passing, refutes));
  };
  const bool same = features(a) == features(b) || features(a, false) == features(b, false);
  return (same || covers(a, b) || covers(b, a)) && (!by_values || look_alike(a.result, b.result));
}

Rank rank_of(const Failure& failure) {
  const Symptom symptom = failure.result.findings[0].symptom;
  const bool loud = symptom <= Symptom::error || symptom == Symptom::not_finite;
  if (is_at_edge(failure)) return loud ? Rank::loud_at_edge : Rank::silent_at_edge;
  return loud ? Rank::loud : Rank::silent;
}

}  // namespace attncheck::inline runner
