// The decoding kernels' number formats, their profiles, and cases that are seldom drawn.
#include <gmock/gmock.h>

#include <cmath>

#include "ctest/support/command.hpp"
#include "kernels/decode/cache.hpp"
#include "kernels/decode/pairs.hpp"

namespace attncheck {
namespace {

using decode::HalfPair;
using test::Ran;
using testing::HasSubstr;

Ran repro(const std::string& kernel, const std::string& keys, const std::string& flags = "") {
  return test::shell("attncheck repro 'softmax_attention grad=none " + keys +
                     "' --device host --kernel " + kernel + " " + flags);
}

TEST(Decode, AHalfProductIsAddedWithOneRounding) {
  // 3 x 683 = 2049 is a tie in fp16, and fp32 loses the term that breaks it.
  HalfPair sum = HalfPair::of(0x1p-24F, -0x1p-24F);
  sum.add_product(HalfPair::of(3, 3), HalfPair::of(683, 683));
  EXPECT_EQ(sum[0], 2050);
  EXPECT_EQ(sum[1], 2048);

  // A product may pass 65504 as long as the sum does not.
  sum = HalfPair::of(-65504, 0);
  sum.add_product(HalfPair::of(256, 256), HalfPair::of(256, 256));
  EXPECT_EQ(sum[0], 32);
  EXPECT_EQ(sum[1], INFINITY);
}

TEST(Decode, EveryFp8CodeHasItsValue) {
  for (int code = 0; code < 0x7f; ++code) {
    const int exponent = code / 8;
    const double want = std::ldexp(code % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
    EXPECT_EQ(decode::widen_fp8(code), want) << code;
    EXPECT_EQ(decode::widen_fp8(code + 0x80), -want) << code;
  }
  EXPECT_EQ(decode::widen_fp8(0x7e), 448);
  EXPECT_TRUE(std::isnan(decode::widen_fp8(0x7f)));
  EXPECT_TRUE(std::isnan(decode::widen_fp8(0xff)));
}

TEST(Decode, OnlyTheFp32KernelMeetsTheFp32Profile) {
  const std::string keys = "hq=2 tq=2 tk=200 d=64 dtype=fp16 q.gain=8 o.dtype=fp32";
  EXPECT_EQ(repro("decode_fp32", keys, "--profile fp32").status, 0);
  EXPECT_EQ(repro("decode_fp16", keys, "--profile fp32").status, 1);
  EXPECT_EQ(repro("decode_fp16", keys, "--profile default").status, 1);
  EXPECT_EQ(repro("decode_fp16", keys).status, 0);
}

TEST(Decode, SeldomDrawnCasesKeepTheirBits) {
  for (const char* keys : {
           "b=3 tq=2 tk=17000 d=8 varlen=packed lengths_k=17000/300/16385 inputs=dominant",
           "b=2 tq=2 tk=300 d=16 splits=4096 sinks=yes varlen=padded lengths_k=300/5",
           "b=2 tq=2 tk=1500 d=16 page=1000 varlen=padded lengths_k=1001/999 unused=poison",
           "hq=3 hkv=1 tq=7 tk=70 d=576 dv=512 k.dtype=q8_0 v.dtype=q4_0 causal=bottom_right",
       }) {
    for (const char* kernel : {"decode_fp32", "decode_fp16"}) {
      const Ran ran = repro(kernel, keys + std::string(" dtype=fp16"), "--property invariance");
      EXPECT_EQ(ran.status, 0) << ran;
    }
  }
}

TEST(Decode, NineQueriesAreRefused) {
  const Ran ran = repro("decode_fp32", "tq=9 d=16");
  EXPECT_EQ(ran.status, 3) << ran;
  EXPECT_THAT(ran.out, HasSubstr("at most 8 queries"));
}

}  // namespace
}  // namespace attncheck
