// What is built on the matrix unit, against plain sums and against the reference without it. Where
// there is no such unit, loops stand in for its instructions.
#include <gtest/gtest.h>

#include <random>

#include "fixtures/inputs.hpp"
#include "reference/operator.hpp"
#include "reference/simd/coarse.hpp"
#include "reference/simd/digits.hpp"

namespace attncheck::simd {
namespace {

// Numbers of 11 digits and either sign, from 2^-7 to 8.
Grid random_grid(int64_t rows, int64_t width, unsigned seed) {
  std::mt19937 random(seed);
  Grid x = Grid::zeros(rows, width);
  for (int64_t i = 0; i < rows; ++i) {
    std::generate_n(x.row(i), width, [&] {
      const uint64_t bits = random();
      return std::ldexp(double(1024 + bits % 1024), int(bits >> 11 & 255) % 10 - 17) *
             ((bits & 1024) != 0 ? -1 : 1);
    });
  }
  return x;
}

Digits digits_of(const Grid& x) {
  Digits digits(x.rows(), x.columns());
  digits.fill(x);
  return digits;
}

TEST(MatrixUnit, GivesExactDotProductsAnywhereInItsBlocks) {
  for (const int64_t width : {1, 40, 64, 129}) {
    const Grid a = random_grid(70, width, 1);
    Grid b = random_grid(110, width, 2);
    std::fill_n(b.row(5), width, 8 - 0x1p-8);  // the largest digits
    std::fill_n(b.row(6), width, 0x1p-8 - 8);
    std::fill_n(b.row(7), width, 0);
    const Digits of_a = digits_of(a), of_b = digits_of(b);
    ASSERT_TRUE(of_a && of_b);
    const Columns columns({{3, 9}, {9, 9}, {31, 99}, {100, 110}});
    const Grid got = times_transposed(a, of_a, {30, 67}, b, of_b, columns, 0.5);
    for (int64_t i = 0; i < got.rows(); ++i) {
      for (int64_t j = 0; j < got.packs() * kLanes; ++j) {
        double want = 0;  // these terms and their sums fit fp64
        for (int64_t c = 0; c < width && j < columns.size(); ++c) {
          want += a.row(30 + i)[c] * b.row(columns.rows[j])[c];
        }
        ASSERT_EQ(got.row(i)[j], 0.5 * want) << width << " " << i << " " << j;
      }
    }
  }
}

// The two passes must agree on a huge score to the last bit, or its weight is far off.
TEST(MatrixUnit, AddsWhatItsDigitsLeaveOutTheSameWayFromBothSides) {
  Grid a = random_grid(40, 70, 3), b = random_grid(50, 70, 4);
  for (const int64_t c : {0, 17, 69}) a.row(33)[c] *= 0x1.1p-23;
  for (const int64_t c : {3, 17, 68}) b.row(2)[c] *= 0x1.3p-27;
  b.row(49)[64] *= 0x1p-25;
  const Digits of_a = digits_of(a), of_b = digits_of(b);
  ASSERT_TRUE(of_a && of_b);
  const Grid ab = times_transposed(a, of_a, {0, 40}, b, of_b, Columns({{0, 50}}), 0.3);
  const Grid ba = times_transposed(b, of_b, {0, 50}, a, of_a, Columns({{0, 33}, {33, 40}}), 0.3);
  for (int64_t i = 0; i < 40; ++i) {
    for (int64_t j = 0; j < 50; ++j) {
      long double want = 0;
      for (int64_t c = 0; c < 70; ++c) want += a.row(i)[c] * b.row(j)[c];
      ASSERT_NEAR(ab.row(i)[j], double(0.3 * want), 1e-15 * std::abs(double(want)))
          << i << " " << j;
      ASSERT_EQ(ab.row(i)[j], ba.row(j)[i]) << i << " " << j;
    }
  }
}

TEST(MatrixUnit, HasNoDigitsForRowsWithAnOutlier) {
  Grid x = random_grid(64, 32, 5);
  for (int64_t i = 0; i < 64; ++i) x.row(i)[0] = 0x1p20;
  EXPECT_FALSE(digits_of(x));
}

TEST(MatrixUnit, NeverMakesASumOfSizesSmaller) {
  const Grid b = random_grid(600, 35, 6);
  const Columns columns({{1, 2}, {7, 300}, {333, 600}});
  const Grid weights = random_grid(37, columns.size(), 7);
  CoarseFactor factor(600, 35);
  factor.fill(b, {.kind = Form::squared_size, .scale = 0.125});
  CoarseLines lines(37, columns.size());
  each_pack(weights, [&](int64_t i, int64_t j) {
    store(lines.row(i), j, RoundUp(0x1p300)(0x1p-200 * abs(weights[i][j])));
  });
  FloatGrid sums = FloatGrid::zeros(64, 64);
  for (const Block& block : blocks_of(columns)) factor.add_product(sums, lines, 37, block);
  for (int64_t i = 0; i < 37; ++i) {
    for (int64_t c = 0; c < 35; ++c) {
      double want = 0;
      for (int64_t j = 0; j < columns.size(); ++j) {
        want += 0x1p100 * std::abs(weights.row(i)[j]) * square(b.row(columns.rows[j])[c] / 8);
      }
      ASSERT_GE(sums.row(i)[c], want) << i << " " << c;
      ASSERT_LE(sums.row(i)[c], want * (1 + 0x1p-6)) << i << " " << c;
    }
  }
}

class WithMatrixUnit : public testing::TestWithParam<const char*> {
 protected:
  static Expectations evaluate(Numerics::Amx amx, int threads) {
    const Case c = parse_case(GetParam());
    Numerics numerics = numerics_for(c, "default");
    numerics.amx = amx;
    return operator_of(c).evaluate(c, make_inputs(c), numerics, threads);
  }
};

TEST_P(WithMatrixUnit, TheValuesStayAndTheBoundsGrowByLittle) {
  const Expectations with = evaluate(Numerics::Amx::always, 1);
  int64_t grown = 0;
  for (const auto& [name, without] : evaluate(Numerics::Amx::never, 1)) {
    const Expected& x = with.at(name);
    for (int64_t i = 0; i < x.value.size(); ++i) {
      const double bound = 8 * without.sigma.values[i] + without.bias.values[i];
      if (std::isinf(without.value.values[i]) || std::isinf(bound)) continue;
      const double wider = 8 * x.sigma.values[i] + x.bias.values[i];
      ASSERT_NEAR(x.value.values[i], without.value.values[i], 1e-6 * bound) << name << " " << i;
      ASSERT_GE(wider, 0.9999 * bound) << name << " " << i;
      ASSERT_LE(wider, 1.025 * bound) << name << " " << i;
      grown += int(wider > 1.001 * bound);
    }
  }
  EXPECT_GT(grown, 0) << "the unit was not used";
}

TEST_P(WithMatrixUnit, ThreadsChangeNoBit) {
  const Expectations one = evaluate(Numerics::Amx::always, 1);
  for (const auto& [name, many] : evaluate(Numerics::Amx::always, 3)) {
    EXPECT_TRUE(many.value.values == one.at(name).value.values) << name;
    EXPECT_TRUE(many.sigma.values == one.at(name).sigma.values) << name;
    EXPECT_TRUE(many.bias.values == one.at(name).bias.values) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(
    Cases, WithMatrixUnit,
    testing::Values(
        "softmax_attention tq=97 tk=301 d=128 dv=40",
        "softmax_attention hq=3 hkv=1 tq=131 d=72 dtype=fp16 causal=top_left window_left=45",
        "softmax_attention tq=70 tk=90 d=32 dtype=fp32 softcap=2 bias=per_head sinks=yes",
        "softmax_attention tq=65 tk=100 d=64 gain=1024",
        "softmax_attention tq=66 tk=80 d=32 inputs=one_hot scale=3",
        "softmax_attention tq=200 tk=70 d=16 inputs=ties sample=3",
        "cosine_attention tq=70 tk=100 d=24 groups=3"));

}  // namespace
}  // namespace attncheck::simd
