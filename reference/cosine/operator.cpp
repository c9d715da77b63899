// Cosine-similarity attention: softmax attention on Q and K whose groups of channels have unit
// length. docs/cosine.md derives what normalising adds to the bound.
#include "reference/cosine/operator.hpp"

#include <algorithm>
#include <cmath>

#include "reference/equivalents.hpp"
#include "reference/softmax/evaluation.hpp"
#include "reference/softmax/signature.hpp"
#include "reference/uncertain.hpp"

namespace attncheck {
namespace {

constexpr double kU = kFp32.u();
constexpr double kLeastNorm = 1e-12;  // as in PyTorch's normalize

using Group = Eigen::Map<Vector>;

Vector group_at(const Array& x, int64_t start, int64_t width) {
  return Vector::Map(&x.values[start], width);
}

Array normalised(Array x, int64_t width) {
  for (int64_t start = 0; start < x.size(); start += width) {
    Group group(&x.values[start], width);
    group /= std::max(group.matrix().norm(), kLeastNorm);
  }
  return x;
}

// Of each element of x / |x|: the sum of squares, the root and the quotient in fp32, and then the
// roundings to the working format. An unfused kernel stores the norm in it too.
double normalising_variance(int64_t width, const Numerics& numerics) {
  const int roundings = int(numerics.weights) + int(numerics.scores);
  return square((double(width) / 4 + 4) * kU) / 3 + roundings * variance_of(numerics.work);
}

// From the gradient g of y = x / |x| to that of x, which is (g − y (y·g)) / |x|. The errors of g
// may be correlated along a row, so their σ add in y·g.
void through_normalising(const Array& x, int64_t width, double own_variance, Expected& gradient) {
  for (int64_t start = 0; start < x.size(); start += width) {
    Group value(&gradient.value.values[start], width);
    Group sigma(&gradient.sigma.values[start], width);
    Group bias(&gradient.bias.values[start], width);
    const double norm = group_at(x, start, width).matrix().norm();
    if (norm <= kLeastNorm) {  // it has no derivative here, and any finite value will do
      value.setZero();
      bias.setConstant(INFINITY);
      continue;
    }
    const Vector y = group_at(x, start, width) / norm;
    const Vector size = y.abs();
    const double along = (y * value).sum();
    const double terms = (size * value.abs()).sum();
    // g may be stored rounded, y is, and so may be each of the two terms of the difference.
    const Vector own = 2 * std::sqrt(own_variance) * (value.abs() + size * terms);
    sigma = ((sigma + size * (size * sigma).sum()).square() + own.square()).sqrt() / norm;
    bias = (bias + size * ((size * bias).sum() + double(width) * kU * terms)) / norm;
    bias = bias.min(std::numeric_limits<double>::max());
    value = (value - y * along) / norm;
  }
  // That projection takes much of the error out, which the tests over many elements cannot know.
  std::ranges::fill(gradient.coherence, 1);
}

Settings settings_of(const Case& c) {
  Settings settings{.scale = c.real("scale"), .fixed_shift = c.real("scale")};
  if (c.text("causal") != "none") settings.right = 0;
  return settings;
}

Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics, int threads) {
  const int64_t width = c.integer("d") / c.integer("groups");
  Settings settings = settings_of(c);
  settings.operand_variance = normalising_variance(width, numerics);
  Arrays unit = inputs;
  for (const char* name : {"q", "k"}) unit.at(name) = normalised(std::move(unit.at(name)), width);
  Expectations results = evaluate_softmax(c, settings, unit, numerics, threads);
  for (const std::string name : {"q", "k"}) {
    if (!results.contains("d" + name)) continue;
    Expected& gradient = results.at("d" + name);
    // A kernel may store the gradient of the unit vector first.
    const Format& stored = numerics.weights ? numerics.work : kFp32;
    for (int64_t i = 0; i < gradient.value.size(); ++i) {
      gradient.bias.values[i] += stored.u() * stored.min_normal;
      gradient.may_overflow |= std::abs(gradient.value.values[i]) + gradient.bias.values[i] +
                                   kReach * gradient.sigma.values[i] >
                               stored.max;
    }
    through_normalising(inputs.at(name), width, settings.operand_variance, gradient);
  }
  return results;
}

double number(const Case& c, const Option& option) {
  return option.numeric ? c.real(option.name) : 0;
}

std::vector<int64_t> future(const Case& c, const Operand& operand, int64_t query) {
  return softmax_future(c, settings_of(c), operand, query);
}

std::vector<Mistake> mistakes(const Case& c) {
  const std::string causal = c.text("causal") == "none" ? "bottom_right" : "none";
  std::vector<Mistake> all{{"causal=" + causal, c.with("causal", causal)}};
  if (c.text("scale") != "1") all.push_back({"scale=1", c.with("scale", 1)});
  for (const std::string option : {"scale", "groups", "mask", "bias"}) {
    if (c.meets({option}))
      all.push_back({"a kernel that ignores " + option, pruned(c.without(option))});
  }
  return all;
}

Signature cosine_signature() {
  Signature s = attention_signature("cosine_attention");
  s.options = {{"causal", {"none", "bottom_right"}},
               {.name = "scale",
                .choices = {"8", "1", "3", "16", "64", "300"},
                .numeric = true,
                .least = 0,
                .most = 1e6},
               {.name = "groups",
                .choices = {"1", "2", "3", "4", "8"},
                .numeric = true,
                .least = 1,
                .most = 1024,
                .whole = true,
                .opt_in = true}};
  add_mask_and_bias(s, {"none", "keys"}, {"none", "per_head", "per_batch"});
  for (const std::string name : {"o", "q", "k", "v", "bias"}) s.add_gradient("d" + name, name);
  s.constraints = "hkv=1,hq d%groups=0";
  return s;
}

}  // namespace

const Operator& cosine_attention() {
  static const Operator op{.signature = cosine_signature(),
                           .evaluate = evaluate,
                           .number = number,
                           .work = softmax_work,
                           .future = future,
                           .mistakes = mistakes,
                           .equivalents = sequence_equivalents};
  return op;
}

}  // namespace attncheck
