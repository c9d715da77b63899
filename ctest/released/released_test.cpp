// What release 0.1.0 stored, and a plugin built against its header, with today's executable.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"

namespace attncheck::test {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

const std::vector<std::string> kTensors{"o", "lse", "dq", "dk", "dv"};

class Released : public testing::Test {
 protected:
  Released() {
    std::filesystem::copy(source_dir() / "ctest/released/stored", scratch / "",
                          std::filesystem::copy_options::recursive);
    std::filesystem::copy_file(RELEASED_PLUGIN, scratch / "k.so");
  }

  // Runs a shell command beside the stored files, and returns its standard output.
  std::string output(int status, const std::string& command) {
    const Ran ran = shell("cd " + shell_quote(scratch / "") + " && " + command);
    EXPECT_EQ(ran.status, status) << command << "\n" << ran;
    return ran.out;
  }

  // Today's report may have more keys than the release's, but has each of its values.
  void expect_same_report(int status, const std::string& folder) {
    const json today = json::parse(output(status, "attncheck report --format json " + folder));
    const json released = json::parse(read_file(scratch / (folder + ".json"))).flatten();
    ASSERT_GT(released.size(), 50U);
    for (const auto& [place, value] : released.items()) {
      // An empty list flattens to null.
      if (value.is_null()) continue;
      EXPECT_EQ(today.at(json::json_pointer(place)), value) << place;
    }
  }

  Scratch scratch;
};

TEST_F(Released, FailuresAndTimingsKeepEveryValue) {
  expect_same_report(1, "failed");
  expect_same_report(0, "timed");
}

TEST_F(Released, APassKeepsItsCasesAndTensors) {
  EXPECT_THAT(output(0, "attncheck report passed"), HasSubstr("3 passed"));
  const std::string table = output(0, "attncheck report passed --format csv");
  for (const auto& tensor : kTensors) EXPECT_THAT(table, HasSubstr(",fp32," + tensor + ","));
  EXPECT_THAT(output(0, "attncheck report shard-1 shard-2"), HasSubstr("2 passed"));
  EXPECT_THAT(output(3, "attncheck report shard-1"), HasSubstr("missing shard: 2/2"));
}

TEST_F(Released, ItsFolderIsKnownAsARunsOwn) {
  output(2, "cp -r passed before && attncheck bench k.so --out passed");
  output(1, "WRONG=1 attncheck verify k.so --cases 8 --where 'tq>=3' --out passed");
  output(0, "cmp before/results.jsonl passed/earlier/1/results.jsonl");
  output(0, "attncheck report before --out before");
  output(1,
         "WRONG=1 attncheck verify k.so --property accuracy --shrink-time 5s --cases 2 "
         "--where 'tq>=3' --out failed");
  output(0, "test ! -e failed/earlier");
}

TEST_F(Released, TheBaselineKeepsItsCasesAndErrors) {
  const std::string gate = " attncheck gate --baseline baseline.toml --property accuracy --cases 4";
  EXPECT_THAT(output(0, gate), HasSubstr("the errors of 48 cases were compared"));
  // Errors within 5% of the recorded ones are kept, so an update writes the same case lines.
  output(0, "grep '^  .\"' baseline.toml > before &&" + gate + " --update");
  output(0, "grep '^  .\"' baseline.toml | diff before -");
}

TEST_F(Released, TheRegressionFileKeepsItsKeys) {
  EXPECT_THAT(output(0, "attncheck regress regression.toml --list"),
              AllOf(HasSubstr("k.so on host (CPU)"), HasSubstr("want 0.9920454 ± 5.9e-06")));
  output(0, "attncheck regress regression.toml --kernel k.so");
  EXPECT_THAT(output(1, "WRONG=1 attncheck regress regression.toml --kernel k.so"),
              AllOf(ContainsRegex("after +softmax_attention tq=3 tk=2 d=8 dtype=fp32 seed=1"),
                    HasSubstr("got 1.984091, want 0.9920454")));
}

TEST_F(Released, DumpsKeepTheirCaseAndEveryTensor) {
  const std::string right = output(0, "attncheck compare right.safetensors");
  EXPECT_THAT(right, AllOf(HasSubstr("tq=3 tk=2 d=8 dtype=fp32"), Not(HasSubstr("not used"))));
  for (const auto& tensor : kTensors)
    EXPECT_THAT(right, ContainsRegex("\n  " + tensor + " +[0-9]+ of [0-9]+ elements checked"));
  EXPECT_THAT(output(1, "attncheck compare wrong.safetensors"),
              HasSubstr("[b=0 t=2 h=0 d=2]: got 1.984091, want 0.9920454"));
}

TEST_F(Released, ThePluginKeepsItsDeclarationsAndItsCalls) {
  const std::string said = output(0, "attncheck verify k.so --cases 100 --verbose");
  for (const auto& tensor : kTensors) EXPECT_THAT(said, ContainsRegex("  " + tensor + " 0\\."));
  EXPECT_THAT(said, ContainsRegex("profile +fp32\n"));
  EXPECT_THAT(
      output(3, "attncheck repro 'softmax_attention tq=2 tk=9 d=8 dtype=fp32' --kernel k.so"),
      HasSubstr("more than 8 keys"));
}

}  // namespace
}  // namespace attncheck::test
