// lse_merge: joins the results of attention over disjoint sets of keys, by their LSEs. This is its
// definition and its reference. docs/merge.md derives the bound.
//
//   lse = log Σ exp(lse_parts[i])        o = Σ exp(lse_parts[i] − lse) o_parts[i]
//
// A part with an infinite LSE saw no key, and is left out. With none left, o = 0 and lse = −∞.
#include <cmath>
#include <numbers>

#include "fixtures/values/partial_lse.hpp"
#include "reference/states/operators.hpp"
#include "reference/states/worst_case.hpp"

namespace attncheck {
namespace {

constexpr double kEpsilon = kFp32.u();

Signature merge_signature() {
  return {.name = "lse_merge",
          .dimensions = {{"b", Axis::batch, "1"},
                         {"h", Axis::head, "1"},
                         {"n", Axis::token, "2"},
                         {"d", Axis::channel, ""}},
          .options = {{.name = "base", .choices = {"e", "2"}},
                      {.name = "lses", .choices = lse_regimes(), .of_inputs = true},
                      {.name = "empty", .choices = {"none", "-inf", "inf"}, .opt_in = true},
                      {.name = "empty_rows",
                       .choices = {"no", "yes"},
                       .opt_in = true,
                       .needs = {"empty"}}},
          .operands = {{.name = "o_parts", .dimensions = {"b", "n", "h", "d"}, .role = Role::value},
                       {.name = "lse_parts",
                        .dimensions = {"b", "n", "h"},
                        .dtype = "fp32",
                        .maker = "partial_lse"},
                       {.name = "o", .dimensions = {"b", "h", "d"}, .role = Role::output},
                       {.name = "lse", .dimensions = {"b", "h"}, .role = Role::statistic}},
          .constraints = "n>=1 lse_parts.dtype=fp32"};
}

struct Part {
  int64_t index;
  double lse;  // in natural logarithms
  double weight = 0;
  double weight_error = 0;
};

// The parts of one head of one row that are not empty, and their LSE in natural logarithms.
struct Merged {
  std::vector<Part> parts;
  double lse = -HUGE_VAL;
  double lse_error = 0;
  double lse_sigma = 0;
};

Merged weigh(std::vector<Part> parts, const Numerics& numerics) {
  if (parts.empty()) return {};
  const double largest = std::ranges::max(parts, {}, &Part::lse).lse;
  double sum = 0;
  for (const Part& x : parts) sum += std::exp(x.lse - largest);
  const double lse = largest + std::log(sum);
  for (Part& x : parts) x.weight = std::exp(x.lse - lse);

  const auto count = double(parts.size());
  // An LSE may be rounded on its way to another base, before the largest is subtracted.
  const auto exponent_error = [&](const Part& x) {
    return function_error(numerics) + 2 * kEpsilon * (std::abs(x.lse) + std::abs(largest));
  };
  double error = count * numerics.step + function_error(numerics) + 2 * kEpsilon * std::abs(lse);
  if (numerics.rounded_sum) error += numerics.work.u();
  for (const Part& x : parts) error += x.weight * exponent_error(x);
  for (Part& x : parts) {
    x.weight_error = x.weight * std::expm1(exponent_error(x) + error) + kFp32.min_normal;
  }
  // A kernel may merge one part at a time, and round the LSE so far after each.
  const double sigma = std::sqrt((count - 1) / 3) * kEpsilon * (4 + std::abs(lse));
  return {.parts = std::move(parts), .lse = lse, .lse_error = error, .lse_sigma = sigma};
}

struct LseMerge : Operator {
  LseMerge() : Operator(merge_signature(), {}) {}

  [[nodiscard]] Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                      int /*threads*/) const override {
    const Array& o_parts = inputs.at("o_parts");
    const Array& lse_parts = inputs.at("lse_parts");
    const auto [rows, count, heads, channels] = o_parts.shape;
    const double to_natural = c.text("base") == "2" ? std::numbers::ln2 : 1;
    const double casts = is_cast(c, "o_parts", numerics) ? 1 : 0;
    const double rounded_sums = numerics.half_sums    ? double(count)
                                : numerics.block_sums ? std::ceil(double(count) / 16)
                                                      : 0;
    WorkingFormat work{numerics};
    Expected o = exact_zeros({rows, heads, channels, 1});
    Expected lse = exact_zeros({rows, heads, 1, 1});
    for (int64_t row = 0; row < rows * heads; ++row) {
      const int64_t b = row / heads;
      const int64_t h = row % heads;
      std::vector<Part> parts;
      for (int64_t i = 0; i < count; ++i) {
        const double given = lse_parts[{b, i, h}];
        if (!std::isinf(given)) parts.push_back({.index = i, .lse = given * to_natural});
      }
      const Merged merged = weigh(std::move(parts), numerics);
      lse.value[{b, h}] = merged.lse / to_natural;
      lse.sigma[{b, h}] = merged.lse_sigma / to_natural;
      lse.systematic[{b, h}] = merged.lse_error / to_natural;

      for (int64_t d = 0; d < channels; ++d) {
        double sum = 0;
        double size = 0;  // Σ weight · |part|
        double error = 0;
        for (const Part& part : merged.parts) {
          const double x = o_parts[{b, part.index, h, d}];
          const double weight_error =
              part.weight_error + work.error(part.weight, numerics.weights ? 1 : 0);
          const double largest = (part.weight + weight_error) *
                                 (std::abs(x) + work.error(std::abs(x), casts) + kFp32.min_normal);
          sum += part.weight * x;
          size += largest;
          error += largest - part.weight * std::abs(x) + kFp32.min_normal +
                   work.error(largest, numerics.partials ? 1 : 0);
        }
        o.value[{b, h, d}] = sum;
        o.sigma[{b, h, d}] = merged.lse_sigma * size;
        o.systematic[{b, h, d}] = error + double(merged.parts.size() + 1) * numerics.step * size +
                                  work.error(size, rounded_sums);
      }
    }
    o.may_overflow = work.overflows;
    return {{"o", std::move(o)}, {"lse", std::move(lse)}};
  }

  [[nodiscard]] double work(const Case& c) const override {
    constexpr double kWorkOfTerm = 20;  // with its share of drawing and judging
    return kWorkOfTerm * c.real("b") * c.real("h") * (c.real("n") + 1) * (c.real("d") + 4);
  }

  [[nodiscard]] std::vector<Mistake> mistakes(const Case& c) const override {
    const std::string other = c.text("base") == "2" ? "e" : "2";
    return {{"LSEs in base " + other, c.with("base", other)}};
  }
};

}  // namespace

const Operator& lse_merge() {
  static const LseMerge op;
  return op;
}

}  // namespace attncheck
