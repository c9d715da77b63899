// Each kind of broken kernel is reported, shrunk, and reproduced by the line that is printed.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"

namespace attncheck::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::string broken(const std::string& kernel) { return BROKEN_KERNELS ":" + kernel; }

Ran verify(const std::string& kernel, std::vector<std::string> flags = {}) {
  flags.insert(flags.begin(),
               {"verify", broken(kernel), "--property", "accuracy", "--max-failures", "1"});
  return attncheck(flags);
}

// The text after the first label of that name.
std::string field(const Ran& ran, const std::string& label) {
  for (const auto& line : split(ran.out, "\n")) {
    if (line.starts_with("  " + label + " "))
      return line.substr(line.find_first_not_of(' ', label.size() + 2));
  }
  return "";
}

void expect_reproduced(const Ran& ran, const std::string& symptom) {
  ASSERT_EQ(ran.status, 1) << ran;
  EXPECT_THAT(ran.out, HasSubstr(symptom));
  const Ran again = shell(field(ran, "reproduce"));
  EXPECT_EQ(again.status, 1) << again;
  EXPECT_THAT(again.out, HasSubstr(symptom));
}

TEST(Failure, ADroppedKey) {
  const Ran ran = verify("drops_last_key");
  expect_reproduced(ran, "out of bound");
  EXPECT_THAT(field(ran, "smallest case"),
              ContainsRegex("^softmax_attention tq=1 tk=2 d=[0-9]+ dtype=bf16 "));
  EXPECT_THAT(field(ran, "where"), HasSubstr("tk=1 passes"));
}

TEST(Failure, AnUnwrittenRow) {
  const Ran ran = verify("leaves_last_row");
  expect_reproduced(ran, "never written");
  EXPECT_THAT(field(ran, "smallest case"), ContainsRegex("^softmax_attention tq=1 d="));
  const Ran large = attncheck(
      {"repro", "softmax_attention hq=2 tq=65 d=8", "--kernel", broken("leaves_last_row")});
  EXPECT_EQ(field(large, "where"), "only the last row") << large;
}

TEST(Failure, ACrash) {
  const Ran ran = verify("crashes");
  expect_reproduced(ran, "killed by signal 6");
  EXPECT_THAT(field(ran, "smallest case"), ContainsRegex("^softmax_attention tq=21 tk=1 d="));
  EXPECT_THAT(field(ran, "where"), HasSubstr("tq=20 passes"));
  EXPECT_THAT(ran.out, HasSubstr("last words ?[2J"));
}

TEST(Failure, AHang) {
  const Ran ran = verify("hangs", {"--timeout", "2s", "--where", "b=1 hq=1 tq<=8 tk<=40 d=16"});
  expect_reproduced(ran, "no answer within");
  EXPECT_THAT(field(ran, "smallest case"), ContainsRegex("^softmax_attention tq=1 tk=3 d="));
}

TEST(Failure, AnErrorOnASupportedCase) {
  expect_reproduced(verify("reports_an_error"), "too many resources");
}

TEST(Failure, OneThatNeedsAnEarlierCall) {
  const Ran ran = verify("remembers", {"--threads", "1"});
  expect_reproduced(ran, "out of bound");
  EXPECT_THAT(field(ran, "after"), ContainsRegex("^softmax_attention tq=1 tk=101 d="));
}

TEST(Failure, AResultKeptByShapeShowsInOneCase) {
  const Ran ran =
      attncheck({"verify", broken("caches"), "--property", "determinism", "--cases", "1", "--where",
                 "dtype=fp32 mixed=0 contiguous=1 inputs=normal grad=none"});
  expect_reproduced(ran, "out of bound");
  EXPECT_EQ(field(ran, "after"), "") << ran;
}

TEST(Failure, WhatIsKeptByAddressIsReproducedInTheSameStorage) {
  const Ran ran = attncheck({"verify", broken("trusts_addresses"), "--property", "history",
                             "--cases", "1", "--shrink-time", "0"});
  expect_reproduced(ran, "NaN");
  EXPECT_THAT(field(ran, "after"), HasSubstr("storage=same"));
  EXPECT_THAT(field(ran, "smallest case"), HasSubstr("v.seed="));
}

TEST(Failure, AFlakyOneStaysAFailure) {
  const Ran ran = verify("flaky", {"--threads", "1"});
  EXPECT_EQ(ran.status, 1) << ran;
  EXPECT_EQ(field(ran, "flaky"), "failed in 3 of 5 runs") << ran;
}

TEST(Failure, AShiftedDiagonalIsNamed) {
  EXPECT_THAT(field(verify("shifts_diagonal"), "hint"),
              HasSubstr("diagonal that shows one key too many"));
}

TEST(Failure, ThoseWithOneCauseArePrintedOnce) {
  const Ran ran = attncheck({"verify", broken("drops_last_key")});
  EXPECT_EQ(field(ran, "seen in"), "20 cases") << ran;
}

TEST(Failure, OnePercentInABf16GradientIsCaught) {
  const Ran ran = verify("scales_dk");
  EXPECT_EQ(ran.status, 1) << ran;
  EXPECT_NE(field(ran, "dk"), "") << ran;
}

TEST(Failure, TruncationIsCaughtOverManyElements) {
  const Ran ran =
      attncheck({"repro", "softmax_attention b=2 hq=8 tq=200 tk=100 d=64 inputs=uniform grad=none",
                 "--kernel", broken("truncates")});
  EXPECT_THAT(field(ran, "o"),
              ContainsRegex("within its bound, but together they are 0.2[0-9]% too small"))
      << ran;
}

TEST(NoVerdict, ForAKernelThatSupportsNothing) {
  const Ran ran = verify("refuses", {"--cases", "20"});
  EXPECT_EQ(ran.status, 3) << ran;
  EXPECT_THAT(ran.out, HasSubstr("no back end has this operator"));
  EXPECT_THAT(ran.out, Not(HasSubstr("PASS")));
}

TEST(Failure, ACrashInAnEarlierCallIsNotSwallowed) {
  const Ran ran = attncheck({"repro", "softmax_attention tq=4 d=8", "--after",
                             "softmax_attention tq=21 d=8", "--kernel", broken("crashes")});
  EXPECT_EQ(ran.status, 1) << ran;
}

TEST(NoVerdict, ForWhatWasNamedAndNotChecked) {
  const std::string small = " --device host --cases 12 --property accuracy --where 'tq<9 tk<9'";
  EXPECT_EQ(shell("attncheck verify flash --dtype fp16,fp32" + small).status, 3);
  EXPECT_EQ(shell("attncheck verify --dtype fp32" + small).status, 0);
  const Ran overflow = shell(
      "attncheck repro 'softmax_attention tq=8 d=16 dtype=fp16 do.gain=65536' --kernel flash "
      "--device host");
  EXPECT_EQ(overflow.status, 3) << overflow;
  EXPECT_THAT(overflow.out, HasSubstr("NaN or infinite"));
}

TEST(NoVerdict, ForWeakCasesAlone) {
  const Ran ran = attncheck({"verify", "flash", "--device", "host", "--cases", "5", "--where",
                             "inputs=subnormal dtype=bf16 gain=1 tk>=64"});
  EXPECT_EQ(ran.status, 3) << ran;
  EXPECT_THAT(ran.out, HasSubstr("weak"));
}

}  // namespace
}  // namespace attncheck::test
