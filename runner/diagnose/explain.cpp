// Asks of wrong values whether they are rounding, a known mistake or only another convention, and
// writes the reproducer.
#include <fmt/core.h>

#include <algorithm>
#include <numbers>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/shrink.hpp"
#include "runner/diagnose/hints.hpp"
#include "runner/diagnose/triage.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck::inline runner {
namespace {

bool fits(Trial& trial, const Outputs& outputs, const Case& c, const std::string& profile,
          const Evaluate& wrong = nullptr) {
  return attncheck::fits({trial.inputs(), outputs, trial.result.findings, trial.execution.threads},
                         c, profile, wrong);
}

// Runs the kernel again, as it is or as it might be declared, on the cases of one failure.
class Inquiry {
 public:
  Inquiry(const Setting& setting, const Failure& failure)
      : setting_(setting),
        kernel_(setting.kernel),
        failure_(failure),
        cases_{failure.result.c},
        pool_(kernel_.command, 1) {
    // A small case fits much by chance, so a hint must fit the case that was first found as well.
    if (failure.original != cases_[0] && kernel_.op->work(failure.original) <= kMostHintWork) {
      cases_.push_back(failure.original);
    }
  }

  std::vector<std::string> hints() {
    const Finding& finding = failure_.result.findings.front();
    const bool wrong =
        finding.symptom == Symptom::out_of_bound || finding.symptom == Symptom::systematic;
    std::string hint;
    if (wrong) hint = mistake(kernel_.profile);
    if (wrong && hint.empty() && may_be_rounding(finding)) hint = rounding();
    if (kernel_.is_function && finding.symptom != Symptom::hang) {
      if (wrong && hint.empty()) hint = mistake(lenient());
      if (wrong && hint.empty()) hint = lse_base(finding);
      if (hint.empty() && (wrong || finding.symptom == Symptom::error)) hint = layout();
      if (hint.empty()) hint = limit();
      if (hint.empty()) hint = accident(finding);
    }
    return hint.empty() ? std::vector<std::string>{} : std::vector{hint};
  }

 private:
  // A function with another convention is often written in plain framework operations as well.
  [[nodiscard]] std::string lenient() const { return kernel_.profile + "+unfused"; }

  // The candidates that fit what the kernel gives for each of the cases.
  template <class Fits>
  std::vector<std::string> all_fitting(const Kernel& kernel, std::vector<std::string> candidates,
                                       Fits test) {
    for (const Case& c : cases_) {
      if (candidates.empty()) break;
      Trial trial(kernel, pool_, c, setting_.execution);
      try {
        const Outputs outputs = trial.run(trial.call());
        if (trial.judge(outputs) && &kernel == &kernel_) return {};
        std::erase_if(candidates, [&](const auto& x) { return !test(trial, outputs, x); });
      } catch (const Trial::Ended&) {
        return {};
      } catch (const UsageError&) {
        return {};  // the case's strides do not fit another layout
      }
    }
    return candidates;
  }

  std::string mistake(const std::string& profile) {
    const auto mistakes = kernel_.op->mistakes(cases_[0]);
    std::vector<std::string> names(mistakes.size());
    std::ranges::transform(mistakes, names.begin(), &Mistake::description);
    const auto fitting =
        all_fitting(kernel_, names, [&](Trial& trial, const Outputs& outputs, const auto& x) {
          const auto all = kernel_.op->mistakes(trial.c);
          const auto same = std::ranges::find(all, x, &Mistake::description);
          return same != all.end() && fits(trial, outputs, same->instead, profile, same->evaluate);
        });
    if (fitting.empty()) return "";
    const std::string& name = fitting.front();
    return word_hints(fitting, profile, {}).front() +
           declaration_for(std::ranges::find(mistakes, name, &Mistake::description)->instead);
  }

  // Nothing for a function that ignores what it is told: that is no convention.
  [[nodiscard]] std::string declaration_for(const Case& instead) const {
    if (!kernel_.is_function) return "";
    for (const Option& option : kernel_.op->signature.options) {
      const std::string& name = option.name;
      const auto& choices = option.choices;
      const bool numeric = option.numeric;
      const std::string asked = cases_[0].text(name);
      const std::string got = instead.text(name);
      if (asked == got) continue;
      if (option.opt_in && got == choices[0]) {
        return fmt::format(": if it is not meant to take that, declare fixed=\"{}={}\"", name, got);
      }
      if (!contains(kernel_.parameters, name)) {
        return fmt::format(": if it is always so, declare fixed=\"{}={}\"", name, got);
      }
      if (option.opt_in) continue;
      if (numeric && asked == choices[0]) {
        return fmt::format(": if that is its default, declare default_{}={}", name, got);
      }
      if (!numeric && asked != choices[0] && got != choices[0]) {
        return fmt::format(": if that is what it means by True, declare {}=\"{}\"", name, got);
      }
    }
    return "";
  }

