// The operators of the linear family: their costs, known mistakes and equivalents.
#include "reference/linear/operators.hpp"

#include <algorithm>
#include <utility>

#include "reference/equivalents.hpp"
#include "reference/linear/cut.hpp"
#include "reference/linear/fast_operators.hpp"
#include "reference/linear/signatures.hpp"

namespace attncheck {
namespace linear {
namespace {

bool has_option(const Case& c, const std::string& name) {
  return std::ranges::count(c.signature->options, name, &Option::name) > 0;
}

double number(const Case& c, const Option& option) {
  return option.name == "scale" ? scale_of(c) : 0;
}

// One token of one head: passes over the state and over its two sides, and a kernel's barriers.
double step_work(double d, double dv) { return d * dv + 40 * (d + dv) + 1000; }

double scan_work(const Case& c, double step) {
  const std::string heads = head_dimension(*c.signature);
  return c.real("b") * (heads.empty() ? 1 : c.real(heads)) * (c.real("t") + 2) * step;
}

double matrix_work(const Case& c) { return scan_work(c, step_work(c.real("d"), c.real("dv"))); }
double hgrn_work(const Case& c) { return scan_work(c, step_work(c.real("d"), 1)); }
double mamba_work(const Case& c) { return scan_work(c, 40 * c.real("n") + 300); }

double gsa_work(const Case& c) {
  return scan_work(c, step_work(c.real("d"), c.real("m")) + step_work(c.real("m"), c.real("dv")));
}

std::vector<int64_t> future(const Case& c, const Operand& /*operand*/, int64_t query) {
  std::vector<int64_t> firsts(c.integer("b"), query);
  return firsts;
}

std::vector<Mistake> mistakes(const Case& c) {
  std::vector<Mistake> all{{"an output that reads the state on the wrong side of its token's step",
                            c.with(kMisplacedReading, 1)}};
  if (has_option(c, "gates") || c.signature->name == "retention") {
    all.push_back({"a gate that also decays its own token", c.with(kDecaysOwnToken, 1)});
  }
  if (has_option(c, "scale") && !c.meets({"normalize"})) {
    if (c.text("scale") != "default") all.push_back({"scale=default", c.without("scale")});
    if (scale_of(c) != 1) all.push_back({"scale=1", c.with("scale", 1)});
  }
  for (const std::string option :
       {"initial_state", "normalize", "beta_sigmoid", "D", "z", "delta_bias"}) {
    if (has_option(c, option) && c.meets({option})) {
      all.push_back({"a kernel that ignores " + option, pruned(c.without(option))});
    }
  }
  if (has_option(c, "normalize") && !c.meets({"normalize"})) {
    all.push_back({"normalize=yes", c.with("normalize", "yes")});
  }
  return all;
}

// The sum of the keys, by which `normalize` divides, is no part of the state.
std::vector<Equivalent> equivalents(const Case& c) {
  auto all = sequence_equivalents(c);
  // A state in 16 bits would be rounded at the cut, which the bound of the whole lacks.
  const bool exact_states = std::ranges::all_of(c.operands(), [&](const Operand* x) {
    return x->name.find("_state") == std::string::npos || c.dtype(*x) == DType::fp32;
  });
  if (c.integer("t") > 1 && exact_states && !c.meets({"varlen", "normalize"}))
    all.push_back(cut(c));
  return all;
}

template <FastOperator fast>
Operator make(Signature&& signature, double (*work)(const Case&) = matrix_work) {
  return {
      .signature = std::move(signature),
      .evaluate = [](const Case& c, const Arrays& inputs, const Numerics& numerics,
                     int threads) { return evaluate_slices(fast, c, inputs, numerics, threads); },
      .number = number,
      .work = work,
      .future = future,
      .mistakes = mistakes,
      .equivalents = equivalents,
      .equivalent_names = {"varlen", "cut"}};
}

}  // namespace
}  // namespace linear

std::vector<const Operator*> linear_operators() {
  using namespace linear;
  static const std::vector<Operator> all{
      make<linear_attention>(linear_attention_signature()),
      make<retention>(retention_signature()),
      make<gla>(simple_gla_signature()),
      make<gla>(gla_signature()),
      make<hgrn>(hgrn_signature(), hgrn_work),
      make<delta_rule>(delta_signature("delta_rule", Gating::none)),
      make<delta_rule>(delta_signature("gated_delta_rule", Gating::by_head)),
      make<delta_rule>(delta_signature("kda", Gating::by_channel)),
      make<rwkv6>(rwkv6_signature()),
      make<rwkv7>(rwkv7_signature()),
      make<gsa>(gsa_signature(), gsa_work),
      make<selective_scan>(selective_scan_signature(), mamba_work),
      make<ssd>(ssd_signature())};
  std::vector<const Operator*> list(all.size());
  std::ranges::transform(all, list.begin(), [](const Operator& op) { return &op; });
  return list;
}

}  // namespace attncheck
