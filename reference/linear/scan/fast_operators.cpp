// Each operator of the linear family, as steps on the tape around one scan. `rounded` marks what a
// kernel may store in the working format between them. formula.cpp has the plain definitions.
#include "reference/linear/scan/fast_operators.hpp"

#include <cmath>

namespace attncheck::linear {
namespace {

constexpr int64_t kMamba2Chunk = 256;

// Scans from the case's initial state to its final one, and returns the outputs.
Var scan_states(Head& x, Scan s, const std::string& suffix = "") {
  s.initial = x["initial_state" + suffix];
  const Scanned scanned = x.scan(s);
  x.set_output("final_state" + suffix, scanned.final);
  return scanned.o;
}

Var l2_normalised(Var x) { return rounded(x * power(sum_channels(x * x) + 1e-6, -0.5)); }

// A kernel may save_for_backward this value for its backward pass in the output's dtype.
void save_for_backward(Head& x, Var value) {
  x.tape.backward_steps.emplace_back(
      [&x, value] { x.tape.add_rounding(*value, x.output_format()); });
}

// The delta rules' log gate, where the kernel computes it.
Var computed_gate(Head& x) {
  const Var rate = exp(x["A_log"]) * -1;
  const Var raw = x["g"] + x["dt_bias"];
  const double sharpness = x.c.real("softplus_beta");
  return rate * (sharpness == 1 ? softplus(raw) : softplus(raw * sharpness) * (1 / sharpness));
}

// Mamba calls it delta, and Mamba-2 dt.
Var time_step(Head& x, const std::string& name) {
  const Var step = x[name + "_bias"] ? x[name] + x[name + "_bias"] : x[name];
  return x.c.meets({name + "_softplus"}) ? softplus(step) : step;
}

Var gated_by_z(Head& x, Var ungated) {
  const Var o = ungated * (x["z"] * sigmoid(x["z"]));
  save_for_backward(x, ungated);
  return o;
}

}  // namespace

double scale_of(const Case& c) {
  if (c.text("scale") != "default") return c.real("scale");
  return c.signature->name == "rwkv7" ? 1 : 1 / std::sqrt(c.real("d"));
}

void linear_attention(Head& x) {
  Scan s{.q = x["q"], .k = x["k"], .v = x["v"], .scale = scale_of(x.c)};
  Var o = scan_states(x, s);
  if (x.c.meets({"normalize"})) {
    s.v = x.constant(1);
    const Var denominator = rounded(x.scan(s).o) + 1e-10;
    o = o / denominator;
    save_for_backward(x, o);
  }
  x.set_output("o", o);
}

void retention(Head& x) {
  const Var g = x.constant(std::log1p(-std::exp2(-5 - double(x.index))));
  x.set_output(
      "o", scan_states(x, {.q = x["q"], .k = x["k"], .v = x["v"], .g = g, .scale = scale_of(x.c)}));
}

void gla(Head& x) {
  x.set_output(
      "o",
      scan_states(x, {.q = x["q"], .k = x["k"], .v = x["v"], .g = x["g"], .scale = scale_of(x.c)}));
}

// The state is one column, which is also the output.
void hgrn(Head& x) {
  const Var one = x.constant(1);
  x.set_output("o", scan_states(x, {.q = one,
                                    .k = x["x"],
                                    .v = one,
                                    .g = x["g"],
                                    .q_side = Side::value,
                                    .chunk = 1,
                                    .saved = x.output_format()}));
}

void delta_rule(Head& x) {
  const bool l2norm = x.c.meets({"l2norm"});
  const Var q = l2norm ? l2_normalised(x["q"]) : x["q"];
  const Var k = l2norm ? l2_normalised(x["k"]) : x["k"];
  const Var beta = x.c.meets({"beta_sigmoid"}) ? rounded(sigmoid(x["beta"])) : x["beta"];
  const Var g = x["A_log"] ? computed_gate(x) : x["g"];
  x.set_output("o", scan_states(x, {.q = q,
                                    .k = k,
                                    .v = x["v"] * beta,
                                    .g = g,
                                    .a = k * (beta * -1),
                                    .scale = scale_of(x.c)}));
}

void rwkv6(Head& x) {
  const double scale = scale_of(x.c);
  const Var past = scan_states(
      x,
      {.q = x["r"], .k = x["k"], .v = x["v"], .g = x["w"], .scale = scale, .reads_before = true});
  x.set_output("o", past + rounded(sum_channels(x["r"] * x["k"] * x["u"]) * scale) * x["v"]);
}

void rwkv7(Head& x) {
  x.set_output("o", scan_states(x, {.q = x["r"],
                                    .k = x["k"],
                                    .v = x["v"],
                                    .g = x["w"],
                                    .a = x["a"],
                                    .b = x["b"],
                                    .scale = scale_of(x.c)}));
}

// Both states decay along the slots, so the first is scanned transposed.
void gsa(Head& x) {
  const Var initial = x["initial_state_k"];
  const Scanned scores = x.scan({.q = x["q"],
                                 .k = x["s"],
                                 .v = x["k"],
                                 .g = x["g"],
                                 .initial = initial ? transposed(initial) : initial,
                                 .scale = scale_of(x.c),
                                 .q_side = Side::value});
  x.set_output("final_state_k", transposed(scores.final));
  const Var p = rounded(softmax(scores.o));
  x.set_output("o", scan_states(x, {.q = p, .k = x["s"], .v = x["v"], .g = x["g"]}, "_v"));
}

// Each channel is a head with one value channel.
void selective_scan(Head& x) {
  const Var step = time_step(x, "delta");
  Var o = scan_states(x, {.q = x["C"],
                          .k = x["B"],
                          .v = x["u"] * step,
                          .g = step * x["A"],
                          .chunk = 1,
                          .tensor_cores = false});
  if (x["D"]) o = o + x["u"] * x["D"];
  x.set_output("o", x["z"] ? gated_by_z(x, o) : o);
}

// Mamba-2 gates in a kernel of its own, which stores the gradient of the ungated output.
void ssd(Head& x) {
  const Var step = time_step(x, "dt");
  Var o = scan_states(
      x, {.q = x["C"], .k = x["B"], .v = x["x"] * step, .g = step * x["A"], .chunk = kMamba2Chunk});
  if (x["D"]) o = o + x["x"] * x["D"];
  x.set_output("o", x["z"] ? gated_by_z(x, rounded(o)) : o);
}

}  // namespace attncheck::linear
