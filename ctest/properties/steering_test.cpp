// Triggers, and runs that go on past a fault.
#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>

#include "ctest/support/command.hpp"
#include "harness/variants.hpp"
#include "properties/generate/shrink.hpp"
#include "runner/diagnose/causes.hpp"
#include "runner/diagnose/edges.hpp"
#include "runner/diagnose/trigger.hpp"
#include "runner/find_kernels.hpp"
#include "runner/runner.hpp"
#include "runner/schedule/known_faults.hpp"

namespace attncheck::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// The trigger that is found for a fault which shows just where `planted` holds.
std::string found_for(const std::string& planted, const std::string& found) {
  const Case c = parse_case("softmax_attention " + found);
  const Where where = parse_where(*c.signature, planted);
  EXPECT_TRUE(holds(where, c)) << planted;
  const Case smallest = shrink(c, [&](const Case& x) { return holds(where, x); });
  return to_string(find_trigger(
      smallest, [&](const Case& x) { return holds(where, x) ? Shows::yes : Shows::no; }));
}

TEST(Trigger, IsTheConditionThatWasPlanted) {
  const std::string busy =
      " b=3 hq=8 hkv=2 tq=77 tk=333 dtype=fp16 causal=top_left scale=-0.2 softcap=30 inputs=peaked";
  for (const char* planted :
       {"scale<=0", "causal!=none hkv!=hq", "causal=top_left", "tk>tq", "tk%64!=0 tk>=129",
        "softcap!=0 b>=2 grad!=none", "hq>=5", "dtype=fp16", "inputs=peaked", "d>=128"}) {
    EXPECT_EQ(found_for(planted, "d=128" + busy), planted);
  }
  EXPECT_EQ(found_for("", "d=32" + busy), "always");
  EXPECT_EQ(found_for("d%16!=0", "d=40" + busy), "d%16!=0");
  EXPECT_EQ(found_for("dv!=d", "d=32 dv=64" + busy), "dv!=d");
  EXPECT_EQ(found_for("dv>d", "d=1 dv=64" + busy), "dv>d");
  EXPECT_EQ(found_for("aligned=0", "d=32 q.offset=1 k.offset=8" + busy), "aligned=0");
  EXPECT_EQ(found_for("mixed=1", "d=32 v.dtype=bf16" + busy), "mixed=1");
  EXPECT_EQ(found_for("b=0", "b=0 tq=5 d=32"), "b=0");
  EXPECT_EQ(found_for("tq=1", "tq=1 tk=70 d=32"), "tq=1");
}

TEST(Trigger, NamesAKeyThatTheKernelTakesOnlyWithAnother) {
  const Case c = parse_case("softmax_attention tq=1 d=32 window_left=2 window_right=2");
  const auto shows = [](const Case& x) {
    if (x.text("window_left") != x.text("window_right")) return Shows::refused;
    return x.text("window_left") == "-1" ? Shows::no : Shows::yes;
  };
  EXPECT_EQ(to_string(find_trigger(c, shows)), "window_left!=-1");
}

TEST(Shrinking, KeepsHeadsInGroupsAndAWindowOnBothSides) {
  const Case c = parse_case("softmax_attention hq=32 hkv=8 tq=1 d=16 window_left=2 window_right=2");
  const Where where = parse_where(*c.signature, "hkv!=hq hkv>=2 window_right=window_left");
  EXPECT_EQ(shrink(c, [&](const Case& x) { return holds(where, x); }).line(),
            parse_case("softmax_attention hq=4 hkv=2 tq=1 d=16").line());
}

TEST(Causes, DifferWhereOneTriggerHoldsForACaseThatPasses) {
  const auto failure = [](const std::string& keys, const char* trigger) {
    return Failure{.result = {.c = parse_case("softmax_attention tq=2 tk=1 d=16 " + keys),
                              .findings = {{.symptom = Symptom::not_finite, .tensor = "o"}}},
                   .trigger = trigger};
  };
  const Failure empty_row = failure("causal=bottom_right", "causal!=none tk<tq");
  Failure other = failure("causal=bottom_right alibi=standard", "alibi!=none");
  EXPECT_TRUE(have_one_cause(other, empty_row));
  other.passing = {"alibi=none"};
  EXPECT_FALSE(have_one_cause(other, empty_row));
}

TEST(Causes, AGuessedTriggerOfNanExplainsNoFiniteValues) {
  const auto result = [](Symptom symptom) {
    return Result{.c = parse_case("softmax_attention hq=3 tq=2 d=16 causal=top_left"),
                  .outcome = Outcome::fail,
                  .findings = {{.symptom = symptom, .tensor = "o"}}};
  };
  const Result nan = result(Symptom::not_finite);
  const Result wrong = result(Symptom::out_of_bound);
  KnownFaults known;
  known.add({.result = nan, .trigger = "hq>=2", .is_hurried = true}, nan);
  known.add({.result = nan, .trigger = "causal!=none", .is_hurried = true}, nan);
  EXPECT_EQ(known.ranked().at(0).trigger, "hq>=2");
  EXPECT_THAT(known.unexplained(nan).findings, testing::IsEmpty());
  EXPECT_EQ(known.unexplained(wrong).findings.size(), 1);
  EXPECT_FALSE(known.has_cause_of({.result = wrong, .trigger = "hq>=3"}));
}

