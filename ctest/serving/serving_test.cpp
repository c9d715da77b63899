// The stored tensors of the serving options, impossible indices, and the 8-bit roundings.
#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/storage.hpp"
#include "reference/operator.hpp"

namespace attncheck {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Case with(const std::string& keys) { return parse_case("softmax_attention grad=none " + keys); }

Array stored(const Case& c, const char* name) { return to_stored(c, c.operand(name), {}, NAN); }

test::Ran repro(const std::string& keys, const std::string& flags) {
  return test::attncheck(
      {"repro", with(keys).line(), "--device", "host", "--kernel", "serving", "--profile", flags});
}

TEST(Pages, TheCsrTableNamesThePagesOfTheBlockTable) {
  const Case c =
      with("b=3 tq=1 tk=40 d=4 page=16 csr=yes varlen=padded lengths_k=33/0/16 pool_start=65");
  EXPECT_THAT(stored(c, "page_indptr").values, ElementsAre(0, 3, 3, 4));
  EXPECT_THAT(stored(c, "last_page_len").values, ElementsAre(1, 0, 16));
  const auto blocks = stored(c, "block_table").values;
  EXPECT_THAT(stored(c, "page_indices").values,
              ElementsAre(blocks[0], blocks[1], blocks[2], blocks[6]));
  EXPECT_GE(std::ranges::min(blocks), 2);  // 65 elements take two pages of 64
}

TEST(Pages, OnlyWholePagesThatNoQueryReachesAreFreed) {
  const auto first_live_key = [](const std::string& keys) {
    const Case c = with("tk=64 d=1 page=16 freed=poison " + keys);
    const auto k = from_stored(c, c.operand("k"), stored(c, "k")).values;
    const auto live = std::ranges::find_if_not(k, [](double x) { return std::isnan(x); });
    EXPECT_TRUE(std::all_of(live, k.end(), [](double x) { return std::isfinite(x); }));
    return live - k.begin();
  };
  EXPECT_EQ(first_live_key("tq=1"), 0);
  EXPECT_EQ(first_live_key("tq=1 window_left=15"), 48);
  EXPECT_EQ(first_live_key("tq=1 window_left=16"), 32);
  EXPECT_EQ(first_live_key("tq=2 window_left=15"), 32);
  EXPECT_EQ(first_live_key("tq=1 attention_chunk=40"), 32);
  EXPECT_EQ(first_live_key("tq=1 window_left=0 causal=top_left"), 0);
}

TEST(Trees, SiblingsShareAPositionAndDoNotSeeEachOther) {
  const Arrays inputs = make_inputs(with("tq=3 tk=5 d=1 tree=flat"));
  EXPECT_THAT(inputs.at("tree_positions").values, ElementsAre(2, 3, 3));
  EXPECT_THAT(inputs.at("tree_mask").values, ElementsAre(1, 1, 1, 0, 0,  //
                                                         1, 1, 1, 1, 0,  //
                                                         1, 1, 1, 0, 1));
}

TEST(Lists, RepeatsAndHolesComeOnlyWhenAskedFor) {
  const auto kinds = [](const std::string& keys) {
    const Array indices = stored(with("tq=40 tk=50 d=1 topk=16 " + keys), "indices");
    std::set<std::string> found;
    for (int64_t t = 0; t < 40; ++t) {
      const std::span list(&indices[{0, t}], 16);
      for (size_t i = 1; i < list.size(); ++i) {
        if (list[i] >= 0 && list[i - 1] < 0) found.insert("hole");
        if (list[i] >= 0 && std::ranges::count(list, list[i]) > 1) found.insert("repeat");
      }
      if (std::ranges::max(list) < 0) found.insert("empty");
    }
    return found;
  };
  EXPECT_THAT(kinds(""), ElementsAre());
  EXPECT_THAT(kinds("lists=holes"), ElementsAre("empty", "hole"));
  EXPECT_THAT(kinds("repeated=twice"), ElementsAre("repeat"));
}

TEST(Lists, AnImpossibleInputIsRefusedWithItsPlace) {
  const Case c = with("b=2 tq=3 tk=9 d=4 topk=2 topk_length=yes tree=flat");
  const auto spoil = [&](const char* name, const Index& at, double value) {
    return [=] {
      Arrays inputs = make_inputs(c);
      inputs.at("topk_length")[{1, 2}] = 2;
      inputs.at(name)[at] = value;
      return operator_of(c).evaluate(c, inputs, numerics_for(c, "default"), 1);
    };
  };
  const auto refused = [](const char* words) {
    return ThrowsMessage<UsageError>(HasSubstr(words));
  };
  EXPECT_THAT(spoil("indices", {1, 2, 0, 1}, 9), refused("indices[b=1 t=2 h=0 d=1] is 9"));
  EXPECT_THAT(spoil("indices", {1, 2, 0, 1}, 8), refused("repeated=once or repeated=twice"));
  EXPECT_THAT(spoil("topk_length", {0, 1}, 3), refused("topk_length[b=0 t=1] is 3"));
  EXPECT_THAT(spoil("tree_positions", {1, 0}, 5), refused("tree_positions[b=1 t=0] is 5"));
}

TEST(Cases, KeysThatDoNotFitSayWhy) {
  for (const auto& [keys, words] : std::map<std::string, std::string>{
           {"q.dtype=fp8", "give fp8_query=yes"},
           {"mla=yes v.offset=8", "v.offset cannot go with mla=yes"},
           {"topk=2 indices.stride_b=0", "cannot be broadcast"},
           {"append=yes rotary_dim=32", "d=16 is outside d>=rotary_dim"},
           {"append=yes rotary_dim=7", "not a multiple of 2"},
           {"page=1 pool_start=68719476736", "more than 2^31 slots"}}) {
    EXPECT_THAT([&keys = keys] { with("tq=2 d=16 " + keys); },
                ThrowsMessage<UsageError>(HasSubstr(words)));
  }
}

TEST(Fp8, RoundedWeightsMustBeDeclared) {
  const std::string keys = "tq=4 tk=100 d=32 fp8_query=yes k.dtype=fp8 v.dtype=fp8 o.dtype=fp32";
  EXPECT_EQ(repro(keys, "fp32+weights").status, 1);
  EXPECT_EQ(repro(keys, "fp32+fp8_weights").status, 0);
  EXPECT_EQ(repro(keys, "default").status, 0);
}

}  // namespace
}  // namespace attncheck
