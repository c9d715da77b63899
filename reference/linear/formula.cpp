// The definition of the linear family's operators, in the order of docs/linear.md. The tests hold
// the fast driver, which starts in fast_operators.cpp, to these loops.
//
// Each function computes one head of one sequence. x("k", t) is that head's k at token t, as a
// column, and x("u") is its part of a tensor that has no tokens. `*` works by element and
// broadcasts as in NumPy, so exp(g) * S is diag(eᵍ) S. dot(S, q) is Sᵀq and outer(k, v) is k vᵀ.
// The gradients are those of this very code, by the chain rule in formula/autodiff.cpp.
#include "reference/linear/formula.hpp"

#include <cmath>
#include <map>
#include <string>

#include "reference/linear/formula/head.hpp"

namespace attncheck {
namespace linear_plain {
namespace {

// `scale` as the case gives it, or else the operator's default.
double scale_or(const Head& x, double fallback) {
  return x.c.text("scale") == "default" ? fallback : x.c.real("scale");
}

double usual_scale(const Head& x) { return scale_or(x, 1 / std::sqrt(x.c.real("d"))); }

// q, k [d]; v, o [dv]; S [d, dv]. The same shapes hold below, unless a comment gives others.
void linear_attention(Head& x) {
  const double scale = usual_scale(x);
  Var S = x.initial_state();
  Var key_sum;  // [d]; no part of the state
  for (int64_t t = 0; t < x.tokens; ++t) {
    const Var q = x("q", t), k = x("k", t), v = x("v", t);
    S = S + outer(k, v);
    key_sum = t == 0 ? k : key_sum + k;
    const Var o = scale * dot(S, q);
    x.output(t, x.option("normalize") ? o / (scale * dot(q, key_sum) + 1e-10) : o);
  }
  x.final_state(S);
}

void retention(Head& x) {
  const double scale = usual_scale(x);
  const double gamma = 1 - std::pow(2.0, -5 - x.index);
  Var S = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    S = gamma * S + outer(x("k", t), x("v", t));
    x.output(t, scale * dot(S, x("q", t)));
  }
  x.final_state(S);
}

// g is one number in simple_gla, and [d] in gla. `hgrn2` only chooses the values of the input k.
void gla(Head& x) {
  const double scale = usual_scale(x);
  Var S = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    S = exp(x("g", t)) * S + outer(x("k", t), x("v", t));
    x.output(t, scale * dot(S, x("q", t)));
  }
  x.final_state(S);
}

// x, g, s, o [d]. There are no heads.
void hgrn(Head& x) {
  Var s = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    s = exp(x("g", t)) * s + x("x", t);
    x.output(t, s);
  }
  x.final_state(s);
}

Var l2norm(const Var& a) { return a / sqrt(dot(a, a) + 1e-6); }

// The delta rules' log gate. g and dt_bias are one number in gated_delta_rule, and [d] in kda.
Var log_gate(Head& x, int64_t t) {
  if (!x.option("gate_in_kernel")) return x("g", t);
  const double sharpness = x.c.real("softplus_beta");
  return -exp(x("A_log")) * (1 / sharpness * softplus(sharpness * (x("g", t) + x("dt_bias"))));
}

// beta is one number. delta_rule has no gate.
void delta_rule(Head& x) {
  const double scale = usual_scale(x);
  Var S = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    const Var q = x.option("l2norm") ? l2norm(x("q", t)) : x("q", t);
    const Var k = x.option("l2norm") ? l2norm(x("k", t)) : x("k", t);
    const Var beta = x.option("beta_sigmoid") ? sigmoid(x("beta", t)) : x("beta", t);
    if (x.has("g")) S = exp(log_gate(x, t)) * S;
    S = S + outer(beta * k, x("v", t) - dot(S, k));
    x.output(t, scale * dot(S, q));
  }
  x.final_state(S);
}

// r, w, u [d]
void rwkv6(Head& x) {
  const double scale = usual_scale(x);
  Var S = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    const Var kv = outer(x("k", t), x("v", t));
    x.output(t, scale * dot(S + x("u") * kv, x("r", t)));
    S = exp(x("w", t)) * S + kv;
  }
  x.final_state(S);
}

// r, w, a, b [d]
void rwkv7(Head& x) {
  const double scale = scale_or(x, 1);
  Var S = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    S = exp(x("w", t)) * S + outer(x("b", t), dot(S, x("a", t))) + outer(x("k", t), x("v", t));
    x.output(t, scale * dot(S, x("r", t)));
  }
  x.final_state(S);
}

// s, g, p [m]; A [d, m]; C [m, dv]
void gsa(Head& x) {
  const double scale = usual_scale(x);
  Var A = x.initial_state("_k"), C = x.initial_state("_v");
  for (int64_t t = 0; t < x.tokens; ++t) {
    const Var s = x("s", t), decay = exp(x("g", t));
    A = A * transpose(decay) + outer(x("k", t), s);
    const Var p = softmax(scale * dot(A, x("q", t)));
    C = decay * C + outer(s, x("v", t));
    x.output(t, dot(C, p));
  }
  x.final_state(A, "_k");
  x.final_state(C, "_v");
}

// u, delta, delta_bias, D, z, o [d]; B, C [n]; A, s [d, n]. There are no heads.
void selective_scan(Head& x) {
  Var s = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    Var u = x("u", t), delta = x("delta", t);
    if (x.option("delta_bias")) delta = delta + x("delta_bias");
    if (x.option("delta_softplus")) delta = softplus(delta);
    s = exp(delta * x("A")) * s + outer(delta * u, x("B", t));
    Var o = dot(transpose(s), x("C", t));
    if (x.option("D")) o = o + x("D") * u;
    if (x.option("z")) o = o * x("z", t) * sigmoid(x("z", t));
    x.output(t, o);
  }
  x.final_state(s);
}

// B, C [d]; x, z, o [dv]; dt, dt_bias, A and D are one number each.
void ssd(Head& x) {
  Var S = x.initial_state();
  for (int64_t t = 0; t < x.tokens; ++t) {
    Var dt = x("dt", t);
    if (x.option("dt_bias")) dt = dt + x("dt_bias");
    if (x.option("dt_softplus")) dt = softplus(dt);
    S = exp(dt * x("A")) * S + outer(dt * x("B", t), x("x", t));
    Var o = dot(S, x("C", t));
    if (x.option("D")) o = o + x("D") * x("x", t);
    if (x.option("z")) o = o * x("z", t) * sigmoid(x("z", t));
    x.output(t, o);
  }
  x.final_state(S);
}

}  // namespace
}  // namespace linear_plain

Arrays linear_formula(const Case& c, const Arrays& inputs) {
  using namespace linear_plain;
  static const std::map<std::string, Formula> formulas{{"linear_attention", linear_attention},
                                                       {"retention", retention},
                                                       {"simple_gla", gla},
                                                       {"gla", gla},
                                                       {"hgrn", hgrn},
                                                       {"delta_rule", delta_rule},
                                                       {"gated_delta_rule", delta_rule},
                                                       {"kda", delta_rule},
                                                       {"rwkv6", rwkv6},
                                                       {"rwkv7", rwkv7},
                                                       {"gsa", gsa},
                                                       {"selective_scan", selective_scan},
                                                       {"ssd", ssd}};
  return on_every_head(formulas.at(c.signature->name), c, inputs);
}

}  // namespace attncheck
