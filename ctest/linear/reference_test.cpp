// Tests the linear family's fast driver by itself: by finite differences, on threads, at edges, and
// by running each equivalent on it. formula_test.cpp holds it to the definition.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/text.hpp"
#include "reference/linear/operators.hpp"

namespace attncheck {
namespace {

Expectations evaluate(const Case& c, const Arrays& inputs, int threads = 1) {
  return operator_of(c).evaluate(c, inputs, numerics_for(c, "default"), threads);
}

Arrays values(const Case& c, const Arrays& inputs) {
  Arrays all;
  for (auto& [name, expected] : evaluate(c, inputs)) all[name] = std::move(expected.value);
  return all;
}

double distance(const Array& got, const Array& want) {
  double most = got.shape == want.shape ? 0 : INFINITY;
  for (int64_t i = 0; i < want.size() && std::isfinite(most); ++i) {
    const double apart = std::abs(got.values[i] - want.values[i]) / (1 + std::abs(want.values[i]));
    if (!(apart <= most)) most = apart;
  }
  return most;
}

// Each operator twice, small: plain, and with grouped heads and every option that is yes or no.
std::vector<Case> small_cases() {
  const std::map<std::string, int64_t> sizes{{"b", 2},  {"h", 2}, {"t", 5}, {"d", 3},
                                             {"dv", 2}, {"m", 4}, {"n", 2}};
  std::vector<Case> cases;
  for (const Operator* op : linear_operators()) {
    Case c{.signature = &op->signature};
    for (const auto& dimension : op->signature.dimensions) {
      if (sizes.contains(dimension.name)) c = c.with(dimension.name, sizes.at(dimension.name));
    }
    cases.push_back(c);
    for (const Option& option : op->signature.options) {
      if (option.choices[0] == "no" && option.needs.empty()) c = c.with(option.name, "yes");
      if (option.name == "gates") c = c.with("gates", "usual");
    }
    if (op->signature.dimensions[2].name == "hv") c = c.with("hv", 4);
    cases.push_back(c.with("initial_state", "given"));
  }
  return cases;
}

Case ragged(const Case& c) {
  return c.with("b", 3).with("varlen", "packed").with("lengths", "3/0/5");
}

// Σ output · its arriving gradient
double loss(const Case& c, const Arrays& inputs) {
  double sum = 0;
  for (const auto& [name, output] : values(c.with("grad", "none"), inputs)) {
    for (int64_t i = 0; i < output.size(); ++i)
      sum += output.values[i] * inputs.at("d" + name).values[i];
  }
  return sum;
}

TEST(LinearReference, GradientsMatchFiniteDifferences) {
  constexpr double kStep = 1e-5;
  for (const Case& dense : small_cases()) {
    const Case c = dense.meets({"initial_state"}) ? ragged(dense) : dense;
    Arrays inputs = make_inputs(c);
    const Arrays got = values(c, inputs);
    for (auto& [name, input] : inputs) {
      if (c.operand(name).is_backward()) continue;
      Array want(input.shape);
      for (int64_t i = 0; i < input.size(); ++i) {
        const double x = input.values[i];
        for (const double step : {kStep, -kStep}) {
          input.values[i] = x + step;
          want.values[i] += loss(c, inputs) / (2 * step);
        }
        input.values[i] = x;
      }
      EXPECT_LT(distance(got.at("d" + name), want), 1e-7) << c.line() << ": " << name;
    }
  }
}

void expect_the_same_bits_on_three_threads(const Case& c) {
  const Arrays inputs = make_inputs(c);
  const Expectations one = evaluate(c, inputs);
  for (const auto& [name, many] : evaluate(c, inputs, 3)) {
    const Expected& same = one.at(name);
    EXPECT_TRUE(many.value.values == same.value.values && many.sigma.values == same.sigma.values &&
                many.systematic.values == same.systematic.values &&
                many.coherence == same.coherence && many.may_overflow == same.may_overflow)
        << c.line() << ": " << name;
  }
}

TEST(LinearReference, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const Case& small : small_cases()) {
    expect_the_same_bits_on_three_threads(small.with("t", 130).with("b", 3));
  }
}

// These are large enough for three threads in each sweep and each loop over rows.
TEST(LinearReference, GivesTheSameBitsWhereThreadsShareOneHead) {
  for (const std::string line : {"kda l2norm=yes gate_in_kernel=yes", "rwkv7", "gsa m=70"}) {
    expect_the_same_bits_on_three_threads(
        parse_case(line + " t=2901 d=75 dv=70 initial_state=given final_state=yes"));
  }
}

// A sweep takes channels by vectors and groups, which the small cases do not fill.
TEST(LinearReference, ResultsDoNotDependOnTheOrderOfChannels) {
  const auto reversed = [](const Case& c, const std::string& name, Array x) {
    if (c.axes(c.operand(name)) != "bthd") return x;
    for (auto row = x.values.begin(); row != x.values.end(); row += x.shape[3]) {
      std::reverse(row, row + x.shape[3]);
    }
    return x;
  };
  for (const std::string op : {"gla", "kda", "gated_delta_rule", "rwkv7", "gsa m=21"}) {
    const Case c = parse_case(op + " t=19 d=75 dv=43");
    Arrays inputs = make_inputs(c);
    const Expectations want = evaluate(c, inputs);
    for (auto& [name, input] : inputs) input = reversed(c, name, input);
    for (const auto& [name, got] : evaluate(c, inputs)) {
      EXPECT_LT(distance(reversed(c, name, got.value), want.at(name).value), 1e-11) << op << name;
      EXPECT_LT(distance(reversed(c, name, got.sigma), want.at(name).sigma), 1e-9) << op << name;
    }
  }
}

// A bound that is NaN would let anything pass.
TEST(LinearReference, BoundsAreFiniteAtEveryEdge) {
  for (const Case& small : small_cases()) {
    std::vector<Case> cases{small.with("t", 0), small.with("t", 1), small.with("b", 0),
                            ragged(small)};
    for (const char* pattern : {"huge", "negative", "largest", "subnormal", "zeros"}) {
      const Case extreme = small.with("inputs", pattern).with("t", 70);
      const bool gated = contains(names_of(small.signature->options), "gates");
      cases.push_back(gated ? extreme.with("gates", "mixed") : extreme);
    }
    cases.push_back(small.with("gain", 0));
    // What strong gates leave of the first state passes through the subnormal numbers.
    if (small.meets({"initial_state"}) && small.keys.contains("hv") &&
        contains(names_of(small.signature->options), "gates")) {
      cases.push_back(
          small.with("gates", "strong").with("inputs", "offset").with("t", 40).with("d", 128));
    }
    for (const Case& c : cases) {
      for (const auto& [name, x] : evaluate(c, make_inputs(c))) {
        for (int64_t i = 0; i < x.value.size(); ++i) {
          ASSERT_TRUE(std::isfinite(x.value.values[i] + x.sigma.values[i] + x.systematic.values[i]))
              << c.line() << ": " << name;
        }
      }
    }
  }
}

TEST(LinearReference, ACutSequenceEqualsTheWholeUnlessItsStateIsLost) {
  const RunKernel forgetful = [](const Case& c, Arrays inputs) {
    for (auto& [name, array] : inputs) {
      if (name.find("state") != std::string::npos) array = Array(array.shape);
    }
    return values(c, inputs);
  };
  for (const Case& small : small_cases()) {
    const Case c = small.without("normalize");
    const Arrays inputs = make_inputs(c);
    const Arrays whole = values(c, inputs);
    const Equivalent cut = operator_of(c).equivalents(c).back();
    ASSERT_EQ(cut.name, "cut");
    Arrays right = whole;
    Arrays wrong = whole;
    cut.redo(values, inputs, right);
    cut.redo(forgetful, inputs, wrong);
    for (const auto& [name, array] : whole) {
      EXPECT_LT(distance(right.at(name), array), 1e-12) << c.line() << ": " << name;
      if (!c.axes(c.operand(name)).starts_with("b")) continue;
      EXPECT_TRUE(!c.meets({"initial_state"}) || distance(wrong.at(name), array) > 1e-4)
          << c.line() << ": " << name;
    }
  }
}

TEST(LinearReference, EachMistakeChangesTheOutput) {
  for (const Case& c : small_cases()) {
    const Arrays inputs = make_inputs(c);
    for (const Mistake& mistake : operator_of(c).mistakes(c)) {
      const Expectations wrong = mistake.evaluate ? mistake.evaluate(mistake.instead, inputs,
                                                                     numerics_for(c, "default"), 1)
                                                  : evaluate(mistake.instead, inputs);
      EXPECT_GT(distance(wrong.at("o").value, values(c, inputs).at("o")), 1e-4)
          << c.line() << ": " << mistake.description;
    }
  }
}

TEST(LinearReference, StaysStableUnderGainsAndBroadcasts) {
  for (const std::string change :
       {"delta_rule gain=300", "delta_rule k.stride_d=0", "rwkv7 gates=zero",
        "rwkv7 gates=zero a.stride_t=0", "rwkv7 gates=zero b.stride_d=0",
        "rwkv7 gates=zero inputs=repeats"}) {
    const Case c = parse_case(change + " t=3000 d=4 grad=none final_state=yes");
    const Array state = values(c, make_inputs(c)).at("final_state");
    for (const double x : state.values) EXPECT_LT(std::abs(x), 1e4) << change;
  }
}

// A state for every token would take 1 GiB.
TEST(LinearReference, KeepsNoStatesForItsBackwardPass) {
  const Case c = parse_case("simple_gla t=32768 d=64");
  EXPECT_EQ(evaluate(c, make_inputs(c)).size(), 5);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  EXPECT_LT(usage.ru_maxrss, 900 << 10);
}

}  // namespace
}  // namespace attncheck
