// attncheck report, and the reports in a run's folder, as a user meets them.
#include "ctest/report/adjustable.hpp"

namespace attncheck::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

const std::string kVerify = "attncheck verify --property accuracy --cases 40 --shrink-time 1s ";
const std::string kMarkup = "</script><img src=x onerror=alert(1)>&\"`|]]>";
const std::string kBench = " attncheck bench --case d=8 --batch 1,2 --length 8,16,32 --time 0 ";

class Report : public WithAdjustableKernel {
 protected:
  // The cells of the CSV's row for o and these inputs, from `cases` on.
  std::vector<double> figures(const std::string& folder, const std::string& inputs) {
    const std::string csv = read(folder + "/tolerances.csv");
    const std::string start = "," + inputs + ",fp32,o,";
    std::vector<double> cells;
    for (const auto& cell : split(csv.substr(csv.find(start) + start.size()), ",")) {
      if (cells.size() < 8) cells.push_back(std::stod(cell));
    }
    return cells;
  }

  // The report of these folders, without the time that they took.
  std::string timeless(int status, const std::string& folders) {
    expect(status, "attncheck report " + folders + " > said");
    return expect(0, "sed 's/ in [0-9.]* s$//' said");
  }

  // A kernel whose name is a formula and markup, and whose error is markup too.
  void run_with_markup() {
    expect(1, "cp k.so '=1+<b>`|&.so' && ERROR=" + shell_quote(kMarkup + "\x1b\xff") + " " +
                  kVerify + "'=1+<b>`|&.so' --out marked");
  }
};

TEST_F(Report, EveryRunLeavesItsReports) {
  expect(0, kVerify + "k.so --out a");
  EXPECT_THAT(read("a/report.md"), testing::StartsWith("## attncheck PASS: 1 kernel passed"));
  EXPECT_THAT(read("a/junit.xml"), HasSubstr(R"(tests="2" failures="0" errors="0")"));
  EXPECT_THAT(read("a/report.html"), HasSubstr("<title>attncheck PASS"));
  EXPECT_EQ(expect(0, "attncheck report a --format markdown"), read("a/report.md"));
  EXPECT_THAT(expect(0, "attncheck report a"), HasSubstr("tolerances for N(0, 1) inputs"));
}

TEST_F(Report, ShardsAddUpToTheWholeRunAndCopiesAddNothing) {
  expect(0, kVerify + "k.so --out whole");
  for (const char* i : {"1", "2", "3"}) expect(0, kVerify + "k.so --shard " + i + "/3 --out s" + i);
  EXPECT_EQ(expect(0, "cp -r s2 copy && attncheck report s1 s2 s3 s1 copy whole --format csv"),
            read("whole/tolerances.csv"));
  EXPECT_THAT(expect(3, "attncheck report s1 s3 s3"), HasSubstr("missing shard: 2/3"));
  expect(0, kVerify + "k.so --shard 2/3 --where d=16 --out other");
  EXPECT_THAT(expect(3, "attncheck report s1 other s3"),
              AllOf(ContainsRegex("missing shard: 2/3, to go with [^\n]*--out s1"),
                    ContainsRegex("missing shards: 1/3, 3/3, to go with [^\n]*d=16")));
  for (const char* flag : {"--seed 1", "--profile default"}) {
    expect(0, kVerify + "k.so --shard 2/3 --out other " + flag);
    EXPECT_THAT(expect(3, "attncheck report s1 other s3"), HasSubstr("missing shard: 2/3"));
  }
}

TEST_F(Report, AnUnfinishedShardIsNoPassUntilItIsRunAgain) {
  for (const char* i : {"1", "2"}) expect(0, kVerify + "k.so --shard " + i + "/2 --out s" + i);
  expect(0, R"(cp -r s2 dead && sed -i 's/"pass"/"unfinished"/' dead/run.json && )"
            "sed -i 9q dead/results.jsonl");
  EXPECT_THAT(expect(3, "attncheck report s1 dead"), HasSubstr("shard 2/2 in dead did not finish"));
  EXPECT_EQ(timeless(0, "s1 dead s2"), timeless(0, "s1 s2"));
}

