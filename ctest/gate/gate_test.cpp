// attncheck gate, as a project's CI meets it.
#include "ctest/report/adjustable.hpp"

namespace attncheck::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const std::string kGate =
    " attncheck gate --baseline base.toml --property accuracy --cases 10 --shrink-time 1s ";
const std::string kKnown = R"(
[[known]]  # since the rewrite
where = "tq>16"
symptom = "out_of_bound"
reason = "the last row is doubled"
)";

class Gate : public WithAdjustableKernel {
 protected:
  void SetUp() override { expect(0, kGate + "k.so --update"); }
  void append(const std::string& text) { scratch.write("base.toml", read("base.toml") + text); }
};

TEST_F(Gate, PassesAnUnchangedKernelAndAnUpdateChangesNothing) {
  EXPECT_THAT(expect(0, kGate + "--seed 5"), HasSubstr("the errors of 48 cases were compared"));
  const std::string before = read("base.toml");
  expect(0, kGate + "./k.so && " + kGate + "--update --seed 9");
  EXPECT_EQ(read("base.toml"), before);
}

TEST_F(Gate, TurnsRedOnANewFailureThatOnlyTheBaselinesCasesReach) {
  EXPECT_THAT(expect(1, "WRONG=1" + kGate + "--where 'tq<=16'"), HasSubstr("FAIL k.so"));
}

TEST_F(Gate, TurnsRedOnANewFailureThatOnlyFreshCasesReach) {
  expect(0, "rm base.toml &&" + kGate + "k.so --update --where 'tq<=16'");
  EXPECT_THAT(expect(1, "WRONG=1" + kGate + "--where 'tq>16'"), HasSubstr("FAIL k.so"));
}

TEST_F(Gate, TurnsRedOnLostCoverage) {
  expect(0, "REFUSE='too long' attncheck verify k.so --property accuracy --cases 20");
  EXPECT_THAT(expect(1, "REFUSE='too long'" + kGate + "--out out"),
              AllOf(HasSubstr("lost coverage"), HasSubstr("is now unsupported (too long)")));
  EXPECT_THAT(read("out/junit.xml"), HasSubstr(R"(name="lost coverage"><failure)"));
  EXPECT_THAT(read("out/report.md"), AllOf(HasSubstr("attncheck FAILED"), HasSubstr("too long")));
  expect(1, "attncheck report out");
}

TEST_F(Gate, TurnsRedOnATensorThatIsNoLongerGiven) {
  EXPECT_THAT(expect(1, "sed -i 's/\", { o = /\", { lse = 1, o = /' base.toml &&" + kGate),
              HasSubstr("no longer gives lse"));
}

TEST_F(Gate, TurnsRedOnAKernelThatLeftItsPlugin) {
  expect(0, "rm base.toml && RENAMED=second" + kGate + "k.so --update");
  EXPECT_THAT(expect(1, "RENAMED=other" + kGate + "k.so"), HasSubstr("FAILED k.so:second"));
  expect(0, "export RENAMED=other;" + kGate + "k.so --update &&" + kGate + "k.so");
}

TEST_F(Gate, TurnsRedOnErrorThatGrewWithinTheBound) {
  const std::string said = expect(1, "SLOPPY=2" + kGate);
  EXPECT_THAT(said, AllOf(HasSubstr("error growth    o in fp32"), Not(HasSubstr(" failed"))));
  EXPECT_THAT(expect(0, "SLOPPY=2" + kGate + "--update"), HasSubstr("error growth"));
  expect(0, "SLOPPY=2" + kGate);
}

TEST_F(Gate, TurnsRedOnGrowthInAFewCasesAlone) {
  expect(0, "SLOPPY=2" + kGate + "--update");
  expect(0, "sed -i -E '/ b=2 hq=2 /s/o = [^ ]*/o = 1e-9/' base.toml");
  EXPECT_THAT(expect(1, "SLOPPY=2" + kGate),
              AllOf(HasSubstr("from 1e-09 to"), Not(HasSubstr("median"))));
}

TEST_F(Gate, RerunNoiseIsNoGrowthAndDoesNotHideIt) {
  expect(0, "MOODY=1 SLOPPY=1" + kGate + "--update");
  for (const char* schedule : {"1", "2", "3", "4", "5"})
    expect(0, "MOODY=1 SLOPPY=1" + kGate + "--schedule " + schedule);
  EXPECT_THAT(expect(1, "SLOPPY=7" + kGate), HasSubstr("error growth"));
}

TEST_F(Gate, ABaselineFromAnotherDeviceIsNeitherAnAlarmNorAPass) {
  expect(0, "sed -i '/^device_name/s/CPU/another machine/' base.toml");
  EXPECT_THAT(
      expect(3, "SLOPPY=2" + kGate),
      AllOf(HasSubstr("another machine"), HasSubstr("not compared"), Not(HasSubstr("growth"))));
  expect(1, "WRONG=1" + kGate + "--where 'tq<=16'");
  const std::string theirs = read("base.toml");
  expect(0, kGate + "--update &&" + kGate);
  EXPECT_THAT(read("base.toml"), testing::StartsWith(theirs));
  EXPECT_THAT(expect(3, "cp k.so new.so &&" + kGate + "new.so"), HasSubstr("no record"));
}

TEST_F(Gate, NamesTheVersionsThatChanged) {
  EXPECT_THAT(
      expect(0, R"(sed -i 's/versions = {}/versions = { torch = "2.1" }/' base.toml &&)" + kGate),
      HasSubstr("torch 2.1"));
}

