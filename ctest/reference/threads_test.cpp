// The softmax references give the same bits on any number of threads, also with options.
#include <gtest/gtest.h>

#include "fixtures/inputs.hpp"
#include "reference/operator.hpp"

namespace attncheck {
namespace {

using Threads = testing::TestWithParam<const char*>;

TEST_P(Threads, ChangeNoBit) {
  const Case c = parse_case(GetParam());
  const Arrays inputs = make_inputs(c);
  const Numerics numerics = numerics_for(c, "default");
  const Expectations one = operator_of(c).evaluate(c, inputs, numerics, 1);
  ASSERT_FALSE(one.empty());
  for (const auto& [name, many] : operator_of(c).evaluate(c, inputs, numerics, 3)) {
    EXPECT_TRUE(many.value.values == one.at(name).value.values) << name;
    EXPECT_TRUE(many.sigma.values == one.at(name).sigma.values) << name;
    EXPECT_TRUE(many.systematic.values == one.at(name).systematic.values) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(
    Cases, Threads,
    testing::Values(
        "softmax_attention tq=97 tk=301 d=128 dv=40",
        "softmax_attention hq=3 hkv=1 tq=131 d=72 dtype=fp16 causal=top_left window_left=45",
        "softmax_attention tq=70 tk=90 d=32 dtype=fp32 softcap=2 bias=per_head sinks=yes",
        "softmax_attention tq=65 tk=100 d=64 gain=1024",
        "softmax_attention tq=66 tk=80 d=32 inputs=one_hot scale=3",
        "softmax_attention tq=200 tk=70 d=16 inputs=ties sample=3",
        "cosine_attention tq=70 tk=100 d=24 groups=3"));

}  // namespace
}  // namespace attncheck
