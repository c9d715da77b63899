// What the commands do to the folder that --out names, and to their standard output.
#include "ctest/report/adjustable.hpp"

namespace attncheck::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const std::string kVerify = " attncheck verify --property accuracy --cases 24 --where 'tq<9 tk<9' ";
const std::string kRepro =
    " attncheck repro 'softmax_attention tq=4 d=8 dtype=fp32' --kernel k.so ";
const std::string kBench = " attncheck bench k.so --case 'tq=4 d=8' --time 0 ";
const std::string kGate =
    " attncheck gate k.so --baseline base.toml --update --property accuracy --cases 4 ";
const std::string kAwaitMark = " for i in $(seq 1200); do [ -e mark ] || sleep 0.05; done; ";

class OutFolder : public WithAdjustableKernel {
 protected:
  void finish_a_run() { expect(0, kVerify + "k.so --out run && cp -r run before"); }

  void expect_no_pass_and_no_loss() {
    EXPECT_THAT(expect(3, "attncheck report run"), Not(HasSubstr("PASS")));
    EXPECT_EQ(expect(0, "ls -A run run/earlier"), "run:\nearlier\nrun.json\n\nrun/earlier:\n1\n");
    expect(0, "cmp before/results.jsonl run/earlier/1/results.jsonl && ! grep -r PASS run");
    expect(0, "attncheck report run/earlier/1 --format junit | cmp - before/junit.xml");
  }
};

TEST_F(OutFolder, NoCommandReplacesAUsersFile) {
  finish_a_run();
  for (const std::string name : {"report.md", "junit.xml", "report.html", "tolerances.csv",
                                 "run.json", "results.jsonl", "measurements.jsonl"}) {
    // Alone, and in the place of a run's own file.
    for (const std::string make : {"mkdir mine", "cp -r run mine"}) {
      expect(0, "rm -rf mine copy && " + make + " && echo '{\"a\": 1}' > mine/" + name +
                    " && cp -r mine copy");
      EXPECT_THAT(expect(2, kVerify + "k.so --out mine"), HasSubstr("mine/" + name));
      expect(0, "diff -r mine copy");
    }
  }
  scratch.write("notes/junit.xml", "<testsuites/>");
  for (const std::string& command :
       {kRepro, kBench, kGate, std::string("attncheck regress --kernel k.so "),
        std::string("attncheck compare x.npz "), std::string("attncheck report run "),
        std::string("attncheck campaign k.so --shards 2 ")})
    EXPECT_THAT(expect(2, command + "--out notes"), HasSubstr("notes/junit.xml")) << command;
  EXPECT_EQ(expect(0, "cat notes/*"), "<testsuites/>");
  EXPECT_THAT(expect(2, "echo my notes >> run/report.md;" + kVerify + "k.so --out run"),
              HasSubstr("run/report.md"));
}

TEST_F(OutFolder, AnotherKindOfRunOrAnotherShardIsRefused) {
  finish_a_run();
  for (const std::string& command : {kRepro, kBench, kGate, kVerify + "k.so --shard 1/2 "})
    EXPECT_THAT(expect(2, command + "--out run"), HasSubstr("the results of `attncheck verify"));
  expect(0, "diff -r before run &&" + kVerify + "k.so --shard 1/2 --out shard");
  expect(2, kVerify + "k.so --shard 2/2 --out shard");
  expect(0, kVerify + "k.so --shard 1/2 --out shard");
  expect(0, "attncheck report run --out merged && attncheck report before --out merged");
  expect(2, kVerify + "k.so --out merged");
  expect(2, "touch merged/.campaign && attncheck report run --out merged");
}

TEST_F(OutFolder, TheSameCommandReplacesItsResults) {
  finish_a_run();
  scratch.write("run/notes.txt", "mine");
  expect(1, "SLOPPY=1e6" + kVerify + "k.so --out run");
  expect(1, "attncheck report run");
  expect(0, kVerify + "k.so --out run && cmp run/results.jsonl before/results.jsonl");
  EXPECT_EQ(expect(0, "LC_ALL=C ls -A run | xargs"),
            "junit.xml notes.txt report.html report.md results.jsonl run.json tolerances.csv\n");
  expect(0, kGate + "--seed 1 --out ci &&" + kGate + "--seed 2 --out ci && test ! -e ci/earlier");
}

TEST_F(OutFolder, OtherFlagsKeepOneEarlierRunForEachCommandLine) {
  finish_a_run();
  EXPECT_THAT(expect(0, kVerify + "k.so --seed 1 --out run"), HasSubstr("kept in run/earlier/1"));
  expect(0, "cmp before/run.json run/earlier/1/run.json && ! cmp -s before/run.json run/run.json");
  expect(0, kVerify + "k.so --out run &&" + kVerify + "k.so --seed 1 --out run");
  expect(0, "cmp before/results.jsonl run/earlier/1/results.jsonl && test ! -e run/earlier/2");
}

