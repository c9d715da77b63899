// Each named rounding is enough for a kernel that makes it, and such a kernel does need it.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"

namespace attncheck::test {
namespace {

struct Rounding {
  std::string kernel;
  std::string tighter;  // a profile without it
  std::string keys;     // of a case that shows it
  std::string named;    // the profile that the hint must give
};

std::ostream& operator<<(std::ostream& stream, const Rounding& r) { return stream << r.kernel; }

class Profile : public testing::TestWithParam<Rounding> {
 protected:
  const std::string kernel_ = ROUNDING_KERNELS ":" + GetParam().kernel;
};

TEST_P(Profile, RaisesNoFalseAlarm) {
  const Ran ran = attncheck(
      {"verify", kernel_, "--property", "accuracy,range", "--cases", "110", "--where", "d<=64"});
  EXPECT_EQ(ran.status, 0) << ran;
}

TEST_P(Profile, IsNamedWhenATighterOneFails) {
  const Ran ran = attncheck({"repro", "softmax_attention " + GetParam().keys, "--kernel", kernel_,
                             "--profile", GetParam().tighter});
  EXPECT_EQ(ran.status, 1) << ran;
  const auto is_named = [&](const std::string& name) {
    return ran.out.find("but fits " + name + ":") != std::string::npos;
  };
  EXPECT_TRUE(std::ranges::any_of(split(GetParam().named, "|"), is_named)) << ran;
}

INSTANTIATE_TEST_SUITE_P(
    , Profile,
    testing::Values(
        Rounding{"tensor_core", "fp32", "tq=100 d=32", "tensor_core"},
        Rounding{"polynomial_exp", "fp32", "tq=100 d=16 dtype=fp32", "fp32+polynomial_exp"},
        Rounding{"rounded_sum", "tensor_core", "tq=100 d=32", "tensor_core+rounded_sum"},
        Rounding{"scaled_query", "tensor_core", "tq=100 d=32 dtype=fp16 inputs=peaked",
                 "tensor_core+scaled_query"},
        // Both roundings move a score by about as much, and the hint cannot always tell them apart.
        Rounding{"scores", "tensor_core", "tq=100 d=64 dtype=fp16 inputs=positive gain=3",
                 "tensor_core+scores|tensor_core+scaled_query"},
        Rounding{"block_sums", "tensor_core", "tq=8 tk=2049 d=16 dtype=fp16 inputs=offset",
                 "tensor_core+block_sums"},
        Rounding{"half_accumulate", "tensor_core", "tq=16 tk=500 d=32 dtype=fp16",
                 "half_accumulate"},
        Rounding{"tf32", "fp32", "tq=100 d=32 dtype=fp32", "tf32"},
        Rounding{"bf16_operands", "fp32", "tq=100 d=32 dtype=fp32", "default+bf16_operands"}),
    [](const auto& info) { return info.param.kernel; });

// Without the count of ties, this kernel's error grows far past the bound with the length.
TEST(Ties, AreCoveredAtAnyLength) {
  for (const std::string keys : {"257", "1025", "4001"}) {
    const Ran ran = attncheck({"repro", "softmax_attention tq=64 d=32 inputs=ties tk=" + keys,
                               "--kernel", std::string(ROUNDING_KERNELS) + ":tensor_core"});
    // The longest is weak: its answer is nearly the mean of V.
    EXPECT_THAT(ran.out, testing::ContainsRegex("^(PASS|WEAK) ")) << ran;
  }
}

// Every third row of dO is the same, and is cast to fp16 with the same error.
TEST(Ties, AmongCastOperandsAreCovered) {
  const Ran ran = shell(
      "attncheck repro softmax_attention tq=257 d=80 dtype=fp16 causal=bottom_right inputs=repeats "
      "do.dtype=fp32 seed=4197 --kernel flash --device host");
  EXPECT_EQ(ran.status, 0) << ran;
}

}  // namespace
}  // namespace attncheck::test
