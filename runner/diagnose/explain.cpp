// Asks of wrong values whether they are a known mistake or rounding, and of any failure whether it
// lies only where a kernel may refuse to go. Writes the reproducer.
#include <fmt/core.h>

#include <algorithm>

#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/shrink.hpp"
#include "properties/generate/variants.hpp"
#include "properties/ordinary.hpp"
#include "runner/diagnose/causes.hpp"
#include "runner/diagnose/hints.hpp"
#include "runner/diagnose/rounding_fit.hpp"
#include "runner/diagnose/triage.hpp"
#include "runner/diagnose/trigger.hpp"
#include "runner/results/formatting.hpp"
#include "runner/schedule/interrupt.hpp"
#include "runner/variants/allowance.hpp"

namespace attncheck::inline runner {
namespace {

constexpr int64_t kFreshLength = 64;  // tokens. A shorter case fits much by chance

bool is_wrong_value(const Finding& finding) {
  return finding.symptom == Symptom::out_of_bound || finding.symptom == Symptom::systematic;
}

// Whether a rounding that no profile has, such as one to int8, could be to blame.
bool looks_like_rounding(const Judgement& judgement) {
  constexpr double kLargestError = 0.25;  // of the right values' RMS
  return std::ranges::all_of(judgement.findings, may_be_rounding) &&
         std::ranges::all_of(judgement.tensors, [](const TensorError& x) {
           return x.share <= 1 || x.max_abs <= kLargestError * x.rms_want;
         });
}

// A condition that a kernel may put on its cases, and a failing case changed to meet it.
struct Limit {
  std::string clause;
  Case within;
};

void add_limits_of_inputs(std::vector<Limit>& limits, const Case& c) {
  for (const Option& option : c.signature->options) {
    // NaN in unused slots, or -inf in a bias.
    if (option.of_inputs && !option.list && !option.needs.empty()) {
      limits.push_back({option.name + "=" + option.choices[0], c.without(option.name)});
    }
    if (option.name == "scale") limits.push_back({"scale>0", c.without("scale")});
  }
  for (const Ragged& ragged : c.signature->ragged) {
    auto lengths = sequence_lengths(c, ragged.dimension);
    if (c.integer(ragged.dimension) == 0 || std::ranges::count(lengths, 0) == 0) continue;
    std::ranges::replace(lengths, 0, 1);
    limits.push_back(
        {"lengths" + ragged.suffix + "!=drawn", with_lengths(c, ragged.dimension, lengths)});
  }
}

// The edges, and the features that no signature promises. An option that a function names is none.
std::vector<Limit> usual_limits(const Case& c) {
  std::vector<Limit> limits;
  add_limits_of_inputs(limits, c);
  for (const char* clause : {"aligned=1", "contiguous=1"})
    limits.push_back({clause, with_dense_tensors(c)});
  Case unmixed = c;
  std::erase_if(unmixed.keys, [](const auto& key) { return key.first.ends_with(".dtype"); });
  limits.push_back({"mixed=0", unmixed});
  for (const auto& [name, axis, other] : c.signature->dimensions) {
    limits.push_back({name + ">=1", c.with(name, 1)});
    if (other.empty() || parse_integer(other)) continue;
    const bool fewer = axis == Axis::token && c.integer(name) < c.integer(other);
    limits.push_back({name + (fewer ? ">=" : "=") + other, c.without(name)});
  }
  return limits;
}

// Runs the kernel again on the cases of one failure. Its one worker starts with the first call.
class Inquiry {
 public:
  Inquiry(const Setting& setting, const Failure& failure)
      : kernel_(setting.kernel),
        may_compile_(setting.may_compile),
        failure_(failure),
        smallest_(failure.result.c),
        unshrunk_(failure.examples),
        pool_(kernel_.command, 1),
        sampler_{kernel_, pool_, setting.execution} {
    if (std::ranges::count(unshrunk_, failure.original) == 0) unshrunk_.push_back(failure.original);
    std::ranges::stable_sort(unshrunk_, {}, [&](const Case& c) { return kernel_.op->work(c); });
  }

