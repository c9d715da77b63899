// The operators of the linear family: their costs, known mistakes and equivalents.
#include "reference/linear/operators.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "reference/equivalents.hpp"
#include "reference/linear/cut.hpp"
#include "reference/linear/scan/fast_operators.hpp"
#include "reference/linear/scan/head_layout.hpp"
#include "reference/linear/signatures.hpp"
#include "reference/states/pool.hpp"
#include "reference/states/pooled_scan.hpp"

namespace attncheck {
namespace linear {
namespace {

bool has_option(const Case& c, const std::string& name) {
  return std::ranges::count(c.signature->options, name, &Option::name) > 0;
}

// One token of one head: passes over the state and over its two sides, and a kernel's barriers.
double step_work(double d, double dv) { return d * dv + 40 * (d + dv) + 1000; }

double scan_work(const Case& c, double step) {
  return c.real("b") * double(heads_of(c)) * (c.real("t") + 2) * step;
}

double matrix_work(const Case& c) { return scan_work(c, step_work(c.real("d"), c.real("dv"))); }
double hgrn_work(const Case& c) { return scan_work(c, step_work(c.real("d"), 1)); }
double mamba_work(const Case& c) { return scan_work(c, 40 * c.real("n") + 300); }

double gsa_work(const Case& c) {
  return scan_work(c, step_work(c.real("d"), c.real("m")) + step_work(c.real("m"), c.real("dv")));
}

// Wrong on purpose: two mistakes that kernels make, against which a failure is tried for a hint.
Scanned scan_reading_on_the_wrong_side(Scan s) {
  s.reads_before = !s.reads_before;
  return scan(s);
}

Scanned scan_decaying_its_own_token(Scan s) {
  if (s.g) s.k = s.k * exp(s.g);
  return scan(s);
}

class LinearOperator : public Operator {
 public:
  LinearOperator(FastOperator fast, Signature described, double (*work)(const Case&) = matrix_work)
      : Operator(std::move(described), {"varlen", "cut"}), fast_(fast), work_(work) {}

  [[nodiscard]] Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                      int threads) const override {
    return with_scan(scan)(c, inputs, numerics, threads);
  }

  [[nodiscard]] double work(const Case& c) const override { return work_with_pool(c, work_(c)); }

  [[nodiscard]] double number(const Case& c, const Option& option) const override {
    return option.name == "scale" ? scale_of(c) : Operator::number(c, option);
  }

  [[nodiscard]] std::vector<int64_t> future(const Case& c, const Operand& /*operand*/,
                                            int64_t query) const override {
    std::vector<int64_t> firsts(c.integer("b"), query);
    return firsts;
  }

  [[nodiscard]] std::string impossibility(const Case& c, const Arrays& inputs) const override {
    return pool_problem(c, inputs);
  }

  [[nodiscard]] std::vector<Mistake> mistakes(const Case& c) const override {
    std::vector<Mistake> all{
        {"an output that reads the state on the wrong side of its token's step", c,
         with_scan(scan_reading_on_the_wrong_side)}};
    if (has_option(c, "gates") || c.signature->name == "retention") {
      all.push_back(
          {"a gate that also decays its own token", c, with_scan(scan_decaying_its_own_token)});
    }
    if (has_option(c, "scale") && !c.meets({"normalize"})) {
      if (c.text("scale") != "default") all.push_back({"scale=default", c.without("scale")});
      if (scale_of(c) != 1) all.push_back({"scale=1", c.with("scale", 1)});
    }
    add_ignored(all, c,
                {"initial_state", "normalize", "beta_sigmoid", "softplus_beta", "D", "z",
                 "delta_bias", "dt_bias"});
    if (has_option(c, "normalize") && !c.meets({"normalize"})) {
      all.push_back({"normalize=yes", c.with("normalize", "yes")});
    }
    add_pooled_scan_mistakes(all, c, with_scan(scan));
    return all;
  }

  // The sum of the keys, by which `normalize` divides, is no part of the state.
  [[nodiscard]] std::vector<Equivalent> equivalents(const Case& c) const override {
    if (has_pool(c)) return pool_equivalents(c);
    auto all = sequence_equivalents(c);
    // A state in 16 bits would be rounded at the cut, which the bound of the whole lacks.
    const bool exact_states = std::ranges::all_of(c.operands(), [&](const Operand* x) {
      return x->name.find("_state") == std::string::npos || c.dtype(*x) == DType::fp32;
    });
    if (c.integer("t") > 1 && exact_states && !c.meets({"varlen", "normalize"}))
      all.push_back(cut(c));
    return all;
  }

 private:
  [[nodiscard]] Evaluate with_scan(ScanFunction function) const {
    return through_pool(std::bind_front(evaluate_heads, fast_, function));
  }

  FastOperator fast_;
  double (*work_)(const Case&);
};

}  // namespace
}  // namespace linear

std::vector<const Operator*> linear_operators() {
  using namespace linear;
  static const std::array<LinearOperator, 13> all{
      {{linear_attention, linear_attention_signature()},
       {retention, retention_signature()},
       {gla, simple_gla_signature()},
       {gla, gla_signature()},
       {hgrn, hgrn_signature(), hgrn_work},
       {delta_rule, delta_signature("delta_rule", Gating::none)},
       {delta_rule, with_pool(delta_signature("gated_delta_rule", Gating::by_head))},
       {delta_rule, with_pool(delta_signature("kda", Gating::by_channel))},
       {rwkv6, rwkv6_signature()},
       {rwkv7, rwkv7_signature()},
       {gsa, gsa_signature(), gsa_work},
       {selective_scan, with_pool(selective_scan_signature()), mamba_work},
       {ssd, with_pool(ssd_signature())}}};
  std::vector<const Operator*> list(all.size());
  std::ranges::transform(all, list.begin(), [](const Operator& op) { return &op; });
  return list;
}

}  // namespace attncheck
