// Looks for the cause of a NaN, and for another reading under which wrong values are right.
#include "cli/compare/diagnose.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numbers>

#include "cli/compare/overflow.hpp"
#include "fixtures/text.hpp"
#include "runner/diagnose/hints.hpp"

namespace attncheck {
namespace {

// As in "2 of 64 elements, first at [b=0 t=1 h=0 d=7]: inf"; empty when the test holds for none.
template <class Test>
std::string elements_where(const std::string& axes, const Array& array, Test test) {
  int64_t count = 0;
  int64_t first = 0;
  for (int64_t i = 0; i < array.size(); ++i) {
    if (test(i) && count++ == 0) first = i;
  }
  if (count == 0) return "";
  return fmt::format("{} of {} elements, first at {}: {:.7g}", count, array.size(),
                     describe_element(axes, array.shape, first), array.values[first]);
}

// Whether a call that failed would pass against another reference. A large call is cut down to a
// sample of its forward pass.
bool sample_fits(const FailedCall& call, const Case& c, const std::string& profile,
                 const Evaluate& wrong = nullptr) {
  const double work = operator_of(c).work(c);
  if (work <= kMostHintWork) return fits(call, c, profile, wrong);
  const int64_t sample = c.integer("sample") * int64_t(std::ceil(work / kMostHintWork));
  return fits({forward_inputs(c, call.inputs), call.outputs, call.findings, call.threads},
              c.with("grad", "none").with("sample", sample), profile, wrong);
}

// Another layout, dtype or LSE base with which the files' outputs would pass; else empty.
std::string other_reading(const SavedCall& source, const Dump& dump,
                          const std::vector<Finding>& findings, const std::string& profile,
                          int threads) {
  const auto passes = [&](const Dump& x) {
    return sample_fits({x.inputs, x.outputs, findings, threads}, x.c, profile);
  };
  const Operand& first = dump.c.operand(findings.front().tensor);
  if (first.role == Role::statistic) {
    Dump natural = dump;
    for (double& x : natural.outputs.values.at(first.name).values) x *= std::numbers::ln2;
    if (passes(natural)) return fmt::format("an {} in base 2: multiply it by ln 2", first.name);
  }
  for (const Layout& layout : usual_layouts(source.named, source.given)) {
    if (layout.orders == source.layout.orders || dump.c.integer("sample") > 1) continue;
    if (passes(source.load(layout))) return "the layout " + layout.words;
  }
  // NumPy has no bf16, so many people widen their tensors in order to save them.
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    if (dump.c.text("dtype") != "fp32") break;
    Dump narrow = dump;
    narrow.c.keys["dtype"] = info(dtype).name;
    const auto narrows = [&](const auto& entry) {
      if (narrow.c.dtype(dump.c.operand(entry.first)) != dtype) return true;
      if (narrow.outputs.dtypes.contains(entry.first)) narrow.outputs.dtypes[entry.first] = dtype;
      return is_representable(entry.second, dtype);
    };
    if (std::ranges::all_of(dump.inputs, narrows) &&
        std::ranges::all_of(dump.outputs.values, narrows) && passes(narrow)) {
      return fmt::format("dtype={}, which has every one of these values", info(dtype).name);
    }
  }
  return "";
}

// The first looser profile under which the outputs pass, as an intermediate value may overflow.
std::string profile_that_overflows(const Dump& dump, const std::string& profile, int threads) {
  if (operator_of(dump.c).work(dump.c) > kMostHintWork) return "";
  for (const auto& looser : looser_profiles(profile)) {
    if (fits({dump.inputs, dump.outputs, {}, threads}, dump.c, looser)) return looser;
  }
  return "";
}

// Of a result that is not finite, although no kernel of this profile overflows.
std::string diagnose_failure(const Dump& dump, const std::string& result,
                             const std::string& profile, int threads) {
  if (const auto product = overflowing_product(dump, result); !product.empty()) {
    return fmt::format(
        "{0}\na kernel that keeps it in fp16 overflows there, and the profile {1} expects it in "
        "fp32\nkeep it in fp32, or pass --profile {1}+scores if the kernel means to round it",
        product, profile);
  }
  if (const auto looser = profile_that_overflows(dump, profile, threads); !looser.empty()) {
    return fmt::format(
        "an intermediate value can overflow in a kernel that rounds as the profile {} does, but "
        "not in one of the profile {}",
        looser, profile);
  }
  return fmt::format(
      "the kernel is wrong: the inputs are finite, and so is {} in every right kernel of the "
      "profile {}",
      result, profile);
}

}  // namespace

