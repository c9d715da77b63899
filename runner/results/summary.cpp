// Adds up one kernel's results.
#include "runner/results/summary.hpp"

#include <algorithm>

#include "fixtures/text.hpp"
#include "harness/formula.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck::inline runner {
namespace {

// Refusals that differ only in their numbers have one cause. Its text does not depend on the
// order in which they come.
void count_reason(std::map<std::string, int64_t>& reasons, const std::string& reason) {
  const auto words = [](const std::string& text) { return split(text, "0123456789"); };
  const auto same =
      std::ranges::find_if(reasons, [&](const auto& x) { return words(x.first) == words(reason); });
  if (same == reasons.end()) {
    reasons[reason] = 1;
    return;
  }
  const auto [text, count] = *same;
  reasons.erase(same);
  reasons[std::min(text, reason)] = count + 1;
}

void note_features(const Case& c, std::map<std::string, std::set<std::string>>& seen) {
  const auto note = [&](const std::string& key, const std::string& value) {
    if (seen[key].size() < 2) seen[key].insert(value);  // a second value shows that it varied
  };
  for (const auto& [name, axis, fallback] : c.signature->dimensions) {
    const bool copies = !fallback.empty() && !parse_integer(fallback);
    note(name, copies && c.text(name) == c.text(fallback) ? fallback : c.text(name));
  }
  for (const auto& option : c.signature->options) {
    if (c.meets(option.needs)) note(option.name, c.text(option.name));
  }
  for (const char* key : {"dtype", "inputs"}) note(key, c.text(key));
  if (!c.has_backward()) note("grad", "none");
  if (c.has_backward()) seen["grad"] = {"none", "all"};
}

}  // namespace

Verdict worse(Verdict a, Verdict b) { return a == Verdict::failed || b == Verdict::passed ? a : b; }

void Tally::add(const Result& result) {
  switch (result.outcome) {
    case Outcome::pass:
      ++(result.weak ? weak : passed);
      return;
    case Outcome::fail:
      ++failed;
      return;
    case Outcome::known:
      ++known;
      return;
    case Outcome::unsupported:
      ++unsupported;
      return;
    case Outcome::out_of_memory:
      ++out_of_memory;
      return;
  }
}

void Summary::add(const Result& result) {
  if (properties.empty()) cases = {.failed = cases.failed};
  cases.add(result);
  properties[result.property].add(result);
  if (!result.reason.empty() && result.outcome != Outcome::known)
    count_reason(refusals, result.reason);
  if (!result.backward_refusal.empty()) count_reason(backward_refusals, result.backward_refusal);
  backward_raised |= result.backward_raised;
  varied.insert(result.varied.begin(), result.varied.end());
  coverage.add(result);
  shortened += result.shortened;
  if (result.outcome != Outcome::pass) return;
  note_features(result.backward_refusal.empty() ? result.c : result.c.with("grad", "none"),
                values_passed);
  const bool of_formula = formula_of(operator_of(result.c)) != nullptr;
  const bool is_unchecked =
      std::ranges::all_of(result.tensors, [](const TensorError& x) { return x.checked == 0; });
  for (const TensorError& tensor : result.tensors) {
    if (of_formula) {
      // One that the formula does not return is in the kernel's notes.
      if (tensor.checked == 0 && result.c.operand(tensor.name).role == Role::statistic) continue;
      Boundedness& own = boundedness[tensor.name];
      ++own.cases;
      if (tensor.weak) ++(is_unchecked ? own.too_large : own.weak[result.c.text("inputs")]);
    }
    evidence[tensor.name] |= !tensor.weak;
    double& share = shares[parse_dtype(result.c.text("dtype"))][tensor.name];
    share = std::max(share, tensor.share);
    systematic_share = std::max(systematic_share, tensor.systematic_share);
    // Sampling leaves out no gradient. Its unchecked elements are those that may have any value.
    if (!of_formula && tensor.elements > 0 && !result.c.operand(tensor.name).is_backward()) {
      least_checked = std::min(least_checked, double(tensor.checked) / double(tensor.elements));
    }
  }
}

// Beside cases that were checked, in either order, timed ones count only where they failed.
void Summary::add(const Measurement& measurement) {
  cases.failed += is_failure(measurement);
  if (!properties.empty()) return;
  const Cell cell = measurement.cell;
  cases.passed += cell == Cell::timed;
  cases.weak += cell == Cell::weak;
  cases.unsupported += cell == Cell::unsupported;
  cases.out_of_memory += cell == Cell::out_of_memory || cell == Cell::too_large;
}

bool is_failure(const Measurement& measurement) {
  return measurement.cell == Cell::failed || measurement.cell == Cell::crashed;
}

void Summary::hold_to_asked(const Signature& signature) {
  required = asked.properties;
  if (cases.passed == 0) return;
  for (const auto& name : asked.dtypes) {
    if (shares.contains(parse_dtype(name))) continue;
    omissions.push_back("no case in " + name +
                        " passed. If the kernel does not take that dtype, leave it out; if it "
                        "does, run more --cases");
  }
  for (const auto& name : asked.layers) {
    if (coverage.models.has(name)) continue;
    omissions.push_back("no case passed at the layer '" + name +
                        "' with its own head dim and, if it has a window, more keys than that. "
                        "Run more --cases, or rule it out with --where");
  }
  if (auto cause = gradient_gap(signature); !cause.empty()) omissions.push_back(std::move(cause));
  // After a failure a run may have stopped early, and its verdict is known.
  if (cases.failed == 0) std::ranges::copy(coverage.gaps(), std::back_inserter(omissions));
}

std::string Summary::gradient_gap(const Signature& signature) const {
  const bool saw_gradient = std::ranges::any_of(signature.operands, [&](const Operand& x) {
    return x.is_backward() && evidence.contains(x.name);
  });
  if (saw_gradient) return "";
  if (backward_raised) {
    return "every backward pass raised an exception; if there is none, declare backward=False";
  }
  if (!asked.gradients) return "";
  return "gradients were asked for, and none was compared. If the kernel has no backward pass for "
         "such cases, ask for grad=none";
}

std::string Summary::gap() const {
  if (!omissions.empty()) return join(omissions, "\n");
  if (cases.passed == 0) {
    return cases.weak > 0
               ? "every case that ran was weak: a guess would have passed it too. Try "
                 "milder inputs, or a tighter profile"
               : "no case was compared with the reference, since the kernel takes none of those "
                 "that were asked for. Change --where, or what the kernel declares";
  }
  for (const auto& name : required) {
    if (!properties.contains(name) || properties.at(name).passed == 0) {
      return "no case of " + name + " passed. If it does not apply to the kernel, leave it out";
    }
  }
  for (const auto& [name, strong] : evidence) {
    if (strong) continue;
    return "every check of " + name +
           " was weak: a guess would have passed it too. Run more --cases, or a tighter profile";
  }
  return "";
}

Verdict Summary::verdict() const {
  if (cases.failed > 0 || !alarms.empty()) return Verdict::failed;
  return gap().empty() ? Verdict::passed : Verdict::unchecked;
}

std::vector<std::string> Summary::never_varied() const {
  std::vector<std::string> fixed;
  for (const auto& [key, values] : values_passed) {
    if (values.size() == 1) fixed.push_back(key + "=" + *values.begin());
  }
  return fixed;
}

}  // namespace attncheck::inline runner
