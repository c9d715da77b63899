// The linear family's bounds hold for a 16-bit chunked kernel, and are not idle.
#include <gtest/gtest.h>

#include "ctest/linear/emulation.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"
#include "properties/judge.hpp"
#include "reference/linear/operators.hpp"

namespace attncheck {
namespace {

Judgement judged(const Case& c, Arrays results, const Expectations& expected,
                 const Numerics& numerics) {
  Outputs outputs{.values = std::move(results)};
  for (auto& [name, array] : outputs.values) {
    const DType dtype = outputs.dtypes[name] = c.dtype(c.operand(name));
    for (double& x : array.values) x = info(dtype).format.round(x);
  }
  return judge(c, outputs, expected, numerics);
}

std::vector<Finding> emulation_findings(const Case& c, const char* profile = "default") {
  const Operator& op = operator_of(c);
  const Arrays inputs = make_inputs(c);
  const Numerics numerics = numerics_for(c, profile);
  const Arrays results = emulate_chunks(c, inputs, op.number(c, op.signature.options[0]));
  return judged(c, results, op.evaluate(c, inputs, numerics, 1), numerics).findings;
}

void expect_within_bounds(const Case& c) {
  for (const Finding& finding : emulation_findings(c)) {
    ADD_FAILURE() << c.line() << ": " << finding.tensor << " " << finding.message;
  }
}

// The results in which an error of that size passes.
std::string unnoticed(const Case& c, const char* profile, double error) {
  const Numerics numerics = numerics_for(c, profile);
  const Expectations expected = operator_of(c).evaluate(c, make_inputs(c), numerics, 1);
  Arrays results;
  for (const auto& [name, each] : expected) {
    for (double& x : (results[name] = each.value).values) x *= 1 + error;
  }
  for (const Finding& finding : judged(c, results, expected, numerics).findings)
    results.erase(finding.tensor);
  std::vector<std::string> names;
  for (const auto& [name, array] : results) names.push_back(name);
  return join(names, " ");
}

TEST(LinearBound, HoldsForChunksOnEveryPatternAndRegime) {
  const std::array regimes{"slow", "faint", "zero", "usual", "strong", "mixed", "zero"};
  int64_t turn = 0;
  for (const std::string name : {"simple_gla", "gla", "gated_delta_rule", "kda"}) {
    for (const Pattern& pattern : patterns()) {
      for (const char* dtype : {"bf16", "fp16"}) {
        const Case c = parse_case(name + " t=150 d=24 dv=16 initial_state=given final_state=yes");
        expect_within_bounds(c.with("inputs", std::string(pattern.name))
                                 .with("dtype", dtype)
                                 .with("gates", regimes[turn % regimes.size()])
                                 .with("seed", turn));
        ++turn;
      }
    }
  }
}

// In turn: underflow of scaled scores, a slow channel's error in a fast one, a first state that is
// erased at once, in both directions, and overflow in the solve's gradient.
TEST(LinearBound, HoldsWhereOneTermDecides) {
  for (const std::string line :
       {"delta_rule h=2 t=3 d=5 dtype=fp16 inputs=subnormal scale=0.03 seed=331",
        "kda t=100 d=5 dv=16 inputs=tiny gates=mixed seed=392",
        "kda h=2 t=64 d=1 dtype=fp16 inputs=subnormal gates=zero do.stride_t=0 scale=0.03 seed=408",
        "gated_delta_rule h=2 t=65 d=2 dv=3 inputs=tiny gates=zero v.stride_d=0 seed=804",
        "delta_rule h=2 t=300 d=1 dtype=fp16 inputs=one_hot do.gain=4096 seed=820"}) {
    expect_within_bounds(parse_case(line));
    expect_within_bounds(parse_case(line + " initial_state=given final_state=yes"));
  }
}

TEST(LinearBound, TheFp32ProfileRefusesRoundedOperandsInEveryResult) {
  const Case c = parse_case("gated_delta_rule t=150 d=32 dtype=fp16");
  EXPECT_EQ(emulation_findings(c, "fp32").size(), 6);
}

TEST(LinearBound, TheFp32ProfileSeesAPercentInBf16AndATenthOfOneInFp32) {
  for (const Operator* op : linear_operators()) {
    Case c = Case{.signature = &op->signature}.with("t", 70).with("d", 32);
    for (const Option& option : op->signature.options) {
      if (option.choices[0] == "no") c = c.with(option.name, "yes");
    }
    if (op->signature.dimensions[1].name == "h") c = c.with("h", 4);
    c = c.with("initial_state", "given");
    EXPECT_EQ(unnoticed(c, "fp32", 0.01), "") << c.line();
    c = c.without("gate_in_kernel").with("dtype", "fp32");
    EXPECT_EQ(unnoticed(c, "fp32", 1e-3), "") << c.line();
  }
}

// docs/linear-error-model.md lists the gradients that are left.
TEST(LinearBound, TheDefaultProfileSeesAPercentInBf16) {
  const std::map<std::string, std::string> left{
      {"linear_attention h=8 t=60 d=64", ""},
      {"linear_attention h=16 t=60 d=128 normalize=yes", "dq dv"},
      {"gated_delta_rule h=16 t=60 d=64 gate_in_kernel=yes", "dA_log dbeta ddt_bias dg"},
      {"retention h=8 t=60 d=64", ""},
      {"simple_gla b=4 h=16 t=60 d=32 inputs=positive", ""},
      {"gla h=16 t=60 d=64", ""},
      {"hgrn b=2 t=60 d=256", "dinitial_state final_state"},
      {"delta_rule h=16 t=60 d=64", "dbeta"},
      {"gated_delta_rule h=16 t=60 d=64", "dbeta dg"},
      {"kda h=32 t=60 d=128", "dbeta"},
      {"rwkv6 h=16 t=60 d=64", ""},
      {"rwkv7 h=32 t=60 d=128", "da"},
      {"gsa h=16 t=60 d=64", "dinitial_state_k dk dq"},
      {"selective_scan b=2 t=60 d=32 D=yes z=yes delta_bias=yes", ""},
      {"ssd h=16 t=60 d=64 inputs=positive", "dA"}};
  for (const auto& [line, names] : left) {
    EXPECT_EQ(unnoticed(parse_case(line + " initial_state=given final_state=yes"), "default", 0.01),
              names)
        << line;
  }
}

}  // namespace
}  // namespace attncheck
