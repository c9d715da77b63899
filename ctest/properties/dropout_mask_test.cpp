// The tests of a dropout mask: chance passes them, and each usual mistake does not.
#include "properties/judge/dropout_mask.hpp"

#include <gmock/gmock.h>

#include "fixtures/patterns.hpp"

namespace attncheck {
namespace {

using testing::HasSubstr;

// An index counts modulo its period.
Array mask(double rate, uint32_t seed, const Index& periods = {9, 999, 9, 999}) {
  Array array({2, 90, 4, 130});
  for (int64_t i = 0; i < array.size(); ++i) {
    Site site{.seed = seed, .at = unflatten(array.shape, i)};
    for (int axis = 0; axis < 4; ++axis) site.at[axis] %= periods[axis];
    array.values[i] = unit(site) >= rate;
  }
  return array;
}

std::string verdict(const Array& array, double rate) {
  return judge_mask("keep", "bths", array, rate).value_or(Finding{}).message;
}

TEST(Randomness, IndependentDrawsPass) {
  for (uint32_t seed = 0; seed < 4; ++seed) {
    for (const double rate : {0.01, 0.17, 0.9}) EXPECT_EQ(verdict(mask(rate, seed), rate), "");
    EXPECT_FALSE(are_related(mask(0.17, seed), mask(0.17, seed + 1)));
  }
}

TEST(Randomness, MistakesAreNamed) {
  EXPECT_THAT(verdict(mask(0.19, 0), 0.17), HasSubstr("where the rate is 0.17"));
  EXPECT_THAT(verdict(mask(0.17, 0, {9, 999, 2, 999}), 0.17), HasSubstr("heads 2 apart"));
  EXPECT_THAT(verdict(mask(0.17, 0, {1, 999, 9, 999}), 0.17), HasSubstr("sequences 1 apart"));
  EXPECT_THAT(verdict(mask(0.17, 0, {9, 999, 9, 64}), 0.17), HasSubstr("keys 64 apart"));
  EXPECT_TRUE(are_related(mask(0.17, 0), mask(0.17, 0)));
}

}  // namespace
}  // namespace attncheck