std::vector<std::string> non_finite_inputs(const Dump& dump) {
  std::vector<std::string> lines;
  for (const Operand* operand : dump.c.operands()) {
    if (!dump.inputs.contains(operand->name)) continue;
    const bool may_hide = operand->letters.ends_with('s');  // −∞ in a bias
    const Array& input = dump.inputs.at(operand->name);
    const std::string found = elements_where(dump.c.axes(*operand), input, [&](int64_t i) {
      if (operand->name == "lse_parts") return std::isnan(input.values[i]);  // ∞: an empty part
      return !std::isfinite(input.values[i]) && !(may_hide && input.values[i] < 0);
    });
    if (!found.empty()) lines.push_back(operand->name + " is NaN or infinite in " + found);
  }
  return lines;
}

std::string diagnose_range(const Dump& dump, const Expectations& expected,
                           const std::vector<Finding>& findings, const std::string& profile,
                           int threads) {
  const auto blamed = std::ranges::find(findings, Symptom::not_finite, &Finding::symptom);
  if (blamed != findings.end()) return diagnose_failure(dump, blamed->tensor, profile, threads);
  const Case& c = dump.c;
  const Outputs& outputs = dump.outputs;
  for (const Operand* operand : c.operands()) {
    const std::string& name = operand->name;
    const bool given = outputs.values.contains(name);
    if (operand->is_input() || (!given && !outputs.values.empty())) continue;
    const Expected& want = expected.at(name);
    const DTypeInfo& dtype = info(given ? outputs.dtypes.at(name) : c.dtype(*operand));
    const std::string past = elements_where(c.axes(*operand), want.value, [&](int64_t i) {
      const double x = want.value.values[i];
      return std::isfinite(x) && std::isinf(dtype.format.round(x));
    });
    if (!past.empty()) {
      return fmt::format("the true result overflows {}: {} is beyond {:.5g} in {}", dtype.name,
                         name, dtype.format.max, past);
    }
    if (!given) continue;
    const Array& got = outputs.values.at(name);
    const std::string lost = elements_where(c.axes(*operand), got, [&](int64_t i) {
      return !std::isfinite(got.values[i]) && std::isfinite(want.value.values[i]) &&
             !std::isinf(want.systematic.values[i]) && !is_unwritten(got.values[i]);
    });
    if (lost.empty()) continue;
    return fmt::format(
        "the true {} fits {}, but {} in a right kernel too\nit is not finite in {}\n{}", name,
        dtype.name,
        want.may_overflow ? "an intermediate value can overflow"
                          : "so narrowly that rounding can overflow",
        lost, want.may_overflow ? overflowing_product(dump, name) : "");
  }
  return "";
}

std::vector<std::string> find_hints(const Dump& dump, const std::vector<Finding>& findings,
                                    const std::string& profile, int threads,
                                    const SavedCall* source) {
  const auto wrong_value = [](const Finding& f) {
    return f.symptom == Symptom::out_of_bound || f.symptom == Symptom::systematic;
  };
  if (!std::ranges::all_of(findings, wrong_value)) return {};
  const Case& c = dump.c;
  const FailedCall call{dump.inputs, dump.outputs, findings, threads};
  // A sample is evidence only if it fails as it stands.
  if (operator_of(c).work(c) > kMostHintWork &&
      (c.operand(findings.front().tensor).is_backward() || sample_fits(call, c, profile))) {
    return {};
  }
  const auto change = source ? other_reading(*source, dump, findings, profile, threads) : "";
  if (!change.empty()) return word_hints({change}, profile, {});
  for (const auto& mistake : operator_of(c).mistakes(c)) {
    if (sample_fits(call, mistake.instead, profile, mistake.evaluate))
      return word_hints({mistake.description}, profile, {});
  }
  if (!may_be_rounding(findings.front())) return {};
  for (const auto& looser : looser_profiles(profile)) {
    if (sample_fits(call, c, looser)) return word_hints({}, profile, {looser});
  }
  return {};
}

}  // namespace attncheck
