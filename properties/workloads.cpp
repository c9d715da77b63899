// workloads: the batches that real models are trained and served with, at their own heads.
#include <algorithm>
#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/cost.hpp"
#include "properties/generate/features.hpp"
#include "properties/models/models.hpp"
#include "properties/ordinary.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

enum class Stage { decode, training, prefill, mixed };
constexpr int64_t kStages = 4;

constexpr int64_t kShortest = kShortestOfTwoTiles;  // of a case that is made smaller
constexpr int64_t kSmallHeadDim = 16;

// The names of a signature's batch and lengths. A recurrence has one length for both.
struct Names {
  std::string batch;
  std::string queries;
  std::string keys;

  explicit Names(const Signature& signature) : batch(signature.dimensions[0].name) {
    for (const Dimension& x : signature.dimensions) {
      if (x.axis != Axis::token) continue;
      if (queries.empty()) queries = x.name;
      keys = x.name;
    }
  }
};

// The layers take turns, until the kernel turns one down.
const Layer* next_layer(Draw& draw, bool named) {
  std::vector<const Layer*> own;
  for (const Layer& layer : named ? draw.layers : usual_layers()) {
    if (layer.shape.signature == &draw.signature) own.push_back(&layer);
  }
  if (own.empty()) return nullptr;
  constexpr int64_t kStep = 7919;  // a prime, so that a short run meets all parts of the table
  const int64_t turn = named ? draw.index / kStages : (draw.index + draw.shift) % kStep * kStep;
  return draw.attempt == 0 ? own[turn % std::ssize(own)] : draw.pick(own);
}

// A batch whose blocks just fill the multiprocessors is where kernels change their schedule.
int64_t decode_batch(Draw& draw, const Case& c) {
  if (!draw.one_in(3) || !draw.has(Axis::head)) return draw.spread(1, 512);
  const int64_t heads = c.integer(draw.dimension(Axis::head).name);
  const int64_t blocks = draw.pick(kMultiprocessors) * draw.between(1, 2);
  return std::max<int64_t>(draw.near(blocks / heads), 1);
}

// At the sizes that it would have in production, which may be far too large to check.
Case with_sizes(Draw& draw, Case c, const Layer& layer, Stage stage) {
  const auto [batch, queries, keys] = Names(draw.signature);
  const int64_t most_queries = layer.shape.integer(queries);
  const int64_t most_keys = layer.shape.integer(keys);
  const int64_t context = draw.spread(
      std::min(std::max<int64_t>(1024, layer.least_keys() + kShortest), most_keys), most_keys);
  int64_t length = context;
  if (stage == Stage::decode) {
    c = c.with(batch, decode_batch(draw, c));
    length = draw.one_in(4) ? draw.between(2, kLongestDraft) : 1;
  } else if (stage == Stage::mixed) {
    c = c.with(batch, draw.spread(4, 256));
    length = draw.spread(16, 512);
  } else {
    c = c.with(batch, draw.spread(1, stage == Stage::training ? 32 : 4));
    // A long prompt is fed in chunks, each of which attends to all that came before.
    if (stage == Stage::prefill && !draw.one_in(3)) length = draw.spread(64, 2048);
  }
  return c.with(keys, context).with(queries, std::min({length, most_queries, context}));
}

// How a server stores its sequences. What the kernel does not take is dropped afterwards.
Case with_storage(Draw& draw, Case c, Stage stage) {
  const auto set = [&](const std::string& key, const std::string& value) {
    if (contains(draw.kernel.options, key)) c = c.with(key, value);
  };
  if (stage == Stage::mixed || draw.one_in(2))
    set("varlen", stage == Stage::decode && draw.one_in(2) ? "padded" : "packed");
  if (stage == Stage::training) return c;
  c = c.with("grad", "none");
  set("initial_state", "given");
  set("final_state", "yes");
  if (stage == Stage::decode) set("pad_slot", "-1");
  if (stage == Stage::decode && tokens_of(c) > 1) set("drafts", "yes");
  if (!draw.one_in(3)) set("page", draw.pick({"1", "16", "16", "16", "64", "256", "480"}));
  if (!contains(draw.kernel.options, "fp8") || !draw.one_in(4)) return c;
  for (const Operand& x : draw.signature.operands) {
    if (contains(x.narrow, "fp8")) c = c.with(x.name + ".dtype", "fp8");
  }
  return c;
}

// Halves sizes until the case is within its budget, and each length keeps its tail. The lengths go
// first, down to floors that are drawn, so that some cases stay wide, some long and some both.
Case affordable(Draw& draw, Case c, const Layer& layer, double budget) {
  const auto [batch, queries, keys] = Names(draw.signature);
  const auto halve = [&](const std::string& name, int64_t least) {
    const int64_t size = c.integer(name);
    if (size <= least) return false;
    c = c.with(name, std::max(least, size >= 256 ? size / 128 * 64 + size % 64 : size / 2));
    return true;
  };
  // Only a context that is longer than a list of keys can fill it, so there the queries make room.
  const bool has_lists = c.meets({"topk"});
  const auto shorten = [&, &queries = queries, &keys = keys](int64_t least_queries,
                                                             int64_t least_keys) {
    const bool square = c.integer(queries) == c.integer(keys) && !has_lists;
    if (!square && halve(queries, least_queries)) return true;
    if (!halve(keys, least_keys)) return false;
    c = c.with(queries, square ? c.integer(keys) : std::min(c.integer(queries), c.integer(keys)));
    return true;
  };
  const int64_t least_queries = draw.pick({kShortest, 4 * kShortest});
  int64_t least_keys = draw.pick(
      {kShortest, kLongContext + kShortest, kLongContext + kShortest, int64_t{INT32_MAX}});
  least_keys = std::max(least_keys, layer.least_keys() + kShortest);
  while (cost_of(draw.kernel, sampled(draw.kernel, c, budget)) > budget) {
    if (!shorten(least_queries, least_keys) && !halve(batch, 1) &&
        !(has_lists ? shorten(1, layer.least_keys() + kShortest) : shorten(kShortest, kShortest)))
      break;
  }
  return sampled(draw.kernel, c, budget);
}

