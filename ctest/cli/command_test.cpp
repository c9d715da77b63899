// list, verify and repro as a user runs them.
#include "ctest/support/command.hpp"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "fixtures/text.hpp"

namespace attncheck::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

TEST(Command, RefusesBadInputWithItsCause) {
  for (const auto& [arguments, cause] : std::map<std::string, std::string>{
           {"verfy", "did you mean 'verify'"},
           {"verify flahs", "did you mean 'flash'"},
           {"verify --case 5", "did you mean '--cases'"},
           {"verify --cases 0", "whole number from 1"},
           {"verify --seed -1", "whole number from 0"},
           {"verify --dtype fp61", "did you mean 'fp16'"},
           {"verify --property acuracy", "did you mean 'accuracy'"},
           {"verify --op softmax", "did you mean 'softmax_attention'"},
           {"verify --profile tensorcore", "did you mean 'tensor_core'"},
           {"verify --device gpu", "unknown device"},
           {"verify --time soon", "such as 90s"},
           {"verify --shard 3/2", "I from 1 to N"},
           {"verify plain --where 'tq<2 tq>5'", "no case of softmax_attention meets"},
           {"verify --where 'tq<2 tq>5'", "no bundled kernel has a case"},
           {"verify --where 'b=4096 tq=1000000 d=128'", "too large for memory"},
           {"repro", "needs a case"},
           {"repro no/such/file.txt", "cannot read"},
           {"repro 'retention t=4 d=8' --op linear_attention", "no case of linear_attention"},
           {"repro 'gla t=4 d=8' --after 'rwkv7 t=4 d=8'", "no case of gla"},
           {"repro 'tq=4 d=8'", "starts with its operator"},
           {"repro 'softmax_attention tq=4 d=8 sead=1'", "did you mean 'seed'"},
           {"repro 'softmax_attention hq=6 hkv=4 tq=4 d=8'", "not a multiple of hkv=4"},
           {"repro 'softmax_attention tq=-4 d=8'", "negative"},
           {"repro 'softmax_attention b=1024 hq=64 tq=100000 d=128'", "too large for memory"}}) {
    const Ran ran = shell("timeout 90 attncheck " + arguments);
    EXPECT_EQ(ran.status, 2) << arguments << ": " << ran;
    EXPECT_THAT(ran.err, HasSubstr(cause)) << arguments;
    EXPECT_EQ(ran.out, "") << arguments;
  }
}

TEST(Command, NeverRunsOnTheHostInPlaceOfAGpu) {
  for (const std::string flags : {"--device cuda", "--sanitize"}) {
    const Ran ran = shell("CUDA_VISIBLE_DEVICES= attncheck verify plain --cases 1 " + flags);
    EXPECT_EQ(ran.status, 3) << ran;
    EXPECT_THAT(ran.err, HasSubstr("GPU"));
  }
}

TEST(Command, ListsWhatThereIs) {
  const json all = json::parse(attncheck({"list", "--json"}).out);
  const std::string text = attncheck({"list"}).out;
  for (const char* section : {"operators", "kernels", "properties", "profiles"}) {
    ASSERT_FALSE(all.at(section).empty()) << section;
    for (const json& entry : all.at(section))
      EXPECT_THAT(text, HasSubstr(entry.at("name").get<std::string>()));
  }
}

std::vector<std::string> results_of(const std::string& flags) {
  const Scratch scratch;
  const Ran ran =
      shell("attncheck verify flash --device host --cases 30 --where 'tq<70 tk<70' --out " +
            scratch / "out" + " " + flags);
  EXPECT_EQ(ran.status, 0) << ran;
  return read_lines(scratch / "out/results.jsonl");
}

TEST(Command, WritesTheSameResultsWithAnyThreadsOrShards) {
  const auto whole = results_of("--threads 1");
  ASSERT_EQ(whole.size(), 30);
  const json first = json::parse(whole[0]);
  EXPECT_EQ(first.at("format"), 1);
  EXPECT_EQ(first.at("kernel"), "flash");
  EXPECT_EQ(first.at("device"), "host");
  EXPECT_EQ(first.at("property"), "accuracy");
  EXPECT_EQ(first.at("outcome"), "pass");
  EXPECT_EQ(attncheck({"repro", first.at("case"), "--kernel", "flash", "--device", "host"}).status,
            0);

  EXPECT_EQ(results_of("--threads 4"), whole);
  auto merged = results_of("--shard 1/2");
  for (auto& line : results_of("--shard 2/2")) merged.push_back(std::move(line));
  EXPECT_THAT(merged, testing::UnorderedElementsAreArray(whole));
}

TEST(Command, DoesNotCallTheGradientOfAZeroVectorSampled) {
  const std::string verify =
      "attncheck verify cosine --device host --cases 6 --property range --where inputs=zeros "
      "--where 'dtype=fp32 tq=16' ";
  const Ran whole = shell(verify);
  EXPECT_EQ(whole.status, 0) << whole;
  EXPECT_THAT(whole.out, testing::Not(HasSubstr("sampled")));
  EXPECT_THAT(shell(verify + "--where sample=4").out, HasSubstr(" 25% of the output rows"));
}

TEST(Repro, GivesNoPassToACaseThatIsRefused) {
  const Ran ran =
      attncheck({"repro", "softmax_attention tq=4 d=264", "--kernel", "flash", "--device", "host"});
  EXPECT_EQ(ran.status, 3) << ran;
  EXPECT_THAT(ran.out, HasSubstr("head dims end at 256"));
}

// The kernel and the reference of the first would agree on the second, without its gate.
TEST(Repro, RefusesAFileOfTwoOperators) {
  const Scratch scratch;
  const Ran ran = attncheck(
      {"repro", scratch.write("cases.txt", "delta_rule t=4 d=8\ngated_delta_rule t=4 d=8\n")});
  EXPECT_EQ(ran.status, 2) << ran;
  EXPECT_THAT(ran.err, HasSubstr("no case of delta_rule"));
}

TEST(Repro, ReadsAFileAsWindowsSavesIt) {
  const Scratch scratch;
  const auto run = [&](const std::string& text) {
    return attncheck(
        {"repro", scratch.write("cases.txt", text), "--kernel", "plain", "--device", "host"});
  };
  const Ran clean = run("softmax_attention tq=4 d=8\nsoftmax_attention tq=5 d=8\n");
  EXPECT_EQ(clean.status, 0) << clean;
  EXPECT_EQ(
      run("\xEF\xBB\xBF# two\r\nsoftmax_attention tq=4 d=8 \r\n\r\nsoftmax_attention tq=5 d=8").out,
      clean.out);
  EXPECT_EQ(run("# two\rsoftmax_attention tq=4 d=8\rsoftmax_attention tq=5 d=8\r").out, clean.out);
  EXPECT_THAT(run("\nsoftmax_attention tq=4 dd=8\n").err, HasSubstr("cases.txt:2: unknown key"));
  const std::string listed = run("softmax_attention tq=4 d=8 nothing_like_it=8\n").err;
  EXPECT_THAT(listed, HasSubstr("TENSOR.dtype"));
  EXPECT_THAT(listed, testing::Not(HasSubstr("q.dtype")));
}

}  // namespace
}  // namespace attncheck::test
