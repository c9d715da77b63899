// The kernels' 16-bit conversions agree with Eigen's on every value and around every tie.
#include "kernels/device/numbers.hpp"

#include <gtest/gtest.h>

#include <Eigen/Core>
#include <bit>
#include <cmath>

namespace attncheck {
namespace {

template <class Ours, class Theirs>
void expect_widening_agrees() {
  for (uint32_t i = 0; i <= 0xffff; ++i) {
    const auto bits = static_cast<uint16_t>(i);
    const float got = host::widen(Ours{bits});
    const auto want = static_cast<float>(Eigen::numext::bit_cast<Theirs>(bits));
    ASSERT_EQ(std::isnan(got), std::isnan(want)) << i;
    if (std::isnan(want)) continue;
    ASSERT_EQ(std::bit_cast<uint32_t>(got), std::bit_cast<uint32_t>(want)) << i;
  }
}

// Every value and every tie of either type is a float whose low 12 bits are zero.
template <class Theirs, class Round>
void expect_rounding_agrees(Round round) {
  for (uint32_t high = 0; high < (1U << 20); ++high) {
    for (const uint32_t low : {0U, 1U, 0xfffU}) {
      const auto x = std::bit_cast<float>((high << 12) | low);
      if (std::isnan(x)) {
        ASSERT_TRUE(std::isnan(host::widen(round(x))));
      } else {
        ASSERT_EQ(round(x).bits, Eigen::numext::bit_cast<uint16_t>(Theirs(x))) << x;
      }
    }
  }
}

TEST(KernelNumbers, HalfWidens) { expect_widening_agrees<Half, Eigen::half>(); }
TEST(KernelNumbers, Bfloat16Widens) { expect_widening_agrees<Bfloat16, Eigen::bfloat16>(); }
TEST(KernelNumbers, HalfRounds) { expect_rounding_agrees<Eigen::half>(host::round_to_half); }
TEST(KernelNumbers, Bfloat16Rounds) {
  expect_rounding_agrees<Eigen::bfloat16>(host::round_to_bfloat16);
}

}  // namespace
}  // namespace attncheck