TEST(Trigger, BlamesOnlyTheSizeWhoseTailIsWrong) {
  for (const char* tails : {"tk%64!=0", "tq%64!=0", "dv%16!=0", "tk%64!=0 tq%64!=0"}) {
    EXPECT_EQ(found_for(tails, "tq=77 d=40"), tails);
  }
  // Shrinking may have ended early, with a size that is whole.
  const Where tail = parse_where(find_operator("softmax_attention").signature, "tk%64!=0");
  EXPECT_EQ(to_string(find_trigger(
                parse_case("softmax_attention tq=64 tk=1 d=32"),
                [&](const Case& x) { return holds(tail, x) ? Shows::yes : Shows::no; })),
            "tk%64!=0");
}

TEST(Trigger, ClaimsNoMoreThanAnOptionWhereThereIsNoTimeToAsk) {
  const auto found = [](const char* keys) {
    return to_string(find_trigger(parse_case(std::string("softmax_attention ") + keys),
                                  [](const Case&) { return Shows::unknown; }));
  };
  EXPECT_EQ(found("b=3 tq=70 tk=99 d=32 softcap=2 inputs=peaked"), "softcap!=0");
  EXPECT_EQ(found("tq=1 tk=2000 d=32"), "tk>=2000");
  EXPECT_EQ(found("tq=1 d=32 dv=64"), "dv!=d");
}

TEST(Edges, AreEachTakenAwayAlone) {
  const Case c = parse_case(
      "softmax_attention b=0 hq=65537 hkv=1 tq=5 d=32 scale=0 inputs=huge q.offset=3 k.stride_t=40 "
      "v.dtype=fp32");
  std::vector<std::string> conditions;
  for (const auto& [condition, without] : edges_of(c, {})) {
    conditions.push_back(condition.text());
    EXPECT_EQ(edges_of(without, {}).size(), edges_of(c, {}).size() - 1) << condition.text();
    EXPECT_TRUE(without.keys.contains("k.stride_t")) << condition.text();
  }
  EXPECT_THAT(conditions,
              ElementsAre("b=0", "hq>=65536", "scale<=0", "aligned=0", "mixed=1", "inputs=huge"));
  EXPECT_THAT(edges_of(parse_case("softmax_attention tq=5 d=32 inputs=peaked q.offset=8"), {}),
              testing::IsEmpty());
}

TEST(Trigger, WidensToWhatTwoSightingsShare) {
  const Signature& s = find_operator("softmax_attention").signature;
  EXPECT_EQ(to_string(widened(parse_where(s, "tk>=300 causal!=none dtype=bf16 inputs=peaked"),
                              parse_where(s, "tk>=90 causal!=none inputs=uniform"))),
            "tk>=90 causal!=none inputs=peaked,uniform");
}

struct Watched {
  Summary summary;
  std::vector<std::string> cases;
  std::vector<std::string> triggers;
};

Kernel broken(const std::string& name) {
  return find_kernels(
             {.name = std::string(BROKEN_KERNELS) + ":" + name, .executable = executable()})
      .at(0);
}

Watched watch(const std::string& name, int threads, int64_t cases = 300, double time_left = 0) {
  const Kernel kernel = broken(name);
  Watched run;
  run.summary =
      verify(kernel,
             {.properties = {"accuracy", "layout"},
              .where = "b<=3 hq<=4 tq<=40 tk<=40 d<=32 dv<=32",
              .cases = cases,
              .shrink_seconds = 600,
              .execution = {.threads = threads},
              .time_left = time_left},
             {.on_result = [&](const Result& x, double) { run.cases.push_back(x.c.line()); }});
  for (const Failure& failure : run.summary.failures) run.triggers.push_back(failure.trigger);
  return run;
}

TEST(Trigger, OwesNothingToTheLaterCallsOfAProperty) {
  const Kernel kernel = broken("shifts_diagonal");
  const Setting setting{.kernel = kernel, .shrink_seconds = 600};
  const Case c = parse_case("softmax_attention tq=5 d=16 causal=top_left grad=none");
  const Result failed = replay(setting, find_property("history"), c);
  EXPECT_THAT(isolate(setting, failed, nullptr).trigger, HasSubstr("causal"));
}

