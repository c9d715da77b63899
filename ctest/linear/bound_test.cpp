// The linear family's bounds hold for a 16-bit chunked kernel, and are not idle.
#include <gtest/gtest.h>

#include "ctest/linear/emulation.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"
#include "properties/judge/judge.hpp"
#include "properties/property.hpp"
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

// A last state's gradient with the keys' mean, and a rounded inverse beside values with a mean.
TEST(LinearBound, HoldsWhereTheSolveSeesAMean) {
  for (const std::string line :
       {"kda t=8 d=64 gates=mixed seed=44", "delta_rule t=33 d=128 seed=167"}) {
    const Case c = parse_case(line + " h=2 inputs=offset initial_state=given final_state=yes");
    expect_within_bounds(c);
    expect_within_bounds(c.without("initial_state").without("final_state"));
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
      if (option.choices[0] == "no" && option.needs.empty()) c = c.with(option.name, "yes");
    }
    if (op->signature.dimensions[1].name == "h") c = c.with("h", 4);
    c = c.with("initial_state", "given");
    EXPECT_EQ(unnoticed(c, "fp32", 0.01), "") << c.line();
    c = c.without("gate_in_kernel").with("dtype", "fp32");
    EXPECT_EQ(unnoticed(c, "fp32", 1e-3), "") << c.line();
  }
}

// The results in which 1% passes in all of these cases of `accuracy`, for a kernel that takes every
// option. Cases with an option that changes the formula count apart.
std::map<std::string, std::string> never_noticed(const Operator& op,
                                                 const std::vector<int64_t>& indices) {
  Kernel kernel{
      .op = &op, .device = "host", .options = names_of(op.signature.options), .has_backward = true};
  // A pool has no gradients.
  std::erase_if(kernel.options,
                [](auto& x) { return contains({"pool", "pad_slot", "drafts"}, x); });
  std::map<std::string, std::map<std::string, bool>> noticed;
  for (const int64_t index : indices) {
    const auto drawn = generate(kernel, find_property("accuracy"), {}, 0, index);
    if (!drawn) return {{op.signature.name, "no case was drawn"}};
    const Case& c = *drawn;
    std::string variant = op.signature.name;
    for (const std::string option : {"gate_in_kernel", "normalize"}) {
      if (c.keys.contains(option)) variant += " " + option;
    }
    const auto passed = split(unnoticed(c, "default", 0.01));
    for (const Operand* x : c.operands()) {
      if (!x->is_input()) noticed[variant][x->name] |= !contains(passed, x->name);
    }
  }
  std::map<std::string, std::string> left;
  for (const auto& [variant, results] : noticed) {
    for (const auto& [name, fails] : results) {
      if (!fails) left[variant] += (left[variant].empty() ? "" : " ") + name;
    }
  }
  return left;
}

// The cases are the first turns of many_heads, many_rows and few_steps, which every default
// `verify` reaches.
TEST(LinearBound, TheDefaultVerifySeesAPercentInBf16) {
  std::map<std::string, std::string> left;
  for (const Operator* op : linear_operators()) {
    left.merge(never_noticed(*op, {4, 20, 52, 9, 25, 41, 57, 73, 89, 105, 137}));
  }
  EXPECT_EQ(left, (std::map<std::string, std::string>{}));
}

}  // namespace
}  // namespace attncheck