  // One case can fit a rounding that the kernel does not make. Large scores, scores with a common
  // part and a long sum tell the roundings apart, so the profiles that fit those too are preferred.
  std::vector<std::string> likeliest(const std::vector<std::string>& profiles) {
    Case plain = cases_[0];
    for (const auto& key : optional_keys(plain)) {
      if (!key.ends_with(".dtype") && holds(kernel_.domain, plain.without(key)))
        plain = pruned(plain.without(key));
    }
    for (const auto& dimension : plain.signature->dimensions) {
      if (dimension.axis == Axis::token) plain = plain.with(dimension.name, 64);
    }
    std::vector<Case> telling{plain.with("inputs", "peaked"),
                              plain.with("inputs", "positive").with("gain", 3)};
    for (const auto& dimension : plain.signature->dimensions) {
      if (dimension.axis == Axis::token) telling.push_back(plain.with(dimension.name, 2048));
    }
    auto likely = profiles;
    for (const Case& c : telling) {
      if (!holds(kernel_.domain, c) || kernel_.op->work(c) > kMostHintWork / 10) continue;
      Trial trial(kernel_, pool_, c, setting_.execution);
      try {
        const Outputs outputs = trial.run(trial.call());
        std::erase_if(likely, [&](const auto& x) { return !fits(trial, outputs, trial.c, x); });
      } catch (const Trial::Ended&) {
        continue;
      }
    }
    return likely.empty() ? profiles : likely;
  }

  std::string rounding() {
    const auto fitting = all_fitting(kernel_, looser_profiles(kernel_.profile),
                                     [](Trial& trial, const Outputs& outputs, const auto& x) {
                                       return fits(trial, outputs, trial.c, x);
                                     });
    if (fitting.empty()) return "";
    // Plain framework operations round in several places, and each of those alone may fit a case.
    const bool unfused = kernel_.is_function && contains(fitting, "unfused") &&
                         (fitting[0].ends_with("scaled_query") || fitting[0].ends_with("scores") ||
                          fitting[0].ends_with("rounded_sum"));
    return word_hints({}, kernel_.profile,
                      unfused ? std::vector<std::string>{"unfused"} : likeliest(fitting))
        .at(0);
  }

  // Whether it is right once declared so, but perhaps for a known mistake.
  bool is_right_as(const Kernel& declared) {
    const auto test = [](Trial& trial, const Outputs& outputs, const std::string& profile) {
      return fits(trial, outputs, trial.c, profile) ||
             std::ranges::any_of(trial.kernel.op->mistakes(trial.c), [&](const Mistake& mistake) {
               return fits(trial, outputs, mistake.instead, profile, mistake.evaluate);
             });
    };
    return !all_fitting(declared, {lenient()}, test).empty();
  }

  std::string lse_base(const Finding& finding) {
    if (cases_[0].operand(finding.tensor).role != Role::statistic) return "";
    Kernel declared = kernel_;
    const bool natural = kernel_.lse_to_natural == 1;
    declared.lse_to_natural = natural ? std::numbers::ln2 : 1;
    if (!is_right_as(declared)) return "if its second result is no LSE, declare lse=False";
    return fmt::format("the LSE would be right in another base: declare lse_base={}",
                       natural ? "2" : "\"e\"");
  }

  std::string layout() {
    for (const auto& layout : other_layouts(kernel_)) {
      Kernel declared = kernel_;
      declared.layout = layout;
      if (!is_right_as(declared)) continue;
      return fmt::format("it takes its axes in another order: declare layout=\"{}\"", layout);
    }
    return "";
  }

  // What the inputs hold: poison in unused slots, -inf in a bias, empty sequences, strong gates.
  std::vector<std::string> input_limits() {
    const Case& c = cases_[0];
    for (const Option& option : c.signature->options) {
      const std::string value = c.text(option.name);
      if (!option.of_inputs || value == option.choices[0]) continue;
      if (option.list) {
        const auto ragged = std::ranges::find(c.signature->ragged, option.name,
                                              [](const Ragged& x) { return "lengths" + x.suffix; });
        if (ragged == c.signature->ragged.end()) continue;
        auto lengths = sequence_lengths(c, ragged->dimension);
        if (std::ranges::count(lengths, 0) == 0) continue;
        std::ranges::replace(lengths, 0, 1);
        if (passes(with_lengths(c, ragged->dimension, lengths))) return {option.name + "!=drawn"};
      } else if (passes(c.without(option.name))) {
        const bool two = option.choices.size() == 2;
        return {option.name + (two ? "=" + option.choices[0] : "!=" + value)};
      }
    }
    return {};
  }

