// Cosine-similarity attention: softmax attention on Q and K whose groups of channels have unit
// length. docs/cosine.md derives what normalising adds to the bound.
#include "reference/cosine/operator.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "reference/cosine/bounds.hpp"
#include "reference/cosine/unit_vectors.hpp"
#include "reference/softmax/signature.hpp"
#include "reference/softmax/tiling/evaluation.hpp"

namespace attncheck {
namespace {

using namespace cosine;

double norm_of(const Array& x, int64_t start, int64_t width) {
  const double* group = &x.values[start];
  return std::sqrt(std::transform_reduce(group, group + width, group, 0.0));
}

void normalise(Array& x, int64_t width) {
  for (int64_t start = 0; start < x.size(); start += width) {
    const double norm = std::max(norm_of(x, start, width), kLeastNorm);
    for (int64_t i = start; i < start + width; ++i) x.values[i] /= norm;
  }
}

// The gradient of x / |x| is (g − y (y·g)) / |x|, of which `gradient` holds the numerator.
void divide_by_norms(Expected& gradient, const Array& x, int64_t width, const Numerics& numerics) {
  for (int64_t start = 0; start < x.size(); start += width) {
    const double norm = norm_of(x, start, width);
    const bool any = has_no_direction(norm, width, numerics.work);  // any finite value will do
    const double per_norm = 1 / norm;
    for (int64_t i = start; i < start + width; ++i) {
      gradient.value.values[i] = any ? 0 : gradient.value.values[i] * per_norm;
      if (!numerics.bounds) continue;
      const double systematic = gradient.systematic.values[i] * per_norm +
                                division_error(x.values[i], per_norm, width, numerics);
      gradient.sigma.values[i] = any ? 0 : gradient.sigma.values[i] * per_norm;
      gradient.systematic.values[i] = any ? INFINITY : std::min(systematic, DBL_MAX);
    }
  }
}

Settings settings_of(const Case& c) {
  Settings settings{.scale = c.real("scale"), .fixed_shift = c.real("scale")};
  if (c.text("causal") != "none") settings.right = 0;
  return settings;
}

Signature cosine_signature() {
  Signature s = attention_signature("cosine_attention");
  s.options = {{"causal", {"none", "bottom_right"}},
               {.name = "scale",
                .choices = {"8", "1", "2", "16", "64", "300"},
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

struct CosineAttention : Operator {
  CosineAttention() : Operator(cosine_signature(), {}) {}

  [[nodiscard]] Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                      int threads) const override {
    const int64_t width = c.integer("d") / c.integer("groups");
    Settings settings = settings_of(c);
    const UnitVectors step(width, numerics);
    settings.step = &step;
    Arrays unit = inputs;
    for (const char* name : {"q", "k"}) normalise(unit.at(name), width);
    Expectations results = evaluate_softmax(c, settings, unit, numerics, threads);
    for (const std::string name : {"q", "k"}) {
      const auto gradient = results.find("d" + name);
      if (gradient != results.end())
        divide_by_norms(gradient->second, inputs.at(name), width, numerics);
    }
    return results;
  }

  [[nodiscard]] std::vector<int64_t> future(const Case& c, const Operand& operand,
                                            int64_t query) const override {
    return softmax_future(c, settings_of(c), operand, query);
  }

  [[nodiscard]] std::vector<Mistake> mistakes(const Case& c) const override {
    const std::string causal = c.text("causal") == "none" ? "bottom_right" : "none";
    std::vector<Mistake> all{{"causal=" + causal, c.with("causal", causal)}};
    if (c.text("scale") != "1") all.push_back({"scale=1", c.with("scale", 1)});
    add_ignored(all, c, {"scale", "groups", "mask", "bias"});
    return all;
  }

  [[nodiscard]] double work(const Case& c) const override { return softmax_work(c); }
};

}  // namespace

const Operator& cosine_attention() {
  static const CosineAttention op;
  return op;
}

}  // namespace attncheck