TEST_F(Gate, AFailingRunIsNotRecorded) {
  const std::string before = read("base.toml");
  EXPECT_THAT(expect(1, "WRONG=1" + kGate + "--update"), HasSubstr("NOT updated"));
  EXPECT_EQ(read("base.toml"), before);
}

TEST_F(Gate, AnUpdateKeepsCommentsTheModeAndALink) {
  expect(0,
         R"(sed -i -e 's/^.*kernel..$/& # mine/; s/^name.*/&  # "quoted"/; s/^noise.*/& # calm/')"
         R"( -e '15s/$/ # issue #7/; 16i # above' -e '$s/$/ # end/' base.toml)");
  const std::string before = read("base.toml");
  expect(0, "mkdir real && mv base.toml real && ln -s real/base.toml && chmod 640 real/base.toml");
  expect(0, kGate + "--update");
  EXPECT_EQ(read("base.toml"), before);
  expect(0, "SLOPPY=2" + kGate + "--update");
  EXPECT_NE(read("base.toml"), before);
  for (const char* kept : {"]] # mine\n", "\"k.so\"  # \"quoted\"\n", "} # calm\n",
                           "}], # issue #7\n# above\n  [", "\n] # end\n"})
    EXPECT_THAT(read("base.toml"), HasSubstr(kept));
  EXPECT_EQ(expect(0, "test -L base.toml && stat -c %a real/* && ls -A real"), "640\nbase.toml\n");
}

TEST_F(Gate, ACommentOutlivesItsCase) {
  expect(0, R"(sed -i -E 's/^  \[.*/& # case/' base.toml)");
  EXPECT_THAT(expect(0, "REFUSE=no" + kGate + "--update"), HasSubstr("lost coverage"));
  EXPECT_THAT(read("base.toml"), HasSubstr("\n# case\n[[kernel]]"));
  EXPECT_EQ(expect(0, "grep -c '# case' base.toml"), "48\n");
}

TEST_F(Gate, UpdatesAtOnceKeepEveryTable) {
  // First beside the table that is there, and then in a file that does not exist yet.
  for (const std::string tables : {"5\n", "4\n"}) {
    expect(0, "for k in a b c d; do cp k.so $k.so;" + kGate + "$k.so --update & done; wait");
    EXPECT_EQ(expect(0, "grep -c '^name' base.toml && rm base.toml"), tables);
  }
  EXPECT_EQ(expect(0, "ls -A | xargs"), "a.so b.so c.so d.so k.so\n");
}

TEST_F(Gate, AKnownFailureIsKeptAndReportedWhenItPasses) {
  append(kKnown);
  EXPECT_THAT(expect(0, "WRONG=1" + kGate + "--out out"), HasSubstr("still fails"));
  EXPECT_THAT(read("out/results.jsonl"), HasSubstr(R"("outcome":"known")"));
  expect(0, "sed -i '/^passed/a # a note' base.toml && WRONG=1" + kGate + "--update");
  EXPECT_THAT(read("base.toml"), AllOf(HasSubstr(kKnown), HasSubstr("# a note\n")));
  EXPECT_THAT(
      expect(0, kGate + "--where 'tq<=16'"),
      AllOf(HasSubstr("now passes"), HasSubstr("remove it"), HasSubstr("was a known failure")));
}

TEST_F(Gate, AKnownFailureExcusesNothingElse) {
  const std::string clean = read("base.toml");
  append(kKnown);
  expect(1, "ERROR=broken" + kGate + "--where 'tq>16'");
  for (const char* narrower :
       {"tensor = \"dq\"\n", "device = \"cuda\"\n", "kernel = \"flash\"\n"}) {
    scratch.write("base.toml", clean + kKnown + narrower);
    expect(1, "WRONG=1" + kGate);
  }
  scratch.write("base.toml", clean + kKnown);
  expect(1, "sed -i 's/tq>16/tq>16 b=1/' base.toml && WRONG=1" + kGate);
}

TEST_F(Gate, ReadsAFileAsWindowsSavesItAndNamesTheLineOfAMistake) {
  expect(0,
         R"(cp base.toml clean; { printf '\357\273\277'; sed 's/$/\r\n\r/' clean; } > base.toml;)" +
             kGate + "&&" + kGate + "--update &&" + kGate);
  for (const char* edit : {"s/tq=/tz=/", "s/accuracy/acuracy/", "s/o = /o = -/", "s/, {/ {/"}) {
    EXPECT_THAT(
        expect(2, "sed '15" + std::string(edit) + "' clean > base.toml;" + kGate + "--update"),
        HasSubstr("base.toml:15: "));
  }
  EXPECT_THAT(expect(2, "sed 's/format = 1/format = 2/' clean > base.toml;" + kGate),
              HasSubstr("format 2"));
  scratch.write("base.toml", "format = 1\n" + kKnown + "tensr = \"o\"\n");
  EXPECT_THAT(expect(2, kGate + "k.so"),
              HasSubstr("base.toml:7: unknown key 'tensr'; did you mean"));
  scratch.write("base.toml", "format = 1\n" + kKnown + "tensor = \"out\"\n");
  EXPECT_THAT(expect(2, kGate + "k.so"), HasSubstr("base.toml:3: unknown tensor"));
  EXPECT_THAT(expect(2, "rm base.toml;" + kGate), HasSubstr("--update makes it"));
}

}  // namespace
}  // namespace attncheck::test
