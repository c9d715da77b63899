// What `combinations` and `workloads` reach, and what the verdict says of it.
#include <gmock/gmock.h>

#include "fixtures/text.hpp"
#include "properties/models/models.hpp"
#include "properties/ordinary.hpp"
#include "properties/property.hpp"
#include "runner/results/coverage.hpp"

namespace attncheck {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Kernel kernel_on(const char* device, const char* op = "softmax_attention") {
  return {
      .op = &find_operator(op),
      .device = device,
      .options = split(op == std::string("softmax_attention")
                           ? "window_left window_right softcap alibi sinks varlen page splits fp8"
                           : "varlen initial_state final_state"),
      .has_backward = true};
}

std::vector<Case> drawn(const Kernel& kernel, const char* property, int count,
                        const std::vector<Layer>& layers = {}) {
  std::vector<Case> cases;
  for (int i = 0; i < count; ++i) {
    if (auto c = generate(kernel, find_property(property), {}, 5, i, layers)) cases.push_back(*c);
  }
  return cases;
}

int64_t count_where(const std::vector<Case>& cases, const std::string& text) {
  const Where where = parse_where(*cases.at(0).signature, text);
  return std::ranges::count_if(cases, [&](const Case& c) { return holds(where, c); });
}

TEST(Combinations, BringEachSizeTogetherWithEachOptionAndDtype) {
  const auto cases = drawn(kernel_on("cuda"), "combinations", 300);
  for (const std::string size : {"tk>4096", "tk>65536", "tq>1024", "b>8 b<=64", "b>64", "hq>128"}) {
    for (const char* other : {"causal!=none", "window_left>=0", "softcap>0", "sinks=yes", "page>0",
                              "varlen!=none", "k.dtype=fp8", "dtype=fp16", "hkv<hq", "d>=64"}) {
      EXPECT_GT(count_where(cases, size + " " + other), 0) << size << " " << other;
    }
  }
}

TEST(Combinations, ReachProductsOfSizesAndKeepTheGradientsOfLargeCases) {
  const auto cases = drawn(kernel_on("cuda"), "combinations", 240);
  for (const char* large : {"b>16 tk>1024", "b>16 hq>16", "hq>16 tq>256", "tq>1024 hkv<hq grad=all",
                            "page=1,3 tk>16384", "b>22 tq>64 lengths_q!=full,drawn,nonempty"}) {
    EXPECT_GT(count_where(cases, large), 1) << large;
  }
}

TEST(PairCoverage, CountsOnlyPairsThatOneCaseHad) {
  PairCoverage pairs;
  pairs.add(parse_case("hgrn t=1 d=16 dtype=fp16"));
  pairs.add(parse_case("hgrn t=200 d=16 dtype=bf16"));
  EXPECT_THAT(pairs.describe(), HasSubstr("11 of the 13 ways"));
  EXPECT_THAT(pairs.missing(),
              ElementsAre("t=1 with: dtype=bf16", "t from 129 to 1024 with: dtype=fp16"));
}

TEST(Coverage, HasAGapWhereEveryCaseWithOneSettingWasWeak) {
  for (const char* setting : {"causal=top_left", "causal=none", "softcap=2 causal=bottom_right"}) {
    Coverage coverage;
    const Case weak = parse_case(std::string("softmax_attention tq=99 d=32 grad=none ") + setting);
    const Case other = weak.with("causal", "bottom_right").without("softcap");
    for (int i = 0; i < 40; ++i) {
      coverage.add({.c = other, .outcome = Outcome::pass});
      coverage.add({.c = weak, .outcome = Outcome::pass, .weak = true});
    }
    EXPECT_THAT(coverage.gaps(),
                ElementsAre(HasSubstr("every case with " + split(setting, "=")[0])));
    coverage.add({.c = weak, .outcome = Outcome::pass});
    EXPECT_THAT(coverage.gaps(), ElementsAre());
  }
}

// A default run on a GPU has 160.
TEST(Workloads, KeepTheLayersWholeOnAGpuAndOftenHaveALongContext) {
  const auto cases = drawn(kernel_on("cuda"), "workloads", 160);
  ASSERT_EQ(cases.size(), 160);
  std::vector<Case> whole;
  for (const Case& c : cases) {
    const Layer* layer = layer_of(c, usual_layers());
    ASSERT_NE(layer, nullptr) << c.line();
    if (layer->is_shape_of(c)) whole.push_back(c);
    EXPECT_EQ(is_edge(c), c.integer("tk") > kLargestGrid) << c.line();
    EXPECT_LT(c.integer("window_left") + 1, c.integer("tk")) << c.line();
  }
  EXPECT_GE(whole.size(), 100);
  EXPECT_GE(count_where(whole, "tk>=2048"), 50);
  for (const char* batch : {"tq=1 b>16 page>0", "tq>256 tk=tq grad!=none", "tq>64 tk>tq",
                            "b>8 tq>4 varlen=packed lengths_q!=full"}) {
    EXPECT_GT(count_where(cases, batch), 0) << batch;
  }
}

TEST(Workloads, KeepTheHeadsOfAModelWhereTheKernelTakesNoneOfItsHeadDims) {
  Kernel narrow = kernel_on("cuda");
  narrow.domain = parse_where(narrow.op->signature, "d=32 dv=32");
  const auto cases = drawn(narrow, "workloads", 10);
  ASSERT_EQ(cases.size(), 10);
  for (const Case& c : cases) EXPECT_NE(layer_of(c, usual_layers()), nullptr) << c.line();
  EXPECT_TRUE(drawn(narrow, "workloads", 1, find_model("llama-3.1-8b", 1)).empty());
}

TEST(Workloads, GiveALatentCacheAndListsToAKernelThatTakesThem) {
  Kernel kernel = kernel_on("cuda");
  kernel.lacks = parse_where(kernel.op->signature, "mla=no topk=0");
  const auto dense = drawn(kernel, "workloads", 8, find_model("deepseek-v3", 8));
  EXPECT_EQ(count_where(dense, "d=576 mla=no"), 4);
  EXPECT_TRUE(drawn(kernel, "workloads", 1, find_model("deepseek-v3.2", 1)).empty());
  kernel.lacks.clear();
  kernel.options = {"mla", "topk"};
  const auto latent = drawn(kernel, "workloads", 8, find_model("deepseek-v3", 8));
  EXPECT_EQ(count_where(latent, "d=576 mla=yes"), 4);
  EXPECT_EQ(count_where(latent, "d=192 mla=no"), 4);
  const auto sparse = drawn(kernel, "workloads", 16, find_model("deepseek-v3.2", 1));
  EXPECT_EQ(count_where(sparse, "hq=128 d=576 mla=yes topk=2048 tk>2048"), 16);
}

TEST(Scenarios, SumsStayLongForAKernelOfWideHeads) {
  Kernel kernel = kernel_on("host");
  kernel.options = {"fp8", "fp8_query"};
  kernel.domain = parse_where(kernel.op->signature, "d=128 dv=128");
  const auto cases = drawn(kernel, "accuracy", 45);
  EXPECT_EQ(count_where(cases, "tk=262144 fp8_query=yes"), 1);
  EXPECT_GT(count_where(cases, "tq>=8192"), 0);
  EXPECT_GT(count_where(cases, "tk>=8192 tq>=16"), 0);
  kernel.domain = parse_where(kernel.op->signature, "d=128 dv=128 tk<=131072");
  EXPECT_EQ(count_where(drawn(kernel, "accuracy", 18), "tk=131072 fp8_query=yes"), 1);
}

TEST(Workloads, DrawEachLayerOfANamedModelAndNoOther) {
  const auto cases = drawn(kernel_on("cuda"), "workloads", 24, find_model("gemma-2-9b", 2));
  EXPECT_EQ(count_where(cases, "hq=8 hkv=4 d=256 softcap=50 tk<=8192"), 24);
  EXPECT_GT(count_where(cases, "window_left=4095 tk>4096"), 0);
  EXPECT_GT(count_where(cases, "window_left=-1"), 0);
  const auto linear =
      drawn(kernel_on("host", "gated_delta_rule"), "workloads", 8, find_model("qwen3-next-80b", 4));
  EXPECT_EQ(count_where(linear, "h=4 hv=8"), 8);
}

}  // namespace
}  // namespace attncheck
