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

// Tries other references on one call. A large call is cut down to a sample of its forward pass,
// which is evidence only if that sample fails as it stands.
class Trier {
 public:
  Trier(const Dump& dump, const std::vector<Finding>& findings, const std::string& profile,
        int threads)
      : findings_(findings), threads_(threads) {
    const auto wrong_value = [](const Finding& f) {
      return f.symptom == Symptom::out_of_bound || f.symptom == Symptom::systematic;
    };
    useful = std::ranges::all_of(findings, wrong_value);
    if (useful && operator_of(dump.c).work(dump.c) > kMostHintWork) {
      useful =
          !dump.c.operand(findings.front().tensor).is_backward() && !fits(dump, dump.c, profile);
    }
  }

  [[nodiscard]] bool fits(const Dump& dump, const Case& c, const std::string& profile,
                          const Evaluate& wrong = nullptr) const {
    const double work = operator_of(c).work(c);
    if (work <= kMostHintWork) {
      return attncheck::fits({dump.inputs, dump.outputs, findings_, threads_}, c, profile, wrong);
    }
    const int64_t sample = c.integer("sample") * int64_t(std::ceil(work / kMostHintWork));
    return attncheck::fits({forward_inputs(c, dump.inputs), dump.outputs, findings_, threads_},
                           c.with("grad", "none").with("sample", sample), profile, wrong);
  }

  bool useful;

 private:
  const std::vector<Finding>& findings_;
  int threads_;
};

// The first looser profile under which the outputs pass, as an intermediate value may overflow.
std::string profile_that_overflows(const Dump& dump, const std::string& profile, int threads) {
  const Operator& op = operator_of(dump.c);
  if (op.work(dump.c) > kMostHintWork) return "";
  for (const auto& looser : looser_profiles(profile)) {
    const Numerics numerics = numerics_for(dump.c, looser);
    const auto expected = op.evaluate(dump.c, dump.inputs, numerics, threads);
    if (judge(dump.c, dump.outputs, expected, numerics, threads).findings.empty()) return looser;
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

std::vector<std::string> reference_hints(const Dump& dump, const std::vector<Finding>& findings,
                                         const std::string& profile, int threads) {
  const Trier trier(dump, findings, profile, threads);
  if (!trier.useful) return {};
  for (const auto& mistake : operator_of(dump.c).mistakes(dump.c)) {
    if (trier.fits(dump, mistake.instead, profile, mistake.evaluate))
      return word_hints({mistake.description}, profile, {});
  }
  if (!may_be_rounding(findings.front())) return {};
  for (const auto& looser : looser_profiles(profile)) {
    if (trier.fits(dump, dump.c, looser)) return word_hints({}, profile, {looser});
  }
  return {};
}

std::vector<std::string> reading_hints(const Reading& reading, const Dump& dump,
                                       const std::vector<Finding>& findings,
                                       const std::string& profile, int threads) {
  const Trier trier(dump, findings, profile, threads);
  if (!trier.useful) return {};
  const auto hint = [&](const std::string& change) { return word_hints({change}, profile, {}); };
  const Operand& first = dump.c.operand(findings.front().tensor);
  if (first.role == Role::statistic) {
    Dump natural = dump;
    for (double& x : natural.outputs.values.at(first.name).values) x *= std::numbers::ln2;
    if (trier.fits(natural, dump.c, profile)) {
      return hint(fmt::format("an {} in base 2: multiply it by ln 2", first.name));
    }
  }
  for (const Layout& layout : usual_layouts(reading.named, reading.given)) {
    if (layout.orders == reading.layout.orders || dump.c.integer("sample") > 1) continue;
    const Dump other = reading.load(layout);
    if (trier.fits(other, other.c, profile)) return hint("the layout " + layout.words);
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
        std::ranges::all_of(dump.outputs.values, narrows) &&
        trier.fits(narrow, narrow.c, profile)) {
      return hint(fmt::format("dtype={}, which has every one of these values", info(dtype).name));
    }
  }
  return {};
}

}  // namespace attncheck
