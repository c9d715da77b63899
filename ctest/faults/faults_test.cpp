// The command `faults`, and the build step that seeds them.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"

namespace attncheck::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

TEST(Faults, ASampleIsHuntedAfreshWithANewSeed) {
  const Ran ran = attncheck({"faults", "--seed", "5", "--shrink-time", "0", "lone_last_key_dropped",
                             "dq_one_percent_large", "output_truncated", "token_offset_in_32_bits",
                             "stale_cached_strides", "tile_size_follows_batch", "operand_not_cast",
                             "maximum_starts_at_zero"});
  EXPECT_EQ(ran.status, 0) << ran;
  EXPECT_THAT(ran.out, HasSubstr("caught 8 of 8 faults with seed 5"));
}

TEST(Faults, RacesAreCaughtUnderEverySchedule) {
  for (const char* schedule : {"1", "2", "3"}) {
    const Ran ran = attncheck({"faults", "--schedule", schedule, "--shrink-time", "0",
                               "forward_barrier_missing", "dq_added_in_any_order"});
    EXPECT_EQ(ran.status, 0) << ran;
    EXPECT_THAT(ran.out, ContainsRegex("dq_added_in_any_order +determinism +nondeterministic dq"));
  }
}

TEST(Faults, AHuntRepeatsExactlyWithAnyNumberOfThreads) {
  const auto hunt = [](const char* threads) {
    return attncheck({"faults", "--threads", threads, "ds_barrier_missing"});
  };
  const Ran one = hunt("1");
  EXPECT_EQ(one.status, 0) << one;
  EXPECT_EQ(one.out, hunt("3").out);
}

TEST(Faults, AMissIsSaidAndFails) {
  const Ran ran = attncheck({"faults", "--cases", "1", "heads_in_grid_y"});
  EXPECT_EQ(ran.status, 1) << ran;
  EXPECT_THAT(ran.out, ContainsRegex("MISSED +heads_in_grid_y +- +- +1 +- +- +- +- "));
}

TEST(Faults, TheOtherRulesPassTheControlAndFlagAGrossFault) {
  const Ran ran = attncheck({"faults", "--shrink-time", "0", "dk_not_scaled"});
  EXPECT_THAT(ran.out, ContainsRegex("dk_not_scaled .* flags +flags +flags +flags "));
  EXPECT_THAT(ran.out, Not(HasSubstr("control_fp16")));
}

TEST(Faults, OfTheOtherRulesOnlyRelativeRmsFlagsOnePercent) {
  const Ran ran = attncheck({"faults", "--shrink-time", "0", "dq_one_percent_large"});
  EXPECT_THAT(ran.out, ContainsRegex("dq_one_percent_large .* - +flags +- +- +softmax_attention"));
}

TEST(Faults, ATypoGetsTheNearestName) {
  const Ran ran = attncheck({"faults", "dk_not_scald"});
  EXPECT_EQ(ran.status, 2);
  EXPECT_THAT(ran.err, HasSubstr("dk_not_scaled"));
}

TEST(Faults, AnExecutableWithoutThePluginsSaysHowToBuildThem) {
  const Scratch scratch;
  std::filesystem::copy_file(executable(), scratch / "attncheck");
  const Ran ran = shell(shell_quote(scratch / "attncheck") + " faults");
  EXPECT_EQ(ran.status, 3);
  EXPECT_THAT(ran.err, HasSubstr("--target attncheck_faults"));
  EXPECT_EQ(ran.out, "");
}

class Seeding : public testing::Test {
 protected:
  Ran apply(const std::string& old) {
    const std::string edits =
        scratch.write("edits.cmake", "edit(softmax/problem.hpp [[" + old + "]] [[return 7;]])\n");
    return shell(shell_quote(ATTNCHECK_CMAKE) +
                 " -DFROM=" + shell_quote((source_dir() / "kernels").string()) +
                 " -DTO=" + shell_quote(scratch / "copy") + " -DEDITS=" + shell_quote(edits) +
                 " -P " + shell_quote((source_dir() / "kernels/faults/apply.cmake").string()));
  }

  Scratch scratch;
  std::string copy = scratch / "copy/softmax/problem.hpp";
};

TEST_F(Seeding, AnEditChangesItsOnePlaceAndNothingElse) {
  const std::string old = "return tk - tq;";
  ASSERT_EQ(apply(old).status, 0);
  std::string expected = read_file(source_dir() / "kernels/softmax/problem.hpp");
  EXPECT_EQ(read_file(copy), expected.replace(expected.find(old), old.size(), "return 7;"));
}

TEST_F(Seeding, AStaleEditBreaksTheBuildAndLeavesNoOldCopy) {
  ASSERT_EQ(apply("return tk - tq;").status, 0);
  const Ran ran = apply("return tq - tk;");
  EXPECT_NE(ran.status, 0);
  EXPECT_THAT(ran.err, HasSubstr("stale"));
  EXPECT_FALSE(std::filesystem::exists(copy));
}

TEST_F(Seeding, AnEditThatMatchesTwiceBreaksTheBuild) {
  const Ran ran = apply("return ");
  EXPECT_NE(ran.status, 0);
  EXPECT_THAT(ran.err, HasSubstr("ambiguous"));
}

}  // namespace
}  // namespace attncheck::test
