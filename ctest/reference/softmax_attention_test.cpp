// The fast softmax reference: its gradients against finite differences, its threads, its bounds and
// its memory. softmax_formula_test.cpp checks its values.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cmath>

#include "fixtures/inputs.hpp"
#include "reference/operator.hpp"

namespace attncheck {
namespace {

using Real = long double;

Expectations evaluate(const Case& c, const Arrays& inputs, int threads = 1) {
  return operator_of(c).evaluate(c, inputs, numerics_for(c, "tensor_core"), threads);
}

void expect_close(const Array& got, const Array& want, const std::string& what) {
  ASSERT_EQ(got.shape, want.shape) << what;
  for (int64_t i = 0; i < want.size(); ++i) {
    if (got.values[i] == want.values[i]) continue;
    ASSERT_NEAR(got.values[i], want.values[i], 1e-11 * (1 + std::abs(want.values[i])))
        << what << " at " << i;
  }
}

Real dot(const double* a, const double* b, int64_t count) {
  Real sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += Real(a[i]) * b[i];
  return sum;
}

TEST(SoftmaxReference, MatchesFiniteDifferences) {
  constexpr double kStep = 1e-5;
  for (const char* keys :
       {"hq=2 hkv=1 tq=3 tk=4 d=3 dv=2", "b=2 tq=4 tk=3 d=2 causal=bottom_right scale=0.9",
        "hq=2 tq=3 tk=4 d=2 causal=top_left",
        "b=2 hq=2 hkv=1 tq=3 tk=5 d=2 softcap=0.5 bias=shared sinks=yes alibi=random window_left=2",
        "b=2 hq=2 tq=3 tk=4 d=2 bias=full mask=full dropout=0.5 varlen=packed lengths_k=4/2"}) {
    const Case c = parse_case(std::string("softmax_attention ") + keys);
    Arrays inputs = make_inputs(c);
    Array& keep = inputs["keep"] = Array(c.shape(c.operand("keep")));
    for (int64_t i = 0; i < keep.size(); ++i) keep.values[i] = i % 3 > 0;
    const Expectations analytic = evaluate(c, inputs);
    const auto loss = [&] {
      const Array o = evaluate(c, inputs).at("o").value;
      return dot(o.values.data(), inputs.at("do").values.data(), o.size());
    };
    for (const std::string name : {"q", "k", "v", "bias", "sinks"}) {
      if (!inputs.contains(name)) continue;
      for (int64_t i = 0; i < inputs.at(name).size(); ++i) {
        double& x = inputs.at(name).values[i];
        x += kStep;
        const Real above = loss();
        x -= 2 * kStep;
        const Real below = loss();
        x += kStep;
        EXPECT_NEAR(analytic.at("d" + name).value.values[i], double(above - below) / (2 * kStep),
                    1e-8)
            << keys << ": d" << name << " at " << i;
      }
    }
  }
}

// Threads share the tiles of a slice in the first two cases, and whole slices in the last.
constexpr std::array kSharedCases{
    "softmax_attention b=2 hq=4 hkv=2 tq=150 tk=200 d=8 causal=top_left bias=shared sinks=yes",
    "cosine_attention hq=2 hkv=1 tq=70 tk=300 d=12 groups=3",
    "softmax_attention b=5 hq=2 tq=70 d=20 softcap=2 inputs=one_hot"};

TEST(SoftmaxReference, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const char* line : kSharedCases) {
    const Case c = parse_case(line);
    const Arrays inputs = make_inputs(c);
    const Expectations one = evaluate(c, inputs, 1);
    for (const int threads : {2, 5}) {
      for (const auto& [name, many] : evaluate(c, inputs, threads)) {
        EXPECT_TRUE(many.value.values == one.at(name).value.values) << line << ": " << name;
        EXPECT_TRUE(many.sigma.values == one.at(name).sigma.values) << line << ": " << name;
        EXPECT_TRUE(many.systematic.values == one.at(name).systematic.values)
            << line << ": " << name;
        EXPECT_TRUE(many.coherence == one.at(name).coherence) << line << ": " << name;
      }
    }
  }
}

TEST(SoftmaxReference, GivesTheSameValuesWithoutBounds) {
  for (const char* line : kSharedCases) {
    const Case c = parse_case(line);
    const Arrays inputs = make_inputs(c);
    Numerics numerics = numerics_for(c, "default");
    numerics.bounds = false;
    const Expectations alone = operator_of(c).evaluate(c, inputs, numerics, 1);
    for (const auto& [name, bounded] : evaluate(c, inputs)) {
      expect_close(alone.at(name).value, bounded.value, line + (": " + name));
      EXPECT_EQ(alone.at(name).sigma.size(), 0) << line << ": " << name;
    }
  }
}

// The second channel holds one rounded weight, whose variance soon lies below all that fp32 has.
TEST(SoftmaxReference, BoundsATinyWeightAsTightlyAsALargeOne) {
  const Case c = parse_case("softmax_attention tq=1 tk=2 d=1 dv=2 scale=1 grad=none");
  Arrays inputs = make_inputs(c);
  inputs.at("q").values = {1};
  for (const double gap : {5, 30, 50, 75}) {
    for (const double size : {1.0, 0x1p-20, 0x1p100}) {
      inputs.at("k").values = {0, -gap};
      inputs.at("v").values = {size, 0, 0, size};
      const Expected o = evaluate(c, inputs).at("o");
      if (o.value.values[1] < kBf16.min_normal) continue;
      // The weight is rounded, and so is the partial sum.
      EXPECT_NEAR(o.sigma.values[1] / o.value.values[1], kBf16.u() * std::sqrt(2.0 / 3),
                  0.01 * kBf16.u())
          << gap << " " << size;
    }
  }
}

TEST(SoftmaxReference, ScalesItsBoundsWithTheValues) {
  const Case c = parse_case("softmax_attention tq=40 tk=300 d=16");
  const Expectations plain = evaluate(c, make_inputs(c));
  for (const double gain : {0x1p-70, 0x1p100}) {
    Arrays inputs = make_inputs(c);
    for (double& x : inputs.at("v").values) x *= gain;
    const Expectations scaled = evaluate(c, inputs);
    for (const char* name : {"o", "dq", "dk"}) {
      for (int64_t i = 0; i < plain.at(name).value.size(); ++i) {
        for (const auto part : {&Expected::sigma, &Expected::systematic}) {
          ASSERT_NEAR((scaled.at(name).*part).values[i] / (plain.at(name).*part).values[i] / gain,
                      1, 1e-4)
              << name << " at " << i << " times " << gain;
        }
      }
    }
  }
}

TEST(SoftmaxReference, ChecksOnlySampledQueries) {
  const Case c = parse_case("softmax_attention hq=2 tq=50 tk=70 d=4 causal=bottom_right sample=7");
  const Expected o = evaluate(c, make_inputs(c)).at("o");
  for (int64_t t = 0; t < 50; ++t)
    EXPECT_EQ(std::isinf(o.systematic[{0, t, 1, 2}]), t % 7 != 0) << t;
}

// The matrix of scores alone would take 128 MiB.
TEST(SoftmaxReference, NeverHoldsAllTheScores) {
  const auto peak_mib = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss / 1024;
  };
  const Case c = parse_case("softmax_attention tq=4096 d=1 causal=top_left");
  const int64_t before = peak_mib();
  evaluate(c, make_inputs(c));
  EXPECT_LT(peak_mib() - before, 64);
}

}  // namespace
}  // namespace attncheck
