// The command `regress`, its files, and the reported bugs that were bugs of a test harness.
#include <gmock/gmock.h>

#include "cli/regress/regression.hpp"
#include "cli/regress/save.hpp"
#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/find_kernels.hpp"

namespace attncheck::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::string seeded(const std::string& name) {
  return std::filesystem::path(executable()).parent_path() / "faults" / (name + ".so");
}

std::string with_case(const std::string& keys, const std::string& more = "") {
  return "format = 1\ncases = [\"softmax_attention " + keys + "\"]\n" + more;
}

class Regress : public testing::Test {
 protected:
  Ran run(const std::string& text, const std::string& kernel = "flash") {
    return attncheck(
        {"regress", scratch.write("mine.toml", text), "--device", "host", "--kernel", kernel});
  }

  Scratch scratch;
};

using Harness = Regress;

// ggml-org/llama.cpp 7061: a back end without the operator passed, although nothing ran.
TEST_F(Harness, AKernelThatRanNothingDoesNotPass) {
  const Ran regress = run(with_case("tq=4 d=16 dtype=fp32"));
  EXPECT_EQ(regress.status, 3) << regress;
  EXPECT_THAT(regress.out, ContainsRegex("NOT CHECKED +mine +0 of 1 cases passed; 1 not run"));
  EXPECT_EQ(attncheck({"verify", "flash", "--device", "host", "--dtype", "fp32"}).status, 3);
}

// fla-org/flash-linear-attention 32: without the fast kernels a slow path ran, with no warning.
TEST_F(Harness, NoOtherDeviceStandsInForTheOneThatWasAskedFor) {
  const Ran ran = shell("CUDA_VISIBLE_DEVICES= attncheck regress --kernel flash --device cuda");
  EXPECT_EQ(ran.status, 3) << ran;
  EXPECT_THAT(ran.out, Not(HasSubstr("PASS")));
}

// The same report: a mismatch of shapes surfaced far from its cause.
TEST_F(Harness, ShapesThatDoNotFitAreNamedBeforeAnythingRuns) {
  const Ran ran = run(with_case("hq=6 hkv=4 tq=4 d=16"));
  EXPECT_EQ(ran.status, 2);
  EXPECT_THAT(ran.err, HasSubstr("mine.toml:2: hq=6 is not a multiple of hkv=4"));
  EXPECT_EQ(ran.out, "");
}

TEST_F(Regress, ARefusalFailsWhereSupportIsDemanded) {
  const std::string text = with_case("tq=4 d=300", "[demands]\nsupport = true\n");
  const Ran ran = run(text);
  EXPECT_EQ(ran.status, 1) << ran;
  EXPECT_THAT(ran.out, HasSubstr("must be supported: head dims end at 256"));
  EXPECT_EQ(run(text, "plain").status, 0);
}

TEST_F(Regress, ADemandBindsANamedKernelThatDoesNotPromiseIt) {
  const Ran named = attncheck(
      {"regress", "flash-attention-3090-dq-reruns", "--device", "host", "--kernel", "flash"});
  EXPECT_EQ(named.status, 1) << named;
  EXPECT_THAT(named.out,
              HasSubstr("attncheck regress flash-attention-3090-dq-reruns --kernel flash"));
  const Ran bundled = attncheck({"regress", "flash-attention-3090-dq-reruns", "--device", "host"});
  EXPECT_EQ(bundled.status, 0) << bundled;
  EXPECT_THAT(bundled.out, HasSubstr("PASS flash_deterministic  host"));
  EXPECT_THAT(bundled.out, testing::Not(HasSubstr("flash  host")));
}

TEST_F(Regress, AWeakCaseIsEvidenceOnlyOfFiniteness) {
  const std::string keys = "tq=4 tk=8 d=64 dtype=bf16 grad=none inputs=constant gain=133120";
  const std::string finite = with_case(keys, "[demands]\nfinite = [\"o\"]\n");
  EXPECT_EQ(run(with_case(keys)).status, 3);
  EXPECT_EQ(run(finite).status, 0);
  EXPECT_EQ(run(finite, seeded("fused_scale_and_subtract")).status, 1);
}

TEST_F(Regress, AnOverflowThatThePassRuleAllowsStillFailsADemandOfFiniteness) {
  const std::string keys = "tq=64 tk=1 d=16 dtype=fp16 do.gain=30000";
  EXPECT_EQ(run(with_case(keys)).status, 0);
  EXPECT_EQ(run(with_case(keys, "[demands]\nfinite = [\"dv\"]\n")).status, 1);
}

TEST_F(Regress, ANamedRegressionThatDidNotRunIsNotHiddenByOneThatPassed) {
  const Ran ran =
      attncheck({"regress", "triton-4541-backward-mask", "--device", "host", "--kernel", "flash",
                 scratch.write("fp32.toml", with_case("tq=4 d=16 dtype=fp32"))});
  EXPECT_EQ(ran.status, 3) << ran;
}

TEST_F(Regress, TimeIsHeldAgainstTheFilesPeerOnlyOnTheSameDevice) {
  // On the host executor too, plain takes several times as long as flash.
  const std::string text = with_case("tq=128 d=32 grad=none", "[demands]\ntime_ratio = 1\n");
  EXPECT_EQ(run(text + "peer = 'plain'\n", "flash").status, 0);
  const Ran slow = run(text + "peer = 'flash'\n", "plain");
  EXPECT_EQ(slow.status, 1) << slow;
  EXPECT_THAT(slow.out, HasSubstr("slowdown against flash"));
  EXPECT_THAT(slow.out, HasSubstr("FAIL plain  cost"));
  EXPECT_THAT(attncheck({"regress", "llama-cpp-7061-one-row-slowdown", "--device", "host"}).out,
              testing::StartsWith("NOT CHECKED llama-cpp-7061-one-row-slowdown: "));
  EXPECT_EQ(run(text + "peer = 'plain'\n", seeded("control_decode_fp16")).status, 3);
}

