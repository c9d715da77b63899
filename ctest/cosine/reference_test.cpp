// What normalising means for the reference of cosine_attention. Its values are held to the formula
// and to PyTorch in ctest/reference/softmax_formula_test.cpp.
#include <gtest/gtest.h>

#include "fixtures/inputs.hpp"
#include "reference/operator.hpp"

namespace attncheck {
namespace {

Expectations evaluate(const Case& c, const Arrays& inputs) {
  return operator_of(c).evaluate(c, inputs, numerics_for(c, "default"), 1);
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