  std::string hint() {
    const auto& findings = failure_.result.findings;
    const Finding& first = findings.front();
    // A dropout mask is neither rounded nor a matter of limits.
    const Operand* observed = observed_operand(smallest_);
    if (first.symptom == Symptom::hang || (observed != nullptr && first.tensor == observed->name))
      return "";
    // A changed input or a stray write comes before the values, and must not hide them.
    const auto about_values = std::ranges::find_if(findings, is_about_values);
    const bool wrong =
        about_values != findings.end() && is_wrong_value(*about_values) && sample_failing_cases();
    std::string hint = wrong ? mistake(kernel_.profile) : "";
    if (wrong && hint.empty()) hint = rounding();
    if (kernel_.is_function) {
      // A function with a mistake is often written in plain framework operations as well.
      if (wrong && hint.empty()) hint = mistake(kernel_.profile + "+unfused");
      if (hint.empty()) hint = limit(first);
      if (hint.empty()) hint = accident(first);
    }
    if (!wrong || !hint.empty() || !like_rounding_) return hint;
    return "no profile fits: the errors are small, but none of the roundings that attncheck knows "
           "explains them";
  }

 private:
  // A small case fits much by chance, so the one that was first found is sampled too. False if
  // they do not fail in a plain call.
  bool sample_failing_cases() {
    std::vector<Case> cases{smallest_};
    if (failure_.original != smallest_ && kernel_.op->work(failure_.original) <= kMostHintWork) {
      cases.push_back(failure_.original);
    }
    for (const Case& c : cases) {
      const Sample& sample = samples_.emplace_back(sampler_.take(c));
      if (!sample.ran()) return false;
      const Judgement judgement = judge_under(kernel_.profile, sample, threads());
      findings_.push_back(judgement.findings);
      like_rounding_ &= looks_like_rounding(judgement);
    }
    return !findings_[0].empty();
  }

  [[nodiscard]] std::string mistake(const std::string& profile) const {
    // Where the right formula fits that profile too, so does a mistake that changes nothing here.
    if (judge_under(profile, samples_[0], threads()).findings.empty()) return "";
    for (const Mistake& mistake : kernel_.op->mistakes(samples_[0].c)) {
      bool explains = true;
      for (size_t i = 0; i < samples_.size() && explains; ++i) {
        const Sample& x = samples_[i];
        const auto all = kernel_.op->mistakes(x.c);
        const auto same = std::ranges::find(all, mistake.description, &Mistake::description);
        explains = same != all.end() && fits({x.inputs, x.outputs, findings_[i], threads()},
                                             same->instead, profile, same->evaluate);
      }
      if (explains) return word_hints({mistake.description}, profile, {}).front();
    }
    return "";
  }

  // The failing case with its options, with other data and enough of it.
  [[nodiscard]] Case fresh_case() const {
    const Case reseeded = smallest_.with("seed", smallest_.integer("seed") ^ 1);
    Case c = with_dense_tensors(reseeded);
    for (const auto& dimension : c.signature->dimensions) {
      if (dimension.axis != Axis::token) continue;
      c = c.with(dimension.name, std::max(kFreshLength, smallest_.integer(dimension.name)));
    }
    return sampler_.is_open(c) && is_cheap(kernel_, c) ? c : reseeded;
  }

  // A looser profile that fresh cases pass, and that every failing case fits.
  [[nodiscard]] std::string rounding() const {
    const auto may_be = [](const auto& x) { return std::ranges::all_of(x, may_be_rounding); };
    if (!std::ranges::all_of(findings_, may_be)) return "";
    const Case fresh = fresh_case();
    const bool small = kernel_.op->work(fresh) <= kMostHintWork / 100;
    std::vector<Sample> samples = plan_samples(sampler_, fresh, /*with_long_sums=*/small);
    CompileAllowance allowance(kernel_, sampler_.execution, may_compile_);
    std::erase_if(samples, [&](const Sample& x) { return !allowance.admits(x.c); });
    samples = take_samples(sampler_, std::move(samples));
    samples.insert(samples.end(), samples_.begin(), samples_.end());
    auto candidates = looser_profiles(kernel_.profile);
    // Framework code that stores its scores has seldom just that rounding.
    if (kernel_.is_function && contains(candidates, "unfused"))
      std::erase(candidates, kernel_.profile + "+scores");
    // The unshrunk cases may be large, so only one that rules a profile out is kept.
    for (size_t round = 0; round <= unshrunk_.size(); ++round) {
      const auto profile = tightest_fit(sampler_, samples, candidates);
      if (!profile || profile == kernel_.profile) break;
      std::optional<Sample> misfit = first_misfit(*profile);
      if (!misfit) return word_hints({}, kernel_.profile, {*profile}).front();
      if (!misfit->ran()) break;
      samples.push_back(std::move(*misfit));
    }
    return "";
  }

