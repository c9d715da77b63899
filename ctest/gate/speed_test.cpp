// The gate on time and memory: its rule on made-up timings, and the command on real ones.
#include <random>

#include "cli/gate/cost_comparison.hpp"
#include "ctest/report/adjustable.hpp"

namespace attncheck::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// The seconds that a round takes, given its measurement's number and whose it is.
using Machine = std::function<double(int, bool)>;

Verdict verdict_on(const Machine& machine) {
  int measurement = 0;
  const auto start = [&]() -> Timer {
    return [&, number = measurement++](bool of_peer) {
      return Measurement{.forward = Timing{.seconds = {machine(number, of_peer)}, .peak_bytes = 1}};
    };
  };
  const CostComparison costs = decide_costs(start, {});
  return !costs.alarms.empty() ? Verdict::failed
         : costs.gap().empty() ? Verdict::passed
                               : Verdict::unchecked;
}

// Of 200 gates, where each round takes up to `noise` longer than it should.
std::map<Verdict, int> verdicts(double seconds, double noise) {
  std::mt19937 random(1);
  std::map<Verdict, int> counts;
  for (int i = 0; i < 200; ++i) {
    ++counts[verdict_on([&](int, bool of_peer) {
      return (of_peer ? 70e-6 : seconds) * (1 + noise * double(random()) * 0x1p-32);
    })];
  }
  return counts;
}

TEST(CostComparison, ModerateNoiseHidesNeitherAPassNorASlowdown) {
  EXPECT_EQ(verdicts(70e-6, 0.2)[Verdict::passed], 200);
  EXPECT_EQ(verdicts(92e-6, 0.2)[Verdict::failed], 200);
}

TEST(CostComparison, GreatNoiseGivesNoVerdictRatherThanAWrongOne) {
  auto equal = verdicts(70e-6, 3);
  EXPECT_EQ(equal[Verdict::failed], 0);
  EXPECT_GT(equal[Verdict::unchecked], 50);
  EXPECT_LE(verdicts(92e-6, 3)[Verdict::passed], 4);
}

TEST(CostComparison, ASlowdownMustShowInTwoMeasurements) {
  const auto slow_in = [](const std::set<int>& numbers) {
    return verdict_on(
        [&](int number, bool of_peer) { return !of_peer && numbers.contains(number) ? 2 : 1; });
  };
  EXPECT_EQ(slow_in({0}), Verdict::passed);
  EXPECT_EQ(slow_in({0, 1}), Verdict::failed);
  EXPECT_EQ(slow_in({0, 2}), Verdict::failed);
}

TEST(CostComparison, AMachineThatSlowsDownSteadilyBlamesNeither) {
  double seconds = 1;
  EXPECT_NE(verdict_on([&](int, bool) { return seconds *= 1.3; }), Verdict::failed);
  EXPECT_NE(verdict_on([&](int, bool) { return seconds /= 1.3; }), Verdict::failed);
}

class SpeedGate : public WithAdjustableKernel {
 protected:
  SpeedGate() {
    expect(0, "cp " + shell_quote(COSTLY_PLUGINS) + "/row_*.so . && cp row_70us.so old.so");
  }

  std::string gate(int status, const std::string& words, const std::string& environment = "") {
    return expect(status, environment + " attncheck gate --cases 4 --property accuracy " +
                              "--where 'tq>=2 inputs=normal' --shrink-time 0 " + words);
  }
};

const std::string kOneRow = " --timed-case 'softmax_attention tq=1 tk=8 d=8 dtype=fp32 grad=none'";
const std::string kManyRows = " --timed-case 'tq=20 d=8 dtype=fp32 grad=none'";

TEST_F(SpeedGate, SeventyMicrosecondsBecomingNinetyTwoFailsByDefault) {
  EXPECT_THAT(gate(1, "row_92us.so --previous old.so --out a"),
              ContainsRegex("slowdown +softmax_attention[^\n]* tq=1 [^\n]*\n +forward 7.*-> 9"));
  EXPECT_THAT(read("a/junit.xml"), HasSubstr(R"(name="slowdown"><failure)"));
  EXPECT_THAT(read("a/report.md"), AllOf(HasSubstr("| `old.so` | 7"), HasSubstr("FAILED")));
  EXPECT_THAT(gate(0, "row_70us.so --previous old.so"), HasSubstr("+10% is allowed"));
  EXPECT_THAT(gate(0, "row_70us.so --previous row_92us.so" + kOneRow), HasSubstr(" 4 passed"));
  gate(0, "row_92us.so --previous old.so --max-slowdown 60%" + kOneRow);
}