TEST_F(Report, AFailureThatSeveralShardsFoundIsShownAsInTheWholeRun) {
  const std::string run = "WRONG=1 " + kVerify + "k.so --where d=16 ";
  expect(1, run + "--out whole");
  for (const char* i : {"1", "2", "3"}) expect(1, run + "--shard " + i + "/3 --out s" + i);
  // Each shard steers round the fault only once it has met it, so the counts of cases differ.
  const auto faults = [&](const std::string& folders) {
    timeless(1, folders);
    return expect(0, "sed '/^  seen in/d; /^FAILED/Q' said");
  };
  EXPECT_THAT(faults("whole"), ContainsRegex("trigger +tq>=17\n"));
  for (const char* folders : {"s1 s2 s3", "s3 s2 s1 s2", "s2 whole s1 s3"})
    EXPECT_EQ(faults(folders), faults("whole")) << folders;
  const std::string shards = timeless(1, "s1 s2 s3");
  EXPECT_EQ(timeless(1, "s3 s2 s1 s2"), shards);
  const std::string failed = split(expect(0, R"(cat s?/results.jsonl | grep -v '"failure"' | )"
                                             R"(grep -c '"outcome":"fail"')"))[0];
  EXPECT_THAT(shards, ContainsRegex("seen in +" + failed + " cases"));
  expect(1, run + "--seed 1 --out other");
  EXPECT_EQ(timeless(1, "whole other").rfind("FAIL k.so"), 0U);
}

// What was asked for by name need not be in each shard, but must be in one.
TEST_F(Report, ShardsTogetherEarnTheVerdictOfTheWholeRun) {
  const auto split_run = [&](const std::string& flags, int second) {
    expect(0, "attncheck verify k.so --shard 1/2 --out s1 " + flags);
    expect(second, "attncheck verify k.so --shard 2/2 --out s2 " + flags);
    shell("cd " + shell_quote(scratch / "") + " && attncheck verify k.so --out whole " + flags);
  };
  split_run("--cases 8 --property accuracy --dtype fp32,fp16", 0);
  EXPECT_THAT(timeless(3, "s1 s2"), AllOf(HasSubstr("no case in fp16"), timeless(3, "whole")));
  split_run("--cases 2 --property accuracy,layout --where inputs=normal", 0);
  EXPECT_EQ(timeless(0, "s1 s2"), timeless(0, "whole"));
  split_run("--cases 1 --property accuracy", 3);
  EXPECT_EQ(timeless(0, "s1 s2"), timeless(0, "whole"));
}

TEST_F(Report, AKilledRunIsReadAndIsNoPass) {
  expect(0, kVerify + "k.so --out a");
  expect(0, "{ MARK=mark " + kVerify + "k.so --threads 1 --out a & } && for i in $(seq 600); do " +
                "[ -e mark ] || sleep 0.05; done; kill -9 $! && ! wait $!");
  EXPECT_FALSE(std::filesystem::exists(scratch / "a/junit.xml")) << "the earlier run's";
  expect(0, "test $(wc -l < a/results.jsonl) = 19 && truncate -s -30 a/results.jsonl");
  EXPECT_THAT(expect(3, "attncheck report a --out a"),
              AllOf(HasSubstr("did not finish"), HasSubstr("tolerances"), Not(HasSubstr("PASS"))));
  EXPECT_EQ(figures("a", "normal").size(), 8U);
  EXPECT_THAT(read("a/junit.xml"), HasSubstr(R"(errors="1")"));
}

// The first kernel keeps the worker that declared it, and the second needs a new one.
TEST_F(Report, AKernelThatNoLongerLoadsCostsNoOtherItsReport) {
  expect(3, "cp k.so j.so && WORN=worn " + kVerify + "k.so j.so --threads 1 --out a");
  EXPECT_THAT(read("a/report.md"),
              AllOf(testing::StartsWith("## attncheck NOT CHECKED: 1 of 2 kernels"),
                    HasSubstr("the kernel did not load")));
  EXPECT_THAT(read("a/junit.xml"), AllOf(ContainsRegex("name=\"k.so[^\n]* errors=\"0\""),
                                         ContainsRegex("name=\"j.so[^\n]* errors=\"1\"")));
  EXPECT_THAT(read("a/report.html"), HasSubstr("<title>attncheck NOT CHECKED"));
  EXPECT_THAT(expect(3, "attncheck report a --format json"),
              ContainsRegex(R"("k.so"[^}]*"verdict":"pass".*"j.so"[^}]*"verdict":"unchecked")"));
}

