// The signatures of the linear family.
#include "reference/linear/signatures.hpp"

#include <algorithm>
#include <utility>

#include "fixtures/sequences.hpp"
#include "fixtures/values/makers.hpp"

namespace attncheck::linear {
namespace {

using Names = std::vector<std::string>;

Option flag(std::string name) {
  return {.name = std::move(name), .choices = {"no", "yes"}, .opt_in = true};
}

Option scale() {
  return {
      .name = "scale", .choices = {"default", "1", "0.3", "0.03", "0", "-0.2"}, .numeric = true};
}

Option gates() { return {.name = "gates", .choices = gate_regimes(), .of_inputs = true}; }

Option softplus_beta() {
  return {.name = "softplus_beta",
          .choices = {"1", "2", "0.5"},
          .numeric = true,
          .least = 0x1p-4,
          .most = 16,
          .opt_in = true,
          .needs = {"gate_in_kernel"},
          .uncommon = true};
}

// [b, t, …]
Operand by_token(std::string name, Names rest, Role role, const char* maker = "") {
  rest.insert(rest.begin(), {"b", "t"});
  return {.name = std::move(name), .dimensions = std::move(rest), .role = role, .maker = maker};
}

// A parameter that all tokens and sequences share.
Operand weight(std::string name, Names dimensions, const char* maker, Needs needs = {}) {
  return {.name = std::move(name),
          .dimensions = std::move(dimensions),
          .role = Role::parameter,
          .needs = std::move(needs),
          .dtype = "fp32",
          .maker = maker};
}

Operand ordered(Operand operand, const std::string& letters) {
  operand.letters = operand.order = letters;
  return operand;
}

// Kernels are shown [b, heads, rows, columns].
Operand matrix_state(std::string suffix, const char* heads, const char* rows, const char* columns) {
  return {.name = std::move(suffix),
          .dimensions = {"b", rows, heads, columns},
          .letters = "bshd",
          .order = "bhsd",
          .transposed = {"transposed_state"}};
}

// Adds what every operator has: its states, sequences and gradients.
Signature finished(Signature s, const std::vector<Operand>& states) {
  s.options.push_back({.name = "initial_state", .choices = {"none", "given"}, .opt_in = true});
  s.options.push_back(flag("final_state"));
  if (!states[0].transposed.empty()) s.options.push_back(flag("transposed_state"));
  for (const std::string end : {"initial_state", "final_state"}) {
    for (Operand state : states) {
      state.name = end + state.name;
      state.role = end == "final_state" ? Role::output : Role::parameter;
      state.needs = {end};
      state.dtype = "fp32";
      state.maker = "normal";
      s.operands.push_back(std::move(state));
    }
  }
  const auto tensors = s.operands;
  add_sequences(s, {{"t", ""}});
  for (const bool upstream : {true, false}) {
    for (const Operand& x : tensors) {
      if ((x.role == Role::output) == upstream) s.add_gradient("d" + x.name, x.name);
    }
  }
  return s;
}

// q, k, v and o, with `others` before o.
Signature attention(std::string name, const std::vector<Operand>& others,
                    const char* value_heads = "h") {
  Signature s{
      .name = std::move(name),
      .dimensions = {{"b", Axis::batch, "1"},
                     {"h", Axis::head, "1"},
                     {"t", Axis::token, ""},
                     {"d", Axis::channel, ""},
                     {"dv", Axis::channel, "d"}},
      .options = {scale()},
      .operands = {by_token("q", {"h", "d"}, Role::query), by_token("k", {"h", "d"}, Role::key),
                   by_token("v", {value_heads, "dv"}, Role::value)}};
  s.operands.insert(s.operands.end(), others.begin(), others.end());
  s.operands.push_back(by_token("o", {value_heads, "dv"}, Role::output));
  return s;
}

Signature gated(std::string name, const std::vector<Operand>& others) {
  Signature s = attention(std::move(name), others);
  s.options.push_back(gates());
  return s;
}

Signature with_state(Signature s, const char* heads = "h") {
  return finished(std::move(s), {matrix_state("", heads, "d", "dv")});
}

Signature rwkv(std::string name, std::vector<Operand> others) {
  others.insert(others.begin(), by_token("w", {"h", "d"}, Role::parameter, "gate"));
  Signature s = gated(std::move(name), others);
  s.operands[0].name = "r";
  return with_state(std::move(s));
}

}  // namespace

Signature linear_attention_signature() {
  Signature s = attention("linear_attention", {});
  s.options.push_back(flag("normalize"));
  s.operands[0].maker = s.operands[1].maker = "feature";
  return with_state(std::move(s));
}

Signature retention_signature() { return with_state(attention("retention", {})); }

Signature simple_gla_signature() {
  return with_state(gated("simple_gla", {by_token("g", {"h"}, Role::parameter, "gate")}));
}

Signature gla_signature() {
  Signature s = gated("gla", {by_token("g", {"h", "d"}, Role::parameter, "gate")});
  s.options.push_back({.name = "hgrn2", .choices = {"no", "yes"}, .of_inputs = true});
  s.operands[1].maker = "gla_key";
  return with_state(std::move(s));
}

Signature hgrn_signature() {
  return finished(
      {.name = "hgrn",
       .dimensions = {{"b", Axis::batch, "1"}, {"t", Axis::token, ""}, {"d", Axis::channel, ""}},
       .options = {gates()},
       .operands = {by_token("x", {"d"}, Role::value, "headless"),
                    by_token("g", {"d"}, Role::parameter, "gate"),
                    by_token("o", {"d"}, Role::output)}},
      {ordered({.dimensions = {"b", "d"}}, "bd")});
}

Signature delta_signature(std::string name, Gating gating) {
  std::vector<Operand> others{by_token("beta", {"hv"}, Role::parameter, "beta")};
  if (gating != Gating::none) {
    const Names shape = gating == Gating::by_head ? Names{"hv"} : Names{"hv", "d"};
    const Operand bias = weight("dt_bias", shape, "gate_bias", {"gate_in_kernel"});
    others.insert(others.begin(), by_token("g", shape, Role::parameter, "raw_gate"));
    others.push_back(weight("A_log", {"hv"}, "log_rate", {"gate_in_kernel"}));
    others.push_back(gating == Gating::by_head ? bias : ordered(bias, "hd"));
  }
  Signature s = attention(std::move(name), others, "hv");
  s.dimensions.insert(s.dimensions.begin() + 2, {"hv", Axis::head, "h"});
  s.constraints = "hv%h=0";
  s.operands[1].maker = "unit_key";
  s.options.insert(s.options.end(), {flag("l2norm"), flag("beta_sigmoid")});
  if (gating != Gating::none)
    s.options.insert(s.options.end(), {gates(), flag("gate_in_kernel"), softplus_beta()});
  return with_state(std::move(s), "hv");
}

Signature rwkv6_signature() {
  Operand bonus = ordered(weight("u", {"h", "d"}, "normal"), "hd");
  bonus.dtype.clear();
  return rwkv("rwkv6", {bonus});
}

Signature rwkv7_signature() {
  return rwkv("rwkv7", {by_token("a", {"h", "d"}, Role::parameter, "rwkv7_a"),
                        by_token("b", {"h", "d"}, Role::parameter, "rwkv7_b")});
}

Signature gsa_signature() {
  Signature s = gated("gsa", {by_token("s", {"h", "m"}, Role::parameter, "slot"),
                              by_token("g", {"h", "m"}, Role::parameter, "gate")});
  s.dimensions.push_back({"m", Axis::channel, "64"});
  return finished(std::move(s),
                  {matrix_state("_k", "h", "d", "m"), matrix_state("_v", "h", "m", "dv")});
}

Signature selective_scan_signature() {
  Operand gate = by_token("z", {"d"}, Role::parameter, "normal");
  gate.needs = {"z"};
  return finished(
      {.name = "selective_scan",
       .dimensions = {{"b", Axis::batch, "1"},
                      {"t", Axis::token, ""},
                      {"d", Axis::channel, ""},
                      {"n", Axis::channel, "16"}},
       .options = {gates(), flag("D"), flag("z"), flag("delta_bias"), flag("delta_softplus")},
       .operands = {by_token("u", {"d"}, Role::value, "headless"),
                    by_token("delta", {"d"}, Role::parameter, "raw_step"),
                    ordered(weight("A", {"d", "n"}, "rate"), "sd"),
                    by_token("B", {"n"}, Role::key, "headless"),
                    by_token("C", {"n"}, Role::query, "headless"),
                    weight("D", {"d"}, "normal", {"D"}), gate,
                    weight("delta_bias", {"d"}, "step_bias", {"delta_bias"}),
                    by_token("o", {"d"}, Role::output)}},
      {ordered({.dimensions = {"b", "d", "n"}}, "bsd")});
}

Signature ssd_signature() {
  Operand gate = by_token("z", {"h", "dv"}, Role::parameter, "normal");
  gate.needs = {"z"};
  return with_state(
      {.name = "ssd",
       .dimensions = {{"b", Axis::batch, "1"},
                      {"h", Axis::head, "1"},
                      {"groups", Axis::head, "1"},
                      {"t", Axis::token, ""},
                      {"d", Axis::channel, ""},
                      {"dv", Axis::channel, "d"}},
       .options = {gates(), flag("D"), flag("z"), flag("dt_bias"), flag("dt_softplus")},
       .operands = {by_token("x", {"h", "dv"}, Role::value),
                    by_token("dt", {"h"}, Role::parameter, "raw_step"), weight("A", {"h"}, "rate"),
                    by_token("B", {"groups", "d"}, Role::key),
                    by_token("C", {"groups", "d"}, Role::query),
                    weight("D", {"h"}, "normal", {"D"}), gate,
                    weight("dt_bias", {"h"}, "step_bias", {"dt_bias"}),
                    by_token("o", {"h", "dv"}, Role::output)},
       .constraints = "h%groups=0"});
}

}  // namespace attncheck::linear