TEST_F(Regress, AFolderIsRunAndItsResultsAreStored) {
  scratch.write("a.toml", with_case("tq=2 tk=5 d=16 dtype=fp16"));
  scratch.write("b.toml", with_case("tq=20 d=16 dtype=fp16"));
  const Ran ran = attncheck({"regress", scratch / "", "--out", scratch / "out", "--kernel",
                             seeded("few_rows_in_wrong_order")});
  EXPECT_EQ(ran.status, 1) << ran;
  EXPECT_THAT(ran.out, HasSubstr("1 passed, 1 failed, 0 not checked"));
  EXPECT_THAT(read_file(scratch / "out/results.jsonl"), HasSubstr("tq=20 d=16"));
  EXPECT_THAT(read_file(scratch / "out/run.json"), HasSubstr("\"verdict\": \"fail\""));
}

TEST_F(Regress, TheBundledFilesTravelWithTheExecutable) {
  std::filesystem::copy_file(executable(), scratch / "attncheck");
  const Ran ran = shell("cd " + shell_quote(scratch / "") + " && ./attncheck regress --list");
  EXPECT_EQ(ran.status, 0) << ran;
  EXPECT_EQ(ran.out, attncheck({"regress", "--list", source_dir() / "regressions"}).out);
  EXPECT_THAT(ran.out, HasSubstr("torch 2.11.0+cu130"));
}

TEST_F(Regress, AFileSavedOnWindowsReadsLikeACleanOne) {
  const Ran ran = run(
      "\xEF\xBB\xBF\r\nformat = 1\r\n\r\ncases = [\r\n 'softmax_attention tq=4 d=16',\r\n]\r\n");
  EXPECT_EQ(ran.status, 0) << ran;
}

TEST_F(Regress, ABrokenFileGetsItsLineAndCauseNamed) {
  const std::string keys = "tq=4 d=16";
  const std::vector<std::pair<std::string, std::string>> files{
      {"", ":1: .*format = 1"},
      {"format = 2\nnew_key = 1\n", ":1: format 2 needs a newer attncheck"},
      {"format = 1\n", ":1: cases must hold"},
      {"format = 1\ncases = 'x'\n", ":2: cases must be a list"},
      {"format = 1\n\ncases = [\n", ":3: "},
      {with_case(keys, "proprety = 'layout'\n"), ":3: .*property"},
      {with_case(keys, "property = 'layuot'\n"), ":3: .*layout"},
      {with_case(keys + " grad=none", "tensors = ['dq']\n"), ":3: dq is no output or gradient"},
      {with_case(keys, "[demands]\ntime_ratio = 0.1\n"), ":4: time_ratio must be a number from 1"},
      {with_case(keys, "[demands]\npeer = 'plain'\n"), ":4: a peer needs a time_ratio"},
      {with_case(keys, "[demands]\nsupport = 'yes'\n"), ":4: support must be true or false"},
      {with_case(keys, "[demands]\ndeterministic = ['dq']\n"), ":4: only property = .determinism"}};
  for (const auto& [text, message] : files) {
    const Ran ran = run(text);
    EXPECT_EQ(ran.status, 2) << text;
    EXPECT_THAT(ran.err, ContainsRegex("mine.toml" + message));
  }
}

TEST_F(Regress, ASavedFailureKeepsItsPromiseAndIsNeverOverwritten) {
  Kernel kernel = find_kernels({seeded("dq_added_in_any_order"), executable()}).at(0);
  kernel.name = "a \"name\"\n[demands] \\ \xff";
  const Setting setting{.kernel = kernel};
  const Failure failure{
      .result = replay(setting, find_property("determinism"),
                       parse_case("softmax_attention tq=513 d=32 inputs=negative gain=2"))};
  ASSERT_EQ(failure.result.outcome, Outcome::fail);
  const std::string path = new_regression_path(scratch / "new/saved.toml");
  save_regression(path, setting, failure);
  const auto status = [&](const std::string& name) {
    return attncheck({"regress", path, "--device", "host", "--kernel", name}).status;
  };
  EXPECT_EQ(status("flash"), 1);
  EXPECT_EQ(status("flash_deterministic"), 0);

  scratch.write("new/saved.toml", "mine");
  EXPECT_THROW(new_regression_path(path), UsageError);
  EXPECT_THROW(save_regression(path, setting, failure), UsageError);
  EXPECT_EQ(read_file(path), "mine");
}

TEST_F(Regress, ReproSavesAFailureThatRegressThenRuns) {
  const std::string kernel = " --device host --kernel " + shell_quote(seeded("dk_not_scaled"));
  const std::string here = "cd " + shell_quote(scratch / "") + " && attncheck ";
  EXPECT_EQ(
      shell(here + "repro 'softmax_attention tq=9 d=16 dtype=fp16' --save mine" + kernel).status,
      1);
  EXPECT_EQ(shell(here + "regress regressions/mine.toml" + kernel).status, 1);
  EXPECT_EQ(shell(here + "regress regressions/mine.toml --device host --kernel flash").status, 0);
}

}  // namespace
}  // namespace attncheck::test