TEST_F(SpeedGate, GrownMemoryAndALostCaseFail) {
  EXPECT_THAT(gate(1, "row_hungry.so --previous old.so" + kOneRow),
              ContainsRegex("memory growth.*forward peak [^\n]* -> 4.0. MiB"));
  EXPECT_THAT(
      gate(1, "row_too_large.so --previous old.so --threads 1" + kOneRow, "ulimit -v 4000000 &&"),
      HasSubstr("it is now out of memory"));
  EXPECT_THAT(gate(1, "row_refused.so --previous old.so"), HasSubstr("it is now unsupported"));
}

TEST_F(SpeedGate, AWrongKernelIsNotTimed) {
  const std::string said = gate(1, "k.so --previous old.so --where 'tq<=8'" + kManyRows, "WRONG=1");
  EXPECT_THAT(said, AllOf(HasSubstr("attncheck repro"), Not(HasSubstr("is allowed"))));
}

TEST_F(SpeedGate, AComparisonThatDidNotTakePlaceIsNoPass) {
  EXPECT_THAT(gate(3, "old.so --previous row_refused.so --out a" + kOneRow + kManyRows),
              HasSubstr("row_refused.so was not timed: unsupported"));
  expect(3, "attncheck report a");
  EXPECT_THAT(gate(3, "old.so --previous recurrent_gla"), HasSubstr("computes gla"));
  expect(0, "echo text > broken.so");
  EXPECT_THAT(gate(3, "old.so --previous broken.so"), HasSubstr("does not load"));
}

TEST_F(SpeedGate, BundledKernelsAreTimedAgainstAnotherExecutable) {
  std::filesystem::copy_file(executable(), scratch / "older");
  EXPECT_THAT(gate(0, "plain --device host --previous older --max-slowdown 100% --out a" + kOneRow),
              HasSubstr("+100% is allowed"));
  EXPECT_THAT(read("a/measurements.jsonl"), HasSubstr(R"("peer":"plain of older")"));
}

TEST_F(SpeedGate, AnotherExecutableIsKnownOnlyByItsBenchAndItsResultFiles) {
  // It edits what `bench` wrote, and has no other subcommand.
  scratch.write("older", R"(#!/bin/sh
[ "$1" = bench ] || exit 2
attncheck "$@"
for word; do case $word in --out=*) sed -i "$EDIT" "${word#--out=}"/*.json*;; esac; done
)");
  expect(0, "chmod +x older && mkdir tmp");
  const std::string words = "plain --device host --previous older";
  EXPECT_THAT(gate(1, words + kOneRow, R"(TMPDIR=tmp EDIT='s/"seconds":\[[^]]*/"seconds":[1e-7/')"),
              ContainsRegex("slowdown .*forward 0.100 us -> "));
  EXPECT_EQ(expect(0, "ls -A tmp"), "");
  // The default cases are those of the old domain. It refuses them, which ends the test early.
  EXPECT_THAT(
      gate(3, words,
           R"(EDIT='s/"domain": "[^"]*/"domain": "tq=1 tk<=4 d<=8/; s/"timed"/"unsupported"/')"),
      AllOf(HasSubstr("tq=1 tk=4 d=8"), HasSubstr("plain of older was not timed")));
  scratch.write("older", "#!/bin/sh\necho unknown kernel >&2\nexit 2\n");
  EXPECT_THAT(gate(3, words), HasSubstr("its `bench` exited with status 2: unknown kernel"));
  // A gate that is killed leaves no temporary folder.
  scratch.write("older", "#!/bin/sh\nsleep 1\nls tmp > seen\nkill -9 $PPID\n");
  expect(0, "! TMPDIR=tmp attncheck gate " + words + " && test -s seen && " +
                "for i in $(seq 600); do rmdir tmp && break; sleep 0.1; done && test ! -e tmp");
}

TEST_F(SpeedGate, BadUsageIsNamedBeforeAnythingRuns) {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"k.so --previous gone.so", "no such file"},
      {"k.so --previous flsh", "did you mean 'flash'"},
      {"k.so --previous old.so:nope", "unknown kernel 'nope'"},
      {"k.so --previous ./k.so", "this very build"},
      {"k.so row_70us.so --previous old.so", "one by one"},
      {"k.so --previous " + shell_quote(executable()), "only for bundled kernels"},
      {"k.so --previous old.so --max-slowdown 0.1", "as in 10%"},
      {"k.so --previous old.so --timed-case 'gla t=8 d=8'", "no gated kernel computes it"},
      {"k.so --baseline new.toml --update --max-slowdown 5%", "--previous"}};
  for (const auto& [words, message] : mistakes) EXPECT_THAT(gate(2, words), HasSubstr(message));
}

}  // namespace
}  // namespace attncheck::test
