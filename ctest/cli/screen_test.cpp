// What a user reads: the verdict's screen, a fault in words, and the progress line.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"
#include "runner/results/declaration.hpp"
#include "runner/results/fault_words.hpp"
#include "runner/results/traceback.hpp"

namespace attncheck::test {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

std::string in_words(const Finding& finding, const std::string& trigger) {
  return describe_fault(
      {.result = {.c = parse_case("softmax_attention tq=4 d=8"), .findings = {finding}},
       .trigger = trigger});
}

TEST(FaultWords, GiveTheSymptomTheTensorAndEveryCondition) {
  EXPECT_EQ(in_words({Symptom::out_of_bound, "dk"}, "hkv!=hq hq>=2 causal!=none grad!=none"),
            "dk is wrong with GQA and a causal mask");
  EXPECT_EQ(in_words({Symptom::out_of_bound, "o"}, "hkv!=hq hq>=8 grad!=none"),
            "o is wrong with GQA and gradients, when hq>=8");
  EXPECT_EQ(in_words({Symptom::not_finite, "o"}, "tk%64!=0 tk>=65 dtype=fp16,bf16"),
            "o has NaN or Inf in fp16 or bf16, when tk is not a multiple of 64 and tk>=65");
  EXPECT_EQ(in_words({Symptom::input_changed, "k"}, "always"),
            "it overwrites its input k, whatever the sizes and options");
  EXPECT_EQ(describe_fault({.result = {.findings = {{Symptom::input_changed, "k"},
                                                    {Symptom::out_of_bound, "o"}}}}),
            "it overwrites its input k; also, o is wrong");
  EXPECT_EQ(in_words({Symptom::unwritten, "o"}, ""), "part of o is never written");
}

TEST(FaultWords, KeepATracebacksLastOwnFramesAndItsMessage) {
  const auto frame = [](const std::string& file) {
    return "  File \"" + file + "\", line 1, in f\n    g()\n";
  };
  const std::string own =
      frame("/lib/python3.12/site-packages/fla/ops.py") + frame("/home/me/torch/kernel.py");
  const std::string traceback = "in the backward pass:\n" + frame("/home/me/outer.py") + own +
                                frame("/lib/python3.12/site-packages/triton/jit.py") +
                                frame("/lib/python3.12/ast.py") + "KeyError: 64\n  in a table";
  EXPECT_THAT(abridged(traceback), testing::StartsWith("in the backward pass:\n" + own +
                                                       "KeyError: 64\n  in a table\n(abridged"));
  EXPECT_EQ(abridged(own + "KeyError: 64"), own + "KeyError: 64");
  EXPECT_EQ(
      abridged("1\n2\n3\n4\n5\n6\n7\n8\n9\nthe cause").find("1\n2\n3\n4\n...\n7\n8\n9\nthe c"), 0);
  EXPECT_EQ(in_words({.symptom = Symptom::error, .message = traceback}, "b=0"),
            "it ends in an error with an empty batch: KeyError: 64");
  EXPECT_EQ(in_one_line("a±b", 2), "a...");
  EXPECT_EQ(in_one_line("CompilationError: at 9:4:\n  x = dot(q, k)\n      ^\nmixed dtypes", 99),
            "CompilationError: at 9:4: mixed dtypes");
}

TEST(FaultWords, NameTheSignalOfACrashAndKeepItsInnermostFrames) {
  const std::string lead = "killed by signal 8; it printed:\nStack (most recent call first):\n";
  const std::string own = "  File \"a.py\", line 1 in f\n  File \"b.py\", line 1 in g\n";
  const std::string said = lead + own +
                           "  File \"c.py\", line 1 in h\n"
                           "  File \"/x/attncheck/_worker/server.py\", line 1 in answer\n"
                           "Extension modules: numpy";
  EXPECT_THAT(abridged(said), testing::StartsWith(lead + own + "(abridged"));
  EXPECT_EQ(in_words({.symptom = Symptom::crash, .message = said}, "b=0"),
            "it crashes with an empty batch: killed by signal 8");
}

TEST(Declaration, HasTheFormThatSuitsTheKernel) {
  const Signature& signature = find_operator("softmax_attention").signature;
  Kernel kernel{.name = "k.so",
                .domain = parse_where(signature, "causal=none d<=64"),
                .expressible = parse_where(signature, "causal=none"),
                .learned = {"layout=bhtd", "lse_base=2"}};
  EXPECT_THAT(undeclared_gap(kernel, true),
              EndsWith("\n  .layout = \"bhtd\", .conventions = \"lse_base=2\","));
  kernel.is_function = true;
  kernel.name = "library.ops:attention";
  EXPECT_THAT(undeclared_gap(kernel, true),
              EndsWith("\n  --declare layout=bhtd --declare lse_base=2 --declare domain='d<=64'"));
  kernel.name = "my.py:attention";
  EXPECT_THAT(undeclared_gap(kernel, false),
              EndsWith("\n  @attncheck.declare(layout=\"bhtd\", lse_base=2)"));
}

class Screen : public testing::Test {
 protected:
  Ran run(const std::string& command) {
    return shell("cd " + shell_quote(scratch / "") + " && " + command);
  }