TEST(Shrinking, KeepsToTheCompiledVariantWhereItMayNotCompile) {
  Kernel kernel = broken("leaves_last_row");
  const Case c = parse_case("softmax_attention tq=1 d=64 grad=none");
  const auto variants = std::make_shared<Variants>();
  variants->shared.push_back({c});
  variants->spare = 4;
  kernel.variants = variants;
  for (const bool may_compile : {false, true}) {
    const Setting setting{.kernel = kernel, .shrink_seconds = 600, .may_compile = may_compile};
    const Failure failure =
        isolate(setting, replay(setting, find_property("accuracy"), c), nullptr);
    EXPECT_EQ(failure.result.c.integer("d"), may_compile ? 16 : 64);
  }
}

TEST(Steering, ReportsEachFaultOnceAndTheGravestFirstOnAnyNumberOfThreads) {
  const Watched run = watch("four_faults", 1);
  ASSERT_THAT(run.triggers, ElementsAre("b>=3 grad!=none", "causal=top_left hkv!=hq tq>=21",
                                        "scale<=0", "aligned=0"));
  std::vector<Rank> ranks(run.triggers.size());
  std::ranges::transform(run.summary.failures, ranks.begin(), rank_of);
  EXPECT_THAT(ranks,
              ElementsAre(Rank::silent, Rank::silent, Rank::silent_at_edge, Rank::loud_at_edge));
  EXPECT_EQ(run.summary.failures[3].cases, 1);  // no case goes back to a crash
  EXPECT_GT(run.summary.cases.passed, 3 * run.summary.cases.failed);
  EXPECT_EQ(watch("four_faults", 5).cases, run.cases);
}

TEST(Steering, ChecksTheValuesOfAKernelThatAlwaysOverwritesAnInput) {
  const Watched run = watch("overwrites_k", 2, 120);
  ASSERT_EQ(run.summary.failures.size(), 2) << testing::PrintToString(run.triggers);
  EXPECT_EQ(run.summary.failures[0].result.findings[0].symptom, Symptom::input_changed);
  EXPECT_THAT(run.triggers[1], HasSubstr("hkv!=hq"));
  EXPECT_EQ(run.summary.cases.total(), 120);
  EXPECT_THAT(watch("overwrites_k_and_drops_tail", 2, 60).triggers,
              ElementsAre("always", "tk%8!=0"));
}

TEST(Steering, FindsTheTriggerOfAnErrorAmongCasesWithKnownWrongValues) {
  EXPECT_THAT(watch("wrong_and_raises", 1).triggers, testing::Contains("hkv!=hq"));
}

TEST(Steering, ReportsOnceAFaultThatShowsOnlyOnSomeData) {
  EXPECT_THAT(watch("wrong_by_chance", 2).triggers, ElementsAre(testing::StartsWith("tk>=2")));
}

TEST(Steering, FindsASteadyFaultBehindOneThatComesAndGoes) {
  const Watched run = watch("flaky_and_steady", 1);
  EXPECT_THAT(run.triggers, ElementsAre("", HasSubstr("hkv!=hq")));
}

TEST(Steering, TakesNoFurtherCaseUntilACrashHasItsTrigger) {
  constexpr int kThreads = 3;
  const std::string log = testing::TempDir() + "crashes-" + std::to_string(getpid());
  setenv("CRASH_LOG", log.c_str(), 1);
  EXPECT_THAT(watch("crashes_with_gqa", kThreads).triggers, ElementsAre("hkv!=hq"));
  std::ifstream file(log);
  const std::set<int> seeds(std::istream_iterator<int>(file), {});
  // One case on each thread, and shrinking's own seed.
  EXPECT_THAT(seeds, testing::SizeIs(testing::AllOf(testing::Ge(1), testing::Le(kThreads + 1))));
  std::filesystem::remove(log);
}

TEST(Steering, EndsADefaultRunThatIsOverdueOnlyIfItHasFailed) {
  constexpr double kAtOnce = 1e-9;
  const Summary failed = watch("overwrites_k", 1, 0, kAtOnce).summary;
  EXPECT_EQ(failed.cases.total(), 150);
  EXPECT_THAT(failed.remarks.at(0).text, HasSubstr("after 150 of the usual 600 cases"));
  EXPECT_EQ(watch("overwrites_k", 1, 200, kAtOnce).summary.cases.total(), 200);
  EXPECT_EQ(watch("right", 1, 0, kAtOnce).summary.cases.total(), 600);
}

TEST(Steering, EndsARunInWhichNothingElseCanShow) {
  const Watched run = watch("drops_last_key", 2);
  EXPECT_EQ(run.summary.failures.size(), 1) << testing::PrintToString(run.triggers);
  EXPECT_LT(run.summary.cases.total(), 60);
  EXPECT_THAT(run.summary.omissions, ElementsAre(HasSubstr("the run ended after")));
}

}  // namespace
}  // namespace attncheck::test