  // An option that it does not take, takes only in the forward pass, or always needs.
  std::vector<std::string> opt_in_limits() {
    const Case& c = cases_[0];
    const bool raised = failure_.result.findings.front().symptom == Symptom::error;
    for (const Option& option : c.signature->options) {
      if (!contains(kernel_.options, option.name)) continue;
      const std::string& off = option.choices[0];
      if (c.text(option.name) == off) {
        const Case on = c.with(option.name, option.choices[1]);
        if (raised && passes(on)) return {option.name + "!=" + off};
      } else if (passes(pruned(c.without(option.name)))) {
        const bool forward = c.has_backward() && passes(c.with("grad", "none"));
        return {option.name + (forward ? "!=" + off + "->grad=none" : "=" + off)};
      }
    }
    return {};
  }

  // Shrinking kept a feature that many kernels leave out, so the failure needs it.
  std::string limit() {
    const Case& c = cases_[0];
    const Operand* observed = observed_operand(c);
    if (observed != nullptr && failure_.result.findings.front().tensor == observed->name) return "";
    std::vector<std::string> clauses = input_limits();
    for (const auto& dimension : c.signature->dimensions) {
      const std::string& other = dimension.fallback;
      if (other.empty() || parse_integer(other) || c.text(dimension.name) == c.text(other))
        continue;
      const bool fewer = c.integer(dimension.name) < c.integer(other);
      const char* relation = dimension.axis == Axis::token && fewer ? ">=" : "=";
      if (passes(c.without(dimension.name))) clauses.push_back(dimension.name + relation + other);
    }
    for (const char* clause : {"contiguous=1", "mixed=0"}) {
      const Where where = parse_where(*c.signature, clause);
      if (holds(where, c)) continue;
      Case without = c;
      for (const auto& [key, value] : c.keys) {
        if (key.find('.') != std::string::npos || key == "layout") without.keys.erase(key);
      }
      if (passes(without)) clauses.emplace_back(clause);
    }
    // Shrinking may have brought in a feature that the first failure did not have.
    std::erase_if(clauses, [&](const std::string& clause) {
      return holds(parse_where(*c.signature, clause), failure_.original);
    });
    if (clauses.empty()) clauses = opt_in_limits();
    if (clauses.empty()) return "";
    return fmt::format(
        "if it is not meant for such a case, it should refuse it; or add {} to its declared domain",
        clauses.front());
  }

  [[nodiscard]] std::string accident(const Finding& finding) const {
    const bool raised =
        finding.symptom == Symptom::error && finding.message.find("  File \"") != std::string::npos;
    if (!raised || kernel_.declares_limits || !finding.where.empty()) return "";
    if (kernel_.may_lack_backward && finding.message.starts_with("in the backward pass")) {
      return "if it has no backward pass, declare backward=False";
    }
    return "this exception is no check of the arguments; if the kernel is not meant for such a "
           "case, it should assert that before its work";
  }

  bool passes(const Case& c) {
    if (!inconsistency(c).empty()) return false;
    Trial trial(kernel_, pool_, c, setting_.execution);
    return check(find_property(failure_.result.property), trial).outcome == Outcome::pass;
  }

  const Setting& setting_;
  const Kernel& kernel_;
  const Failure& failure_;
  std::vector<Case> cases_;
  WorkerPool pool_;
};

}  // namespace

Failure explain(const Setting& setting, Failure failure) {
  if (!failure.result.after.empty()) {
    std::ranges::move(std::exchange(failure.result.after, {}), std::back_inserter(failure.after));
    failure.result.property = "accuracy";
  }
  // Hints come from single calls, which say nothing of a failure that needs earlier ones.
  if (failure.after.empty() && setting.kernel.op->work(failure.result.c) <= kMostHintWork) {
    failure.hints = Inquiry(setting, failure).hints();
  }
  failure.reproduce = reproducer(setting.kernel, setting.execution, failure.result.c,
                                 failure.result.property, failure.after);
  if (!failure.found_by.empty()) failure.result.property = failure.found_by;
  return failure;
}

}  // namespace attncheck::inline runner
