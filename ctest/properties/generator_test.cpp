// What the generators reach, and how cases shrink.
#include <gtest/gtest.h>

#include <set>

#include "fixtures/placement.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/scenarios.hpp"
#include "properties/generate/shrink.hpp"
#include "properties/property.hpp"

namespace attncheck {
namespace {

std::vector<Case> drawn(const std::string& property, int count, const std::string& where = "",
                        const std::string& domain = "", const std::string& options = "") {
  const Operator& op = find_operator("softmax_attention");
  const Kernel kernel{.op = &op,
                      .device = "cuda",
                      .domain = parse_where(op.signature, domain),
                      .options = split(options),
                      .has_backward = true,
                      .guards_domain = true};
  std::vector<Case> cases;
  for (int i = 0; i < count; ++i) {
    const auto c =
        generate(kernel, find_property(property), parse_where(op.signature, where), 3, i);
    if (c) cases.push_back(*c);
  }
  return cases;
}

void expect_reached(const std::vector<Case>& cases, const std::vector<std::string>& execution) {
  for (const auto& text : execution) {
    const Where where = parse_where(*cases.at(0).signature, text);
    EXPECT_TRUE(std::ranges::any_of(cases, [&](const Case& c) { return holds(where, c); })) << text;
  }
}

const char* const kOptions =
    "window_left window_right softcap alibi sinks mask bias dropout varlen page splits k_scale fp8 "
    "q4_0";

TEST(Generator, CombinesOptInOptions) {
  expect_reached(drawn("accuracy", 600, "", "", kOptions),
                 {"varlen=packed lengths_k=drawn causal=bottom_right window_left>=0",
                  "page!=0 unused=poison k.dtype=q4_0", "k.dtype=fp8 k_scale!=1 v.dtype!=fp8",
                  "softcap>0 bias=per_head bias.grad=1", "dropout>0 sinks=yes mask!=none",
                  "varlen=none page=0 bias=none mask=none dropout=0"});
}

TEST(Generator, GivesEveryScenarioATurnWithinItsPeriod) {
  std::set<std::string_view> reached;
  for (const char* name : {"softmax_attention", "gla"}) {
    const Kernel kernel{.op = &find_operator(name),
                        .device = "cuda",
                        .options = split(kOptions + std::string(" fp8_query mla pool_start"))};
    for (const Scenario& x : scenarios()) {
      const Where anywhere;
      const Draw draw(kernel, anywhere, rc::Random(), x.first, 0);
      if (scenario_for(find_property(x.property).name, draw) == &x) reached.insert(x.name);
    }
  }
  EXPECT_EQ(reached.size(), scenarios().size());
}

TEST(Generator, SwitchesOnWhatAConditionNeeds) {
  for (const char* where : {"unused=poison", "bias.grad=1", "lengths_k=3/0/5", "page!=0 tq<=2"}) {
    EXPECT_EQ(drawn("accuracy", 30, where, "", kOptions).size(), 30) << where;
  }
}

TEST(Generator, KeepsToAConditionalDomain) {
  const auto cases = drawn("accuracy", 200, "", "bias!=none->bias.grad=0 page!=0->d=128", kOptions);
  expect_reached(cases, {"bias!=none q.grad=1", "page!=0", "page=0 d!=128"});
  for (const Case& c : cases) {
    EXPECT_FALSE(c.has(c.operand("dbias"))) << c.line();
    EXPECT_TRUE(c.text("page") == "0" || c.text("d") == "128") << c.line();
  }
}

TEST(Generator, GivesOnlyCasesThatTheirLinesRestore) {
  for (const Property& property : all_properties()) {
    const auto cases = drawn(std::string(property.name), 60, "", "", kOptions);
    EXPECT_EQ(cases.size(), 60) << property.name;
    EXPECT_EQ(cases, drawn(std::string(property.name), 60, "", "", kOptions));
    for (const Case& c : cases) EXPECT_EQ(parse_case(c.line()), c) << c.line();
  }
}

TEST(Generator, CombinesEdges) {
  expect_reached(drawn("accuracy", 800),
                 {"tq=1 tk>64", "tk%64=1 tk>64 causal=bottom_right hkv<hq",
                  "tq>tk causal=bottom_right", "hq>2 hkv=1", "d=256", "d%8!=0", "dv!=d", "scale=0",
                  "grad=k", "tk>1000", "inputs=dominant causal=top_left"});
}

TEST(Generator, ReachesEachSideOfEachLimit) {
  const auto cases = drawn("limits", 1000, "", "d<=200");
  expect_reached(cases, {"d=200", "d=201", "d=1", "d>512", "b=0", "tq=0", "tk=0", "b>65535",
                         "hq>65535", "sample>1"});
  for (const int bits : {31, 32}) {
    EXPECT_TRUE(std::ranges::any_of(cases, [&](const Case& c) {
      return place(c, c.operand("k")).span() >> bits == 1;
    })) << bits;
  }
}

TEST(Generator, MeetsNarrowConditions) {
  for (const char* text :
       {"tq<=2 d=128 tk%256=0", "hq=14 hkv>1 tk=tq dtype=fp16 causal!=none", "tq=5000 tk<3"}) {
    const auto cases = drawn("accuracy", 30, text);
    EXPECT_EQ(cases.size(), 30) << text;
    for (const Case& c : cases) EXPECT_TRUE(holds(parse_where(*c.signature, text), c)) << c.line();
  }
  EXPECT_TRUE(drawn("accuracy", 1, "d=64", "d<=32").empty());
}

TEST(Generator, MakesOneOptionFollowAnother) {
  const auto cases = drawn("accuracy", 200, "", "window_right=window_left", kOptions);
  for (const Case& c : cases) EXPECT_EQ(c.text("window_right"), c.text("window_left")) << c.line();
  expect_reached(cases, {"window_left>=1 causal=none"});
}

TEST(Shrinker, KeepsOnlyWhatTheFailureNeeds) {
  const Case large = parse_case(
      "softmax_attention b=3 hq=8 hkv=2 tq=700 tk=1025 d=128 dv=64 dtype=fp16 causal=top_left "
      "scale=0.3 "
      "inputs=peaked k.stride_t=4096 seed=9");
  const Where bug = parse_where(*large.signature, "tk%64=1 tk>64 hkv<hq causal=top_left");
  EXPECT_EQ(shrink(large, [&](const Case& c) { return holds(bug, c); }).line(),
            "softmax_attention hq=2 hkv=1 tq=1 tk=65 d=16 dtype=bf16 causal=top_left");
}

TEST(Shrinker, AlwaysEnds) {
  for (const Case& c : drawn("layout", 20)) {
    std::set<std::string> path;
    shrink(c, [&](const Case& next) {
      EXPECT_TRUE(path.insert(next.line()).second) << "a cycle through " << next.line();
      return !testing::Test::HasFailure();
    });
  }
}

}  // namespace
}  // namespace attncheck
