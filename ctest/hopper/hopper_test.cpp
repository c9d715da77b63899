// `hopper` where it cannot run, and its persistent grid and refusals where it can.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "kernels/bundled.hpp"

namespace attncheck::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

TEST(Hopper, IsListedAsGpuOnly) {
  EXPECT_THAT(attncheck({"list"}).out, ContainsRegex("hopper +[^\n]*only on a Hopper GPU"));
}

TEST(Hopper, NamedWithoutItsGpuItChecksNothing) {
  for (const auto& [arguments, cause] :
       {std::pair{"verify hopper --device host", "hopper is not built for host"},
        std::pair{"regress --kernel hopper --device host", "hopper is not built for host"},
        std::pair{"verify hopper", "GPU"}}) {
    const Ran ran = shell(std::string("CUDA_VISIBLE_DEVICES= attncheck ") + arguments);
    EXPECT_EQ(ran.status, 3) << ran;
    EXPECT_THAT(ran.err, HasSubstr(cause));
  }
}

TEST(Hopper, UnnamedItIsLeftOutAloud) {
  const Ran ran = attncheck({"repro", "softmax_attention tq=2 d=64 grad=none", "--device", "host"});
  EXPECT_EQ(ran.status, 0) << ran;
  EXPECT_THAT(ran.err, HasSubstr("left out: hopper"));
  EXPECT_THAT(ran.out, testing::Not(HasSubstr("hopper")));
}

TEST(Hopper, AnotherOperatorsCaseDoesNotMentionIt) {
  const Ran ran = attncheck({"repro", "hgrn t=2 d=16", "--device", "host"});
  EXPECT_EQ(ran.status, 0) << ran;
  EXPECT_THAT(ran.err, testing::Not(HasSubstr("hopper")));
}

class OnHopper : public testing::Test {
 protected:
  void SetUp() override {
    if (const char* why = gpu_obstacle("hopper")) GTEST_SKIP() << why;
  }

  static Ran repro(const std::string& keys) {
    return attncheck({"repro", "softmax_attention grad=none " + keys, "--kernel", "hopper"});
  }
};

// Each has more tasks than a GPU has multiprocessors.
TEST_F(OnHopper, ABlockGoesFromTaskToTask) {
  for (const char* keys : {
           "b=3 hq=66 hkv=11 tq=300 tk=300 d=128 causal=top_left sample=7",
           "b=5 hq=32 tq=520 tk=130 d=64 dv=40 causal=bottom_right scale=-0.25 sample=7",
           "b=7 hq=9 hkv=3 tq=260 tk=9000 d=72 dtype=fp16 sample=64",  // two sections
           "b=40 hq=16 tq=3 tk=0 d=8",
           "b=40 hq=16 tq=3 tk=140 d=8 scale=0 causal=bottom_right",
       }) {
    const Ran ran = repro(keys);
    EXPECT_EQ(ran.status, 0) << ran;
  }
}

TEST_F(OnHopper, WhatTmaCannotAddressIsRefused) {
  for (const char* keys : {"k.offset=4", "v.stride_t=68", "o.stride_d=2"}) {
    const Ran ran = repro(keys + std::string(" tq=9 d=64"));
    EXPECT_EQ(ran.status, 3) << ran;
    EXPECT_THAT(ran.out, HasSubstr("16-byte aligned"));
  }
}

}  // namespace
}  // namespace attncheck::test