  // Of each failure in the report of these folders.
  std::vector<std::string> reported(const std::string& folders, const char* key) {
    const json report = json::parse(run("attncheck report --format json " + folders).out);
    std::vector<std::string> values;
    for (const json& line : report.at("kernels").at(0).at("failures"))
      values.push_back(line.at("failure").at(key));
    return values;
  }

  static std::string verify(const std::string& kernel) {
    return "attncheck verify " + shell_quote(BROKEN_KERNELS ":" + kernel) + " ";
  }

  const std::string four_faults =
      verify("four_faults") +
      "--property accuracy,layout --where 'b<=3 hq<=4 tq<=40 tk<=40 d<=32 dv<=32' --cases 300 "
      "--shrink-time 10m --no-probe ";
  Scratch scratch;
};

TEST_F(Screen, ListsTheFaultsByRankAsEveryReportDoes) {
  const Ran ran = run(four_faults + "--out a");
  ASSERT_EQ(ran.status, 1) << ran;
  const std::string screen = ran.out.substr(ran.out.rfind("FAILED"));
  EXPECT_THAT(screen, ContainsRegex("\n  ordinary cases  fault 1: dk is wrong when b>=3\n"
                                    " +fault 2: o is wrong with a top-left causal mask and GQA"
                                    ", when tq>=21\n"
                                    "  edge cases      fault 3: [^\n]* a scale of 0 or less\n"
                                    " +fault 4: it crashes with rows that are not 16-byte"));
  EXPECT_THAT(screen, AllOf(HasSubstr("behind faults 1, 2, 3 and 4"), Not(HasSubstr("share of"))));
  EXPECT_LE(split(screen, "\n").size(), 24);
  EXPECT_THAT(ran.out, ContainsRegex("\n  fault 3 [^\n]*\n  trigger +scale<=0\n"));
  EXPECT_LT(ran.out.find("fails: it crashes"), ran.out.find("FAIL "));

  EXPECT_THAT(reported("a", "rank"),
              ElementsAre("silent", "silent", "silent_at_edge", "loud_at_edge"));
  EXPECT_THAT(run("attncheck report a").out, HasSubstr("share of bound"));
  for (const std::string file : {"report.md", "junit.xml", "report.html"}) {
    EXPECT_THAT(read_file(scratch / ("a/" + file)),
                ContainsRegex("dk is wrong.*and GQA.*scale of 0.*it crashes"))
        << file;
  }
  const json phases = json::parse(read_file(scratch / "a/run.json")).at("phases");
  for (const char* phase : {"loading", "checking", "shrinking", "explaining"})
    EXPECT_TRUE(phases.contains(phase)) << phase;
}

// Two of them are wrong values in o, and each shard meets them in its own order.
TEST_F(Screen, ShardsKeepFaultsApartThatHaveOneSymptom) {
  for (const std::string i : {"1", "2"})
    ASSERT_EQ(run(four_faults + "--shard " + i + "/2 --out s" + i).status, 1);
  EXPECT_THAT(reported("s2 s1", "trigger"),
              testing::UnorderedElementsAre("b>=3 grad!=none", "causal=top_left hkv!=hq tq>=21",
                                            "scale<=0", "aligned=0"));
  EXPECT_THAT(reported("s2 s1", "rank"),
              ElementsAre("silent", "silent", "silent_at_edge", "loud_at_edge"));
}

TEST_F(Screen, AReportSaysThatItsRunEndedEarly) {
  const auto early = HasSubstr("incomplete      the run ended after");
  EXPECT_THAT(run(verify("drops_last_key") + "--max-failures 1 --shrink-time 0 --out a").out,
              early);
  EXPECT_THAT(run("attncheck report a").out, early);
}

TEST_F(Screen, VerboseAddsTheTables) {
  EXPECT_THAT(run("attncheck verify plain --device host --cases 2 --where 'tq<9 tk<9' -v").out,
              AllOf(HasSubstr("\n  accuracy "), HasSubstr("share of bound")));
}

TEST_F(Screen, ProgressShowsWhileACallBlocks) {
  const std::string hangs =
      verify("hangs") +
      "--no-probe --cases 1 --property accuracy --timeout 2s --max-failures 1 "
      "--shrink-time 0 --where 'b=1 hq=1 tq=8 tk=40 d=16' ";
  const std::string both = "{ " + hangs + "--quiet 2> quiet & } && { script -qc " +
                           shell_quote(hangs) + " /dev/null > terminal & } && " + hangs + "; wait";
  EXPECT_THAT(run(both).err,
              AllOf(ContainsRegex("progress: [0-9]+ s, [^\n]*checking"), Not(HasSubstr("\r"))));
  EXPECT_EQ(read_file(scratch / "quiet"), "");
  EXPECT_THAT(read_file(scratch / "terminal"),
              AllOf(ContainsRegex("\r\\[ +\\] [0-9]+ s, checking"), Not(HasSubstr("progress:"))));
}

}  // namespace
}  // namespace attncheck::test
