// The adapter against the CPU build of ggml that $ATTNCHECK_GGML names, as it is and with faults.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"

namespace attncheck::test {
namespace {

using testing::HasSubstr;

const std::string kCase = "softmax_attention grad=none q.dtype=fp32 o.dtype=fp32 dtype=fp16 ";
// Leaves out the two bugs that docs/ggml.md lists.
const std::string kSound = " --shrink-time 2s --where 'b>=1 softcap!=0->tq<64' ";

void expect(const Ran& ran, int status, const std::string& text) {
  EXPECT_EQ(ran.status, status) << ran;
  EXPECT_THAT(ran.out + ran.err, HasSubstr(text));
}

TEST(GgmlMissing, IsNoRunOnAnythingElse) {
  const Scratch scratch;
  const std::string broken = scratch.write("libggml-cpu.so", "");
  expect(shell("ATTNCHECK_GGML= attncheck verify ggml:cpu"), 3, "set ATTNCHECK_GGML");
  expect(attncheck({"verify", "ggml:cuda:" + scratch / ""}), 3, "holds no libggml-cuda.so");
  expect(attncheck({"verify", "ggml:cpu:" + scratch / ""}), 3, "does not load");
  expect(attncheck({"verify", "ggml:cpu:" + broken}), 3, "is no folder");
  expect(attncheck({"verify", "ggml:cpu", "--device", "cuda"}), 3, "not built for cuda");
  expect(attncheck({"verify", "ggml:gpu"}), 2, "unknown adapter");
}

class Ggml : public testing::Test {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("ATTNCHECK_GGML");
    if (folder == nullptr || *folder == '\0') GTEST_SKIP() << "ATTNCHECK_GGML names no ggml build";
  }

  // The folder of a build whose back end `file` is altered_ggml.c.
  [[nodiscard]] std::string altered(const std::string& file) const {
    const Ran ran = shell(C_COMPILER " -shared '" ALTERED_GGML "' -o " + scratch_ / file +
                          R"( -L"$ATTNCHECK_GGML" -Wl,-rpath,"$ATTNCHECK_GGML" -Wl,--no-as-needed)"
                          " -lggml-cpu -lggml-base");
    EXPECT_EQ(ran.status, 0) << ran;
    return scratch_ / "";
  }

  static Ran repro(const std::string& keys, const std::string& kernel = "ggml:cpu",
                   const std::string& fault = "") {
    return shell("FAULT=" + fault + " attncheck repro " + kCase + keys + " --kernel " + kernel);
  }

  Scratch scratch_;
};

TEST_F(Ggml, PassesEveryPropertyAndIsNamedInTheResults) {
  expect(shell("attncheck verify ggml:cpu --cases 200" + kSound + "--out " + scratch_ / "out"), 0,
         "PASS ggml:cpu  host (ggml CPU");
  const std::string run = read_file(scratch_ / "out/run.json");
  for (const char* text : {"ggml_commit", "libggml-base.so", "libggml-cpu"}) {
    EXPECT_THAT(run, HasSubstr(text));
  }
  const std::string results = read_file(scratch_ / "out/results.jsonl");
  for (const char* keys : {"dtype=fp16", "dtype=bf16", "k.dtype=q8_0", "k.dtype=q4_0",
                           "v.dtype=q4_0", "alibi=standard", "sinks=yes", "softcap=", "mask=",
                           "bias=", "window_left=", "varlen=packed", "k.stride_"}) {
    EXPECT_THAT(results, testing::ContainsRegex(keys + std::string(R"([^"]*","outcome":"pass")")));
  }
}

// Here the CPU stands in for the GPU: this checks the adapter's copies and its CUDA declaration.
TEST_F(Ggml, CopiesTensorsToADeviceWithTheirStrides) {
  const std::string kernel = "ggml:cuda:" + altered("libggml-cuda.so");
  expect(shell("attncheck verify " + kernel + " --property layout,memory --cases 30" + kSound), 0,
         "PASS");
  expect(repro("b=2 tq=3 d=64 k.stride_b=40000000", kernel), 0, "PASS");
}

TEST_F(Ggml, FailsWhenItsResultIsWrong) {
  const std::string kernel = "ggml:cpu:" + altered("libggml-cpu-variant.so");
  const std::string keys = "tq=8 tk=40 d=64 causal=bottom_right";
  for (const std::string cache : {"", " k.dtype=q8_0 v.dtype=q8_0", " k.dtype=q4_0 v.dtype=q4_0"}) {
    expect(repro(keys + cache, kernel), 0, "PASS");
    expect(repro(keys + cache, kernel, "scale"), 1, "out of bound");
    expect(repro(keys + cache, kernel, "mask"), 1, "out of bound");
  }
  expect(repro(keys, kernel, "idle"), 1, "never written");
  expect(repro(keys, kernel, "abort"), 1, "signal 6");
  expect(repro(keys, kernel, "stray_write"), 1, "wrote outside of o");
  expect(repro(keys, kernel, "unsupported"), 3, "ggml_backend_supports_op says no");
}

TEST_F(Ggml, IsNotCheckedAtAnotherPrecisionOrWithoutMemory) {
  const std::string kernel = "ggml:cpu:" + altered("libggml-cpu-variant.so");
  expect(repro("tq=2 d=64", kernel, "precision"), 3, "ggml_prec_set_acc declines GGML_PREC_F32");
  expect(repro("tq=2 d=64", kernel, "precision ATTNCHECK_GGML_PREC=default"), 0, "PASS");
  expect(repro("tq=2 d=64", kernel, "memory"), 3, "OUT OF MEMORY");
}

TEST_F(Ggml, NeedsEachOfItsRoundings) {
  const auto with = [](const std::string& keys, const std::string& profile) {
    expect(repro("tq=8 tk=40 d=64 " + keys), 0, "PASS");
    return repro("tq=8 tk=40 d=64 " + keys + " --profile " + profile);
  };
  expect(with("k.dtype=q8_0 v.dtype=q8_0", "fp32"), 1, "but fits fp32+q8_query");
  expect(with("v.dtype=fp32", "fp32+q8_query+fp16_value_sums"), 1, "out of bound");
  expect(with("k.dtype=fp32", "fp32+q8_query+cast_query"), 1, "out of bound");
}

TEST_F(Ggml, RefusesWhatItCannotBeGivenExactly) {
  expect(repro("tq=2 d=64 bias=full bias.dtype=fp32"), 3, "which is fp16");
  expect(repro("tq=2 d=64 alibi=random"), 3, "standard slopes");
  expect(repro("tq=2 d=64 alibi=standard bias=full"), 3, "multiply a bias");
  expect(repro("tq=2 tk=2049 d=64 alibi=standard"), 0, "PASS");
  expect(repro("tq=2 tk=2050 d=64 alibi=standard"), 3, "past 2048");
  expect(repro("tq=2 d=64 k.stride_d=2"), 3, "rows are contiguous");
}

}  // namespace
}  // namespace attncheck::test