// A window hides nothing in a sequence that is no longer than itself, so it shrinks with that.
Case with_window_in_reach(Draw& draw, Case c) {
  const int64_t keys = tokens_of(c);
  for (const Option& x : draw.signature.options) {
    if (!x.counts_tokens || c.integer(x.name) + 2 <= keys) continue;
    std::erase_if(draw.domain,
                  [&](const Clause& y) { return y.text() == x.name + "=" + c.text(x.name); });
    c = c.with(x.name, draw.between(keys / 4, keys / 2));
  }
  return c;
}

// The first sequence is the longest. In a mixed batch, most of the others decode.
Case with_uneven_lengths(Draw& draw, Case c, Stage stage) {
  if (draw.signature.ragged.empty() || c.text("varlen") == "none") return c;
  const auto [batch, queries, keys] = Names(draw.signature);
  // Sampling counts from the longest sequence's end, and must reach the first token of the others.
  const int64_t spare = (c.integer(queries) - 1) % c.integer("sample");
  const int64_t most_queries = c.integer(queries) - spare;
  const int64_t most_keys = c.integer(keys) - spare;
  c = c.with(queries, most_queries).with(keys, most_keys);
  const int64_t odds_of_prompt = draw.pick({4, 16});
  std::vector<int64_t> new_tokens{most_queries};
  std::vector<int64_t> all_tokens{most_keys};
  while (std::ssize(new_tokens) < std::min(kPeriodOfLengths, c.integer(batch))) {
    const int64_t some = stage == Stage::decode ? most_queries : draw.between(1, most_queries);
    new_tokens.push_back(stage == Stage::mixed && !draw.one_in(odds_of_prompt) ? 1 : some);
    const bool cached = most_queries < most_keys;
    all_tokens.push_back(cached ? draw.between(new_tokens.back(), most_keys) : new_tokens.back());
  }
  return with_lengths(with_lengths(c, keys, all_tokens), queries, new_tokens);
}

void require(Draw& draw, const Where& where) {
  draw.domain.insert(draw.domain.end(), where.begin(), where.end());
}

Case draw_for_workloads(Draw& draw) {
  const bool named = !draw.layers.empty();
  const Layer* layer = next_layer(draw, named);
  Case c = draw.plain_case(1, kSmallHeadDim);
  if (layer == nullptr) {
    draw.require("seed<0");
    return c;
  }
  // On the host, a small head dim buys a larger batch and longer sequences.
  const bool may_narrow =
      !named || allows(draw.conditions(), draw.signature, layer->sizes(Axis::channel)[0].key,
                       std::to_string(kSmallHeadDim));
  const bool narrow = draw.kernel.device == "host" && !draw.one_in(named ? 2 : 4) && may_narrow;
  // A kernel that takes few of the table's layers as they are still gets their heads.
  const bool exact = named || draw.attempt < kPatience;
  require(draw, layer->sizes(Axis::head));
  if (exact) require(draw, layer->options());
  if (exact && !narrow) require(draw, layer->sizes(Axis::channel));
  // That includes a latent cache. A kernel that takes none gets V as a tensor of its own.
  for (const auto& [key, value] : layer->shape.keys) {
    if (contains(names_of(draw.signature.options), key)) c = c.with(key, value);
  }
  c = c.with("dtype", draw.one_in(4) ? "fp16" : "bf16");
  // Among thousands of keys, only a few large weights show that one is missing.
  c = c.with("inputs",
             draw.one_in(2) ? draw.pick({"dominant", "peaked"}) : draw.any_case().text("inputs"));

  const auto stage = Stage((draw.index + draw.attempt / 2) % kStages);
  draw.budget = INFINITY;
  c = with_storage(draw, with_sizes(draw, draw.settled(c), *layer, stage), stage);
  c = affordable(draw, draw.settled(c), *layer, budget_at_scale(draw));
  return with_window_in_reach(draw, with_uneven_lengths(draw, draw.settled(c), stage));
}

bool is_in_some_model(const Signature& signature) {
  return std::ranges::any_of(listed_layers(),
                             [&](const Layer& x) { return x.shape.signature == &signature; });
}

}  // namespace

extern const Property kWorkloads{
    .name = "workloads",
    .summary = "training, prefill, decoding and mixed batches, at the heads of real models",
    .weight = 2,
    .draw = draw_for_workloads,
    .check = check_accuracy,
    .suits = is_in_some_model};

}  // namespace attncheck::inline properties
