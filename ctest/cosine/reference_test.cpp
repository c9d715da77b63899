// Holds the reference of cosine_attention to tensors from PyTorch's autograd.
#include <gtest/gtest.h>

#include <cmath>

#include "ctest/support/command.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/text.hpp"
#include "reference/operator.hpp"

namespace attncheck {
namespace {

Expectations evaluate(const Case& c, const Arrays& inputs, int threads = 1) {
  return operator_of(c).evaluate(c, inputs, numerics_for(c, "default"), threads);
}

TEST(CosineReference, MatchesPyTorch) {
  Case c;
  Arrays inputs;
  int tensors = 0;
  int unchecked = 0;
  for (const auto& line : read_lines(test::source_dir() / "fixtures/golden/cosine_attention.txt")) {
    const auto words = split(line);
    const std::string& name = words[0];
    if (name == "#") continue;
    if (name == "cosine_attention") {
      c = parse_case(line);
      inputs.clear();
      continue;
    }
    Array stored(c.shape(c.operand(name)));
    ASSERT_EQ(stored.size() + 1, words.size()) << c.line() << ": " << name;
    for (int64_t i = 0; i < stored.size(); ++i) stored.values[i] = std::stod(words[i + 1]);
    if (c.operand(name).is_input()) {  // they come before the results
      inputs[name] = stored;
      continue;
    }
    ++tensors;
    const Expected got = evaluate(c, inputs).at(name);
    for (int64_t i = 0; i < stored.size(); ++i) {
      SCOPED_TRACE(c.line() + ": " + name + " at " + std::to_string(i));
      // PyTorch divides the gradient of a zero vector by 1e-12.
      const bool of_zero_vector = std::abs(stored.values[i]) > 1e6;
      EXPECT_EQ(std::isinf(got.bias.values[i]), of_zero_vector);
      unchecked += int(of_zero_vector);
      if (of_zero_vector) continue;
      EXPECT_NEAR(got.value.values[i], stored.values[i], 1e-11);
    }
  }
  EXPECT_EQ(tensors, 26);
  EXPECT_EQ(unchecked, 6);
}

TEST(CosineReference, IgnoresTheLengthsOfQueriesAndKeys) {
  const Case c = parse_case("cosine_attention tq=5 tk=9 d=12 groups=3");
  const Case scaled = c.with("q.gain", "1099511627776").with("k.gain", "0.0009765625");
  const Expectations want = evaluate(c, make_inputs(c));
  const Expectations got = evaluate(scaled, make_inputs(scaled));
  for (const auto& [name, gain] : {std::pair{"o", 1.0}, {"dq", 0x1p40}, {"dk", 0x1p-10}}) {
    for (int64_t i = 0; i < want.at(name).value.size(); ++i) {
      EXPECT_NEAR(gain * got.at(name).value.values[i], want.at(name).value.values[i], 1e-12);
      EXPECT_NEAR(gain * got.at(name).sigma.values[i], want.at(name).sigma.values[i], 1e-12);
    }
  }
}

}  // namespace
}  // namespace attncheck