TEST_F(Report, AFailureOutweighsALaterError) {
  for (const char* out : {"", " --out a"}) {
    EXPECT_THAT(expect(1, "rm -f worn && WORN=worn SLOPPY=1e6 " + kVerify + "k.so --threads 1" +
                              out + " 2>&1"),
                HasSubstr("the kernel did not load"));
  }
  EXPECT_THAT(read("a/report.md"), testing::StartsWith("## attncheck FAIL"));
}

TEST_F(Report, AnErrorInTimingLeavesNoEarlierPass) {
  expect(0, "attncheck gate k.so --baseline base.toml --update --cases 4 --out a && cp k.so j.so");
  expect(3, "WORN=worn attncheck gate k.so --previous j.so --cases 4 --out a");
  EXPECT_THAT(read("a/report.md"), AllOf(testing::StartsWith("## attncheck NOT CHECKED"),
                                         HasSubstr("the kernel did not load")));
}

TEST_F(Report, TheJsonSaysWhyATimedKernelFailed) {
  expect(1, "SLOPPY=1e6" + kBench + "k.so --out a");
  EXPECT_THAT(expect(1, "attncheck report a --format json"),
              ContainsRegex(R"("measurements":[^}]*"cell":"failed".*"reproduce":"attncheck )"));
  EXPECT_THAT(expect(1, "attncheck report a"), ContainsRegex("length 8 and [1-5] more"));
}

TEST_F(Report, AnotherCommandsFolderIsLeftWhole) {
  expect(0, kVerify + "k.so --out a &&" + kBench + "k.so --out b && cp -r b before");
  expect(2, kVerify + "k.so --out b");
  expect(2, "attncheck report a --out b");
  expect(0, "diff -r before b && attncheck report ./b --out b");
}

TEST_F(Report, BadUsageLeavesAnEarlierRunsReports) {
  expect(0, kVerify + "k.so --out a && cp -r a before");
  expect(2, kVerify + "k.so --where 'tq<4 tq>8' --out a");
  expect(0, "diff -r before a");
}

TEST_F(Report, LostLinesAreNoPass) {
  expect(0, kVerify + "k.so --out a && sed -i 5d a/results.jsonl");
  EXPECT_THAT(expect(3, "attncheck report a"), HasSubstr("holds 39 of its 40 results"));
}

TEST_F(Report, AShrunkFailureIsNoFurtherCase) {
  const std::string ran = expect(1, "WRONG=1 " + kVerify + "k.so --max-failures 3 --out a");
  const std::string block =
      ran.substr(ran.find("FAIL k.so"), ran.find("FAILED") - ran.find("FAIL k.so"));
  EXPECT_THAT(block, HasSubstr("tq=17"));
  EXPECT_THAT(expect(1, "attncheck report a a"),
              AllOf(HasSubstr(block + "FAILED"), HasSubstr(" 3 failed")));
  EXPECT_THAT(read("a/junit.xml"),
              AllOf(HasSubstr(R"(failures="2")"), HasSubstr("attncheck repro")));
}

TEST_F(Report, AFailureThatWasNeverShrunkHasAReproducer) {
  expect(1, "WRONG=1 " + kVerify + "k.so --out a");
  expect(0, R"(sed -i '/"failure"/d' a/results.jsonl)");
  expect(1,
         "export WRONG=1; eval \"$(attncheck report a | sed -n 's/^  reproduce *//p' | head -1)\"");
}

// Doubling the error must show, and so must values that are 10^32 times as large.
TEST_F(Report, TolerancesFollowTheErrorAndKeepClassesOfInputsApart) {
  const std::string run =
      " attncheck verify k.so --cases 60 --property accuracy,range --where "
      "'inputs=normal,largest scale=default' --out ";
  expect(0, "SLOPPY=3" + run + "a && SLOPPY=6" + run + "b");
  const auto normal = figures("a", "normal");
  EXPECT_NEAR(normal[2], 3.5 * 0x1p-23, 0.6 * 0x1p-23) << "max_rel";
  EXPECT_EQ(normal[7], 1.2e-7) << "rtol";
  EXPECT_LT(normal[6], 2e-6) << "atol";
  EXPECT_GT(figures("b", "normal")[6], 1.5 * normal[6]);
  EXPECT_GT(figures("a", "largest")[6], 1e20);
}

TEST_F(Report, ToleranceIsRoundedUpAndLeavesFailingCasesOut) {
  expect(1, "WRONG=1 " + kVerify + "k.so --where 'inputs=normal scale=default' --out a");
  EXPECT_LT(figures("a", "normal")[1], 1e-6) << "max_abs";
  expect(1,
         R"(sed -i 's/"atol":[^,]*/"atol":0.001201/' a/results.jsonl; attncheck report a --out a)");
  EXPECT_EQ(figures("a", "normal")[6], 0.0013);
}

TEST_F(Report, ReadsFilesAsWindowsSavesThem) {
  expect(0, kVerify + "k.so --out a && mkdir b && for f in run.json results.jsonl; do " +
                R"({ printf '\357\273\277'; sed 's/$/\r\n\r/' a/$f; } > b/$f; done)");
  EXPECT_EQ(expect(0, "attncheck report b"), expect(0, "attncheck report a"));
}

TEST_F(Report, NamesTheFileAndLineOfWhatIsBroken) {
  expect(0, kVerify + "k.so --out a");
  for (const char* edit :
       {"s/.....$//", R"(s/"pass"/"fail"/)", R"(s/"format":1/"format":2/)", "s/ tq=[0-9]*/ tq=x/",
        R"(s/"o":/"z":/)", "s/k.so/other.so/", "s/.*/[]/"}) {
    EXPECT_THAT(expect(2, "rm -rf b; cp -r a b; sed -i '7" + std::string(edit) +
                              "' b/results.jsonl; attncheck report b"),
                HasSubstr("b/results.jsonl:7: "));
  }
  EXPECT_THAT(expect(2, "sed -i 3s/:// a/run.json; attncheck report a"),
              AllOf(HasSubstr("a/run.json"), HasSubstr("line 3")));
  EXPECT_THAT(expect(2, "attncheck report nowhere"), HasSubstr("nowhere holds no run.json"));
  EXPECT_THAT(expect(2, "attncheck report b --format cvs"), HasSubstr("did you mean 'csv'"));
}

TEST_F(Report, NamesAndErrorsStayText) {
  run_with_markup();
  EXPECT_THAT(read("marked/junit.xml"),
              AllOf(HasSubstr("&#60;/script&#62;&#60;img"), Not(HasSubstr("<b>")),
                    Not(HasSubstr("\x1b")), Not(HasSubstr("\xff"))));
  EXPECT_THAT(read("marked/report.md"), HasSubstr("| `` =1+<b>`\\|&.so `` |"));
  expect(0, kVerify + "'=1+<b>`|&.so' --out good");
  EXPECT_THAT(read("good/tolerances.csv"), HasSubstr("\n\"'=1+<b>`|&.so\","));
}

TEST_F(Report, MeasurementsAreShownInEveryFormat) {
  expect(0, "cp k.so '<b>`|.so' && REFUSE=" + shell_quote(kMarkup) + kBench +
                "k.so '<b>`|.so' --out a");
  EXPECT_THAT(
      expect(0, "attncheck report a a"),
      AllOf(ContainsRegex("\n +2 +16 +k.so +[0-9.]+ [um]s"), HasSubstr("4 passed, 2 unsupported"),
            ContainsRegex("\n +2 +32 +k.so +unsupported\n")));
  EXPECT_THAT(read("a/report.md"), HasSubstr("| 1 | 32 | `` <b>`\\|.so `` | unsupported |"));
  EXPECT_THAT(read("a/junit.xml"),
              AllOf(HasSubstr(R"(tests="7" failures="0" errors="0" skipped="2")"),
                    HasSubstr("TFLOP/s"), Not(HasSubstr("<b>"))));
  EXPECT_THAT(expect(3, "sed -i 3d a/measurements.jsonl; attncheck report a"),
              HasSubstr("holds 5 of its 6"));
}

TEST_F(Report, SaysWhereOnlyTimedCasesWereChecked) {
  const auto note = HasSubstr("; only the timed cases were checked");
  expect(0, kBench + "k.so --out timed && " + kVerify + "k.so --out verified");
  EXPECT_THAT(expect(0, "attncheck report timed | grep '^PASS k.so'"), note);
  EXPECT_THAT(expect(0, "attncheck report timed | grep '^PASS:'"), note);
  for (const std::string file : {"report.md", "junit.xml", "report.html"})
    EXPECT_THAT(read("timed/" + file), note) << file;
  EXPECT_THAT(expect(0, "attncheck report timed verified"), Not(note));
}

TEST_F(Report, RatesFollowFromTheMedianTime) {
  expect(0, kBench + "k.so --out a");
  expect(0, R"(sed -i 's/"seconds":[^]]*],"flops":[^,]*,"bytes":[^,]*/"seconds":[9,0.002,0.001],)"
            R"("flops":5e9,"bytes":3e8/' a/measurements.jsonl)");
  EXPECT_THAT(expect(0, "attncheck report a"),
              ContainsRegex("\n +2 +16 +k.so +2.00 ms [^ ]+ +2.50 +16.0k +150 "));
}

TEST_F(Report, TimesOfTwoRunsStandApartAndAWrongCellFails) {
  expect(0, kBench + "k.so --out before");
  expect(1, "WRONG=1" + kBench + "k.so --out after");
  EXPECT_THAT(expect(1, "attncheck report before after"),
              AllOf(ContainsRegex("32 +k.so in before +[0-9]"),
                    ContainsRegex("32 +k.so in after +failed"), HasSubstr("attncheck repro")));
}

TEST_F(Report, ThePageDoesNotGrowWithTheResults) {
  expect(0, kVerify + "k.so --out a && cp -r a b && for i in $(seq 100); do " +
                R"(sed "s/\"index\":/&$i/" a/results.jsonl; done > b/results.jsonl)");
  expect(0, "attncheck report b --out b");
  EXPECT_GT(figures("b", "normal")[0], 90 * figures("a", "normal")[0]);
  EXPECT_LT(read("b/report.html").size(), read("a/report.html").size() + 1000);
}

TEST_F(Report, ThePageDrawsInChromium) {
  if (shell("command -v chromium").status != 0) GTEST_SKIP() << "chromium is not installed";
  run_with_markup();
  expect(1, "WRONG=1 " + kVerify + "k.so --where 'inputs=normal scale=default' --out wrong");
  expect(0, "REFUSE=" + shell_quote(kMarkup) + kBench + "k.so --out timed");
  expect(1, "attncheck report wrong marked timed --out all");
  // Chromium's sandbox does not start for root, as in a container.
  const std::string dom = expect(0,
                                 "chromium --headless --no-sandbox --disable-gpu "
                                 "--disable-background-networking --user-data-dir=profile "
                                 "--dump-dom \"file://$PWD/all/report.html\"");
  ASSERT_THAT(dom, HasSubstr("<main>")) << "the script did not reach its end";
  EXPECT_THAT(
      dom.substr(dom.rfind("<main>")),
      AllOf(HasSubstr(">FAILED</span>2 kernels failed</h1>"), HasSubstr("class=\"heat\""),
            HasSubstr("class=\"plot\""), HasSubstr("forward TFLOP/s against length"),
            HasSubstr("rtol=1.2e-07</button>"), HasSubstr("attncheck repro 'softmax_attention"),
            HasSubstr("id=\"coverage\""), HasSubstr("&lt;/script&gt;&lt;img"),
            Not(HasSubstr("<img")), Not(HasSubstr("NaN"))));
  EXPECT_THAT(dom, HasSubstr("<td class=\"pass\">100%</td></tr>")) << "the share that was compared";
}

}  // namespace
}  // namespace attncheck::test
