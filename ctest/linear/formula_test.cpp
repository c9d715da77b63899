// Holds the linear family's fast driver to the plain formulas on drawn cases, and both to the
// results of FLA's and Mamba's own functions.
#include "reference/linear/formula.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <cmath>
#include <sstream>

#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"
#include "reference/linear/operators.hpp"

namespace attncheck {

// How RapidCheck prints a case that fails.
void showValue(const Case& c, std::ostream& out) { out << c.line(); }

namespace {

// The driver may differ from the formula by this share of σ + β in the `fp32` profile, the tightest
// bound that a kernel gets. fp64's roundings are 2⁻²⁹, about 2 · 10⁻⁹, of fp32's.
constexpr double kShareOfFp32Bound = 1e-6;
// The driver computes that bound itself, so a second limit does without it: this share of the
// case's largest result, or of 1, the usual size of an input. A result can be far smaller than the
// terms that cancel in it: dA_log under strong gates has been off by 10⁻¹¹ of the largest.
constexpr double kShareOfLargest = 1e-9;

double largest_of(const Arrays& arrays) {
  double largest = 0;
  for (const auto& [name, array] : arrays) {
    for (const double x : array.values) largest = std::max(largest, std::abs(x));
  }
  return largest;
}

// The first element in which the driver differs from the formula; empty if there is none. The
// driver runs in the `fp32` profile on one thread, and in `profile` on `threads`.
std::string disagreement(const Case& c, const std::string& profile, int threads) {
  const Arrays inputs = make_inputs(c);
  const Arrays formula = linear_formula(c, inputs);
  const Expectations fp32 = operator_of(c).evaluate(c, inputs, numerics_for(c, "fp32"), 1);
  const Expectations other = operator_of(c).evaluate(c, inputs, numerics_for(c, profile), threads);
  const double limit = kShareOfLargest * std::max(largest_of(formula), 1.0);
  for (const Expectations* driver : {&fp32, &other}) {
    if (driver->size() != formula.size()) return "the results are not the same tensors";
    for (const auto& [name, want] : formula) {
      const Array& got = driver->at(name).value;
      const Expected& bound = fp32.at(name);
      if (got.shape != want.shape) return name + " has another shape";
      for (int64_t i = 0; i < want.size(); ++i) {
        const double allowed = std::min(
            limit, kShareOfFp32Bound * (bound.sigma.values[i] + bound.systematic.values[i]));
        if (std::abs(got.values[i] - want.values[i]) <= allowed) continue;
        return fmt::format(
            "element {} of {} is {} in the driver ({}) and {} in the formula; {:.3g} is allowed", i,
            name, got.values[i],
            driver == &fp32 ? "fp32, 1 thread" : fmt::format("{}, {} threads", profile, threads),
            want.values[i], allowed);
      }
    }
  }
  return "";
}

struct Sizes {
  int64_t sequences;
  int64_t heads;  // at most, of q and k; also the most heads of v that share one of them
  std::pair<int64_t, int64_t> tokens;
  std::pair<int64_t, int64_t> channels;
};

// Many heads and sequences, of which some are empty.
constexpr Sizes kSmall{.sequences = 3, .heads = 3, .tokens = {0, 9}, .channels = {1, 9}};
// Past the driver's chunks of 64 tokens and ssd's of 256, and its vectors of up to 8 channels.
constexpr Sizes kLong{.sequences = 2, .heads = 2, .tokens = {60, 300}, .channels = {7, 27}};
// Past its groups of 16 value channels, and its blocks of 8,192 elements.
constexpr Sizes kWide{.sequences = 1, .heads = 1, .tokens = {130, 150}, .channels = {65, 90}};

// From `least` to `most`, whatever size RapidCheck has reached.
int64_t draw(int64_t least, int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

std::string draw(const std::vector<std::string>& choices) {
  return choices[draw(0, std::ssize(choices) - 1)];
}

Case draw_dimensions(const Signature& signature, const Sizes& sizes) {
  Case c{.signature = &signature};
  const int64_t fewer_heads = draw(1, sizes.heads);
  for (const Dimension& dimension : signature.dimensions) {
    const auto [least, most] = dimension.axis == Axis::token ? sizes.tokens : sizes.channels;
    c = c.with(dimension.name, dimension.axis == Axis::head    ? fewer_heads
                               : dimension.axis == Axis::batch ? draw(1, sizes.sequences)
                                                               : draw(least, most));
  }
  if (c.keys.contains("hv")) return c.with("hv", fewer_heads * draw(1, sizes.heads));
  if (c.keys.contains("groups")) return c.with("h", fewer_heads * draw(1, sizes.heads));
  return c;
}

// Every option comes from the signature, so that a new one is drawn too.
Case draw_case(const Signature& signature, const Sizes& sizes) {
  Case c = draw_dimensions(signature, sizes);
  for (const Option& option : signature.options) c = c.with(option.name, draw(option.choices));
  c = pruned(c.with("dtype", draw({"fp32", "bf16", "fp16"}))
                 .with("inputs", draw(0, 1) == 0 ? "normal" : draw(names_of(patterns())))
                 .with("seed", draw(0, 9999)));
  if (draw(0, 7) < 7) return c;
  std::vector<std::string> gradients{"none"};
  for (const Operand* operand : c.operands()) {
    if (operand->role == Role::gradient) gradients.push_back(operand->of);
  }
  return c.with("grad", draw(gradients));
}

class LinearFormula : public testing::TestWithParam<const Operator*> {
 protected:
  static void expect_agreement(const Sizes& sizes, int cases) {
    const Signature& signature = GetParam()->signature;
    const auto property = [&] {
      const Case c = *rc::gen::exec([&] { return draw_case(signature, sizes); });
      const std::string profile = draw(names_of(named_profiles()));
      const std::string difference = disagreement(c, profile, int(draw(2, 4)));
      RC_ASSERT(difference == "");  // NOLINT(readability-container-size-empty): this prints it
    };
    rc::detail::TestParams params;
    params.seed = stream_of(signature.name);
    params.maxSuccess = cases;
    rc::detail::TestListenerAdapter silent;
    const auto result =
        rc::detail::checkTestable(property, rc::detail::TestMetadata{}, params, silent);
    std::ostringstream message;
    printResultMessage(result, message);
    EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
  }
};

TEST_P(LinearFormula, HoldsTheDriverOnSmallCases) { expect_agreement(kSmall, 100); }
TEST_P(LinearFormula, HoldsTheDriverOnLongSequences) { expect_agreement(kLong, 8); }
TEST_P(LinearFormula, HoldsTheDriverOnWideHeads) { expect_agreement(kWide, 3); }

INSTANTIATE_TEST_SUITE_P(Each, LinearFormula, testing::ValuesIn(linear_operators()),
                         [](const auto& x) { return x.param->signature.name; });

// The driver gives a head a second thread from 2²² state elements times tokens.
TEST(LinearFormulas, HoldTheDriverWhereThreadsShareOneHead) {
  for (const std::string line : {"kda l2norm=yes gate_in_kernel=yes", "rwkv7", "gsa m=70"}) {
    const Case c = parse_case(line + " t=901 d=75 dv=70 initial_state=given final_state=yes");
    EXPECT_EQ(disagreement(c, "default", 2), "") << c.line();
  }
}

// On one thread too, the driver cuts a state into tiles of 2¹⁴ elements.
TEST(LinearFormulas, HoldTheDriverOnStatesOfSeveralTiles) {
  for (const std::string op : {"gla", "kda", "rwkv7", "gsa m=250"}) {
    const Case c = parse_case(op + " t=35 d=251 dv=150 initial_state=given final_state=yes");
    EXPECT_EQ(disagreement(c, "default", 2), "") << c.line();
  }
}

std::vector<std::pair<Case, Arrays>> read_goldens() {
  std::vector<std::pair<Case, Arrays>> goldens;
  for (const auto& line : read_lines(test::source_dir() / "fixtures/golden/linear.txt")) {
    const auto words = split(line);
    if (words[0] == "case") goldens.emplace_back(parse_case(line.substr(5)), Arrays{});
    if (words[0] == "case" || words[0] == "#") continue;
    auto& [c, tensors] = goldens.back();
    auto& numbers = (tensors[words[0]] = Array(c.shape(c.operand(words[0])))).values;
    EXPECT_EQ(numbers.size() + 1, words.size()) << c.line() << ": " << words[0];
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = std::stod(words.at(i + 1));
  }
  return goldens;
}

TEST(LinearFormulas, AndTheDriverMatchFlaAndMamba) {
  const auto goldens = read_goldens();
  ASSERT_EQ(goldens.size(), linear_operators().size() + 1);
  for (const auto& [c, tensors] : goldens) {
    ASSERT_EQ(tensors.size(), c.operands().size()) << c.line();
    const Arrays formula = linear_formula(c, tensors);
    const Expectations driver = operator_of(c).evaluate(c, tensors, numerics_for(c, "default"), 1);
    for (const auto& [name, golden] : tensors) {
      if (c.operand(name).is_input()) continue;
      SCOPED_TRACE(c.line() + ": " + name);
      for (int64_t i = 0; i < golden.size(); ++i) {
        const double want = golden.values[i];
        const double allowed = 1e-6 * (1 + std::abs(want));  // those functions compute in fp32
        EXPECT_NEAR(formula.at(name).values.at(i), want, allowed);
        EXPECT_NEAR(driver.at(name).value.values.at(i), want, allowed);
      }
    }
  }
}

}  // namespace
}  // namespace attncheck