TEST_F(OutFolder, ASecondCommandAtOnceIsRefusedAndAKillLeavesNoLock) {
  const std::string run = kVerify + "k.so --threads 1 --out run";
  EXPECT_THAT(expect(2, "{ MARK=mark" + run + " & };" + kAwaitMark + run +
                            "; status=$?; kill -9 $!; wait $!; exit $status"),
              HasSubstr("another attncheck is writing to run"));
  EXPECT_EQ(expect(0, "ls -A run"), "results.jsonl\nrun.json\n");
  expect(0, "test $(wc -l < run/results.jsonl) = 19 &&" + run);
}

TEST_F(OutFolder, AKernelThatDoesNotLoadEndsTheOldPass) {
  finish_a_run();
  expect(2, "echo text > broken.so;" + kVerify + "broken.so --out run");
  EXPECT_THAT(expect(3, "attncheck report run"), HasSubstr("broken.so"));
  expect_no_pass_and_no_loss();
  expect(2, kVerify + "broken.so --out run");
  expect_no_pass_and_no_loss();
  expect(0, kVerify + "k.so --out run && test ! -e run/earlier");
}

TEST_F(OutFolder, AKernelThatIsGoneEndsTheOldPass) {
  finish_a_run();
  expect(2, "rm k.so;" + kVerify + "k.so --seed 1 --out run");
  expect_no_pass_and_no_loss();
}

TEST_F(OutFolder, AKillWhileTheKernelLoadsEndsTheOldPass) {
  finish_a_run();
  // This interpreter never answers. It ends when the runner closes its standard input.
  scratch.write("python", "#!/bin/sh\ntouch mark\nexec cat\n");
  expect(0, "chmod +x python; { ATTNCHECK_PYTHON=./python" + kVerify + "k.py:f --out run & };" +
                kAwaitMark + "kill -9 $! && ! wait $!");
  expect_no_pass_and_no_loss();
}

TEST_F(OutFolder, AMistypedCommandChangesNothing) {
  finish_a_run();
  for (const char* words : {"k.so --sede 1", "k.so --time soon", "k.so --device gpu", "flahs",
                            "k.so --profile fsued", "k.so --where 'tq>9'", "kk.so"}) {
    expect(2, kVerify + words + " --out run");
    expect(0, "diff -r before run");
    expect(2, kVerify + words + " --out new/run");
    expect(0, "test ! -e new");
  }
}

TEST_F(OutFolder, AListOfRegressionsChangesNothing) {
  scratch.write("r.toml", "format = 1\ncases = ['softmax_attention tq=4 d=8 dtype=fp32']\n");
  expect(0, "attncheck regress r.toml --kernel k.so --out run && cp -r run before");
  expect(0, "attncheck regress --list --out run && diff -r before run");
}

TEST_F(OutFolder, AFailedWriteIsAnError) {
  finish_a_run();
  for (const std::string& command :
       {std::string("attncheck report run --format junit"), std::string("attncheck list"),
        std::string("attncheck --help"), std::string("attncheck --version"), kRepro})
    EXPECT_THAT(expect(2, command + " > /dev/full"), HasSubstr("cannot write")) << command;
  expect(1, "SLOPPY=1e6" + kRepro + "> /dev/full");
  // The page is larger than this limit on the size of a file.
  EXPECT_THAT(expect(2, "trap '' XFSZ; ulimit -f 16; attncheck report run --out run"),
              HasSubstr("cannot write run/report.html"));
  expect(0, "cmp before/report.html run/report.html && test \"$(ls -A run)\" = \"$(ls before)\"");
}

TEST_F(OutFolder, DeeplyNestedFilesAreBadInput) {
  finish_a_run();
  const std::string deep = std::string(200'000, '[') + std::string(200'000, ']');
  const std::string run = read("run/run.json");
  scratch.write("run/run.json", R"({"format": )" + deep + "}");
  EXPECT_THAT(expect(2, "attncheck report run"), AllOf(HasSubstr("run.json"), HasSubstr("nested")));
  EXPECT_THAT(expect(2, kVerify + "k.so --out run"), HasSubstr("run/run.json"));
  scratch.write("run/run.json", run);
  scratch.write("run/results.jsonl", R"({"format": )" + deep + "}\n");
  EXPECT_THAT(expect(2, "attncheck report run"), HasSubstr("results.jsonl:1: it is nested"));

  std::string key = "a";
  for (int i = 0; i < 200'000; ++i) key += i % 2 ? ".a" : " . 'b='";
  for (const std::string& line : {key + " = 1", "[" + key + "]", "a = { " + key + " = 1 }"}) {
    scratch.write("base.toml", "format = 1\n" + line + "\n");
    for (const std::string& command : {kGate, std::string("attncheck regress base.toml")})
      EXPECT_THAT(expect(2, command), HasSubstr("base.toml:2: a key has more than 16"));
  }
  scratch.write("base.toml", "format = 1\na = " + deep + "\n");
  EXPECT_THAT(expect(2, kGate), HasSubstr("base.toml:2: "));
  const std::string dots(40, '.');
  scratch.write("base.toml", "format = 1 # " + dots + "\nsymptom = \"\"\"\\\"\n" + dots +
                                 "\"\"\"\ncases = ['softmax_attention tq=4 d=8 dtype=fp32']\n");
  expect(0, "attncheck regress base.toml --kernel k.so");
}

}  // namespace
}  // namespace attncheck::test