  [[nodiscard]] std::optional<Sample> first_misfit(const std::string& profile) const {
    for (const Case& c : unshrunk_) {
      if (std::ranges::count(samples_, c, &Sample::c) > 0) continue;
      Sample sample = sampler_.take(c);
      if (!sample.ran() || !judge_under(profile, sample, threads()).findings.empty()) return sample;
    }
    return std::nullopt;
  }

  // A limit that keeps out every failing case. Wrong values on ordinary inputs are a bug wherever
  // they show.
  std::string limit(const Finding& finding) {
    const bool raised = finding.symptom <= Symptom::error;
    if (!raised && is_ordinary(smallest_)) return "";
    for (const Limit& limit : usual_limits(smallest_)) {
      const Where where = parse_where(*smallest_.signature, limit.clause);
      // Wrong values must owe to an edge, and not to GQA in a case that has an edge as well.
      const bool is_feature = !parse_integer(where[0].values[0]) &&
                              contains(names_of(smallest_.signature->dimensions), where[0].key);
      if (is_feature && !raised) continue;
      if (std::ranges::any_of(unshrunk_, [&](const Case& c) { return holds(where, c); })) continue;
      if (limit.within == smallest_ || !passes(limit.within)) continue;
      return "if it is not meant for such a case, it should refuse it; or " +
             (kernel_.declares_limits
                  ? fmt::format("add {} to its declared domain", limit.clause)
                  : fmt::format("leave such cases out with --where {}", shell_quote(limit.clause)));
    }
    return "";
  }

  [[nodiscard]] std::string accident(const Finding& finding) const {
    const bool raised =
        finding.symptom == Symptom::error && finding.message.find("  File \"") != std::string::npos;
    if (!raised || kernel_.declares_limits || !finding.where.empty()) return "";
    if (kernel_.may_lack_backward && finding.message.starts_with("in the backward pass")) {
      return "if it has no backward pass, declare backward=False";
    }
    if (const auto trigger = trigger_of(failure_); trigger && trigger->empty()) return "";
    return "this exception counts as a bug, since it comes from no check of the arguments. If the "
           "kernel is not meant for such a case, it should assert that before its work";
  }

  // Under the check of the property that failed, which need not draw such a case.
  bool passes(const Case& c) {
    if (!inconsistency(c).empty()) return false;
    Trial trial(kernel_, pool_, c, sampler_.execution);
    return check(find_property(failure_.result.property), trial).outcome == Outcome::pass;
  }

  [[nodiscard]] int threads() const { return sampler_.execution.threads; }

  const Kernel& kernel_;
  const bool may_compile_;
  const Failure& failure_;
  const Case& smallest_;
  std::vector<Case> unshrunk_;  // the least work first
  WorkerPool pool_;
  Sampler sampler_;
  std::vector<Sample> samples_;                 // of the smallest case, and of the first one found
  std::vector<std::vector<Finding>> findings_;  // of each sample
  bool like_rounding_ = true;                   // in every sample
};

}  // namespace

Failure explain(const Setting& setting, Failure failure) {
  if (!failure.result.after.empty()) {
    std::ranges::move(std::exchange(failure.result.after, {}), std::back_inserter(failure.after));
    failure.result.property = "accuracy";
  }
  // Hints come from single calls, which say nothing of a failure that needs earlier ones.
  if (!interrupted() && failure.after.empty() &&
      setting.kernel.op->work(failure.result.c) <= kMostHintWork) {
    try {
      std::string hint = Inquiry(setting, failure).hint();
      if (!hint.empty()) failure.hints = {std::move(hint)};
    } catch (const EnvironmentError& error) {
      failure.hints = {std::string("there is none, because ") + error.what()};
    }
  }
  failure.reproduce = reproducer(setting.kernel, setting.execution, failure.result.c,
                                 failure.result.property, failure.after);
  if (!failure.found_by.empty()) failure.result.property = failure.found_by;
  return failure;
}

}  // namespace attncheck::inline runner
