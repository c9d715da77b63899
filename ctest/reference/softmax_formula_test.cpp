// Holds the fast references of softmax and cosine attention to their plain formulas, and both to
// tensors from PyTorch. For a longer search, set RC_PARAMS="seed=2 max_success=5000".
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>
#include <cstdlib>
#include <numeric>
#include <set>

#include "ctest/reference/softmax_cases.hpp"
#include "ctest/support/command.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"
#include "reference/cosine/formula.hpp"
#include "reference/operator.hpp"
#include "reference/softmax/formula.hpp"

namespace attncheck {
namespace {

// Both sides work in fp64, so they may differ by this share of σ + β under `fp32`, the strictest
// profile. That is 32 times the ratio of the two formats' roundoffs.
constexpr double kShareOfBound = 0x1p-24;
// A bound that is too wide must not hide a difference. So where the inputs are of order one, this
// share of a tensor's largest value, or of 1, is a limit too.
constexpr double kShareOfLargest = 1e-10;

Arrays formula(const Case& c, const Arrays& inputs) {
  return is_cosine(c) ? cosine_formula(c, inputs) : softmax_formula(c, inputs);
}

// Whether the docs let a kernel give any finite value there: in the output of a query that is not
// sampled, and in the gradient of a group of channels whose norm is about 0.
bool may_be_unchecked(const Case& c, const Arrays& inputs, const Operand& operand, Index at) {
  if (!operand.is_backward()) return !is_sampled(at[1], c.integer("tq"), c.integer("sample"));
  if (!is_cosine(c) || (operand.of != "q" && operand.of != "k")) return false;
  const int64_t width = c.integer("d") / c.integer("groups");
  at[3] -= at[3] % width;
  const double* group = &inputs.at(operand.of)[at];
  return std::sqrt(std::inner_product(group, group + width, group, 0.0)) < 1.01e-12;
}

// Another way to run the fast reference, which must not change its values.
struct Way {
  int threads = 3;
  std::string profile = "default";
  bool bounds = true;
};

// The first place where the fast reference strays from `want`; empty if there is none.
std::string difference(const Case& c, const Arrays& inputs, const Arrays& want, const Way& way) {
  Numerics numerics = numerics_for(c, way.profile);
  numerics.bounds = way.bounds;
  const Expectations strict = operator_of(c).evaluate(c, inputs, numerics_for(c, "fp32"), 1);
  const Expectations other = operator_of(c).evaluate(c, inputs, numerics, way.threads);
  if (strict.size() != want.size()) return "the two give different tensors";
  const bool extreme =
      std::ranges::find(patterns(), c.text("inputs"), &Pattern::name)->kind == PatternKind::extreme;
  for (const auto& [name, wanted] : want) {
    const Expected& expected = strict.at(name);
    const Array& again = other.at(name).value;
    if (expected.value.shape != wanted.shape) return name + " has another shape";
    double largest = 1;
    for (const double x : expected.value.values) {
      if (std::isfinite(x)) largest = std::max(largest, std::abs(x));
    }
    for (int64_t i = 0; i < wanted.size(); ++i) {
      const double x = wanted.values[i],
                   bound = expected.sigma.values[i] + expected.systematic.values[i];
      if (std::isinf(expected.systematic.values[i])) {
        if (may_be_unchecked(c, inputs, c.operand(name), unflatten(wanted.shape, i))) continue;
        return fmt::format("{}[{}] is left unchecked", name, i);
      }
      double allowed = kShareOfBound * bound;
      if (!extreme) allowed = std::min(allowed, kShareOfLargest * largest);
      for (const double got : {expected.value.values[i], again.values[i]}) {
        if (got == x || std::abs(got - x) <= allowed) continue;
        return fmt::format("{}[{}] is {}, not within {:.2g} of {}", name, i, got, allowed, x);
      }
    }
  }
  return "";
}

std::string difference_from_formula(const Case& c, const Way& way = {}) {
  const Arrays inputs = inputs_with_dropout(c);
  return difference(c, inputs, formula(c, inputs), way);
}

TEST(SoftmaxFormula, AgreesWithTheFastReferenceOnEachUncommonOption) {
  setenv("RC_PARAMS", "seed=1 max_success=150", /*overwrite=*/0);
  const Signature& signature = find_operator("softmax_attention").signature;
  auto uncommon = signature.options;
  std::erase_if(uncommon, [](const Option& x) { return !x.uncommon; });
  std::set<std::string> met;
  ASSERT_TRUE(rc::check([&] {
    const Case c = draw_uncommon_case(signature, uncommon[draw(0, std::ssize(uncommon) - 1)]);
    RC_LOG() << c.line();
    RC_ASSERT(difference_from_formula(c, {.bounds = draw(0, 3) < 3}) == "");
    for (const Option& option : uncommon) {
      if (c.meets({option.name})) met.insert(option.name);
    }
  }));
  EXPECT_EQ(met.size(), uncommon.size());
}

class Formula : public testing::TestWithParam<std::string> {};

TEST_P(Formula, AgreesWithTheFastReferenceOnDrawnCases) {
  setenv("RC_PARAMS", "seed=1 max_success=150", /*overwrite=*/0);
  const Signature& signature = find_operator(GetParam()).signature;
  std::set<std::string> met;  // the options of cases with several tiles in both directions
  ASSERT_TRUE(rc::check([&] {
    const Case c = draw_case(signature);
    const Way way{
        .threads = int(draw(2, 5)),
        .profile = std::string(named_profiles()[draw(0, std::ssize(named_profiles()) - 1)].name),
        .bounds = draw(0, 3) < 3};
    RC_LOG() << c.line() << "\non " << way.threads << " threads, under " << way.profile
             << (way.bounds ? "" : ", without bounds");
    RC_ASSERT(difference_from_formula(c, way) == "");
    if (c.integer("tq") <= kTile || c.integer("tk") <= kTile) return;
    for (const Option& option : signature.options) {
      if (c.meets({option.name})) met.insert(option.name);
    }
  }));
  for (const Option& option : signature.options) {
    EXPECT_TRUE(option.uncommon || met.contains(option.name))
        << "no case of several tiles had " << option.name;
  }
}

TEST_P(Formula, AgreesWithTheFastReferenceOnShapesThatAreNotDrawn) {
  for (const char* keys :
       {"b=0 tq=3 d=2", "tq=0 tk=3 d=2 bias=per_head", "tq=3 tk=0 d=2 bias=per_head mask=keys",
        // Past 12,500 tokens on one side, a tile holds fewer of the other.
        "tq=70 tk=13000 d=2 mask=keys", "tq=13000 tk=70 d=2",
        // The heads are prepared in more than one wave.
        "b=2 hq=2000 tq=1 tk=2 d=2 bias=per_batch"}) {
    EXPECT_EQ(difference_from_formula(parse_case(GetParam() + " " + keys)), "") << keys;
  }
}

TEST(CosineFormula, AgreesWithTheFastReferenceOnVectorsOfAnyLength) {
  for (const std::string gain : {"5e-13", "1e-9", "1e30"}) {  // the first straddles the least norm
    const Case c =
        parse_case("cosine_attention tq=70 d=8 groups=2 q.gain=" + gain + " k.gain=" + gain);
    EXPECT_EQ(difference_from_formula(c), "") << gain;
  }
}

struct Golden {
  Case c;
  Arrays inputs;
  Arrays results;
};

// The file has a case line, and then a line with the name and the values of each tensor.
std::vector<Golden> read_goldens(const std::string& op) {
  std::vector<Golden> goldens;
  for (const auto& line : read_lines(test::source_dir() / "fixtures/golden" / (op + ".txt"))) {
    const auto words = split(line);
    if (words[0] == op) goldens.push_back({parse_case(line)});
    if (words[0] == op || words[0] == "#") continue;
    auto& [c, inputs, results] = goldens.back();
    const Operand& operand = c.operand(words[0]);
    Array& array = (operand.is_input() ? inputs : results)[operand.name] = Array(c.shape(operand));
    EXPECT_EQ(array.size() + 1, words.size()) << c.line() << ": " << operand.name;
    for (int64_t i = 0; i < array.size(); ++i) array.values[i] = std::stod(words.at(i + 1));
  }
  return goldens;
}

TEST_P(Formula, AndTheFastReferenceMatchPyTorch) {
  const auto goldens = read_goldens(GetParam());
  ASSERT_EQ(goldens.size(), GetParam() == "softmax_attention" ? 10 : 6);
  for (const auto& [c, inputs, results] : goldens) {
    SCOPED_TRACE(c.line());
    EXPECT_EQ(difference(c, inputs, results, {}), "");
    for (const auto& [name, got] : formula(c, inputs)) {
      const Array& want = results.at(name);
      for (int64_t i = 0; i < want.size(); ++i) {
        if (got.values[i] == want.values[i]) continue;
        ASSERT_TRUE(std::isfinite(want.values[i])) << name << " at " << i;
        EXPECT_NEAR(got.values[i], want.values[i], 1e-13 * (1 + std::abs(want.values[i])))
            << name << " at " << i;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Attention, Formula,
                         testing::Values("softmax_attention", "cosine_attention"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace attncheck
