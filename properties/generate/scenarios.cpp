// The scenarios, and the table that says when each is drawn.
#include "properties/generate/scenarios.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck::inline properties {
namespace {

constexpr double kLargeBudget = 1e9;  // about a second of reference on one core

// An accumulator that is too narrow stands out from legitimate rounding only after some hundred
// tiles. Such a sum is cheap when the other length is short.
Case long_sum(Draw& draw, int64_t turn) {
  draw.budget *= 8;
  const std::string& name = draw.in_turn({Axis::token}, turn).name;
  return draw.plain_case(draw.between(16, 24), 16).with(name, draw.between(8192, 12000));
}

// An error of a percent shows only over many rows of a well-conditioned problem: wide heads, and
// sums of some dozen terms. A numeric option takes its default and its first alternative in turn.
Case many_rows(Draw& draw, int64_t turn) {
  draw.budget *= 4;
  Case c = draw.plain_case(draw.between(56, 64), 128).with("dtype", turn % 4 < 3 ? "bf16" : "fp16");
  for (const auto& dimension : draw.signature.dimensions) {
    if (dimension.axis == Axis::head) c = c.with(dimension.name, 8);
  }
  for (const Option& option : draw.signature.options) {
    if (option.numeric && !option.opt_in && turn % 2 == 0)
      c = c.with(option.name, option.choices[1]);
  }
  return c;
}

// A tensor with one value for each token gives the tests over many elements one draw for each head.
Case many_heads(Draw& draw, int64_t /*turn*/) {
  Case c = draw.plain_case(1, 16).with("dtype", "bf16").with("inputs", "positive");
  for (const auto& [name, axis, fallback] : draw.signature.dimensions) {
    if (axis == Axis::batch || axis == Axis::head) c = c.with(name, 8);
  }
  return c;
}

bool is_state(const Option& option) {
  return option.name == "initial_state" || option.name == "final_state";
}

// A step or three between two states is the best-conditioned case of a recurrence, and a gradient
// with one value for each head needs hundreds of heads. Each kind comes with two patterns.
Case few_steps(Draw& draw, int64_t turn) {
  enum Kind { states, tensors, switches, three_tokens, small_scale, kinds };
  const auto kind = Kind(turn / 2 % kinds);
  draw.budget *= 4;
  // Without heads, each channel is a scan with one value for each token. The errors of a lone value
  // count as coherent, and the tests over many elements skip them, so one kind gets three tokens.
  const bool by_heads = draw.has(Axis::head);
  const bool longer = kind == three_tokens || (!by_heads && kind == switches);
  Case c = draw.plain_case(longer ? 3 : 1, 16).with("dtype", "bf16");
  c = c.with("inputs", turn % 2 == 0 ? "uniform" : "positive");
  const int64_t count = (by_heads ? 512 : 128) * int64_t{kind == small_scale ? 2 : 1};
  for (const auto& [name, axis, fallback] : draw.signature.dimensions) {
    if (axis == (by_heads ? Axis::head : Axis::batch)) c = c.with(name, count);
  }
  for (const Option& option : draw.signature.options) {
    // A small scale keeps GSA's softmax flat, so that a 1% error in dq is visible.
    if (kind == small_scale && option.name == "scale") c = c.with(option.name, "0.03");
    if (option.choices.size() != 2 || !contains(draw.kernel.options, option.name)) continue;
    const auto brings = [&](const Operand& x) { return contains(x.needs, option.name); };
    if (is_state(option) || kind == switches ||
        (kind == tensors && std::ranges::any_of(draw.signature.operands, brings))) {
      c = c.with(option.name, option.choices[1]);
    }
  }
  return c;
}

// A few queries, whose windows start on both sides of the edge of a tile.
Case window_at_edge(Draw& draw, int64_t /*turn*/) {
  constexpr int64_t kEdge = 256;
  const int64_t width = draw.between(2, 30);
  Case c = draw.plain_case(4, 32).with(draw.in_turn({Axis::token}, 1).name, kEdge + width + 2);
  for (const Option& option : draw.signature.options) {
    if (option.counts_tokens && contains(draw.kernel.options, option.name)) {
      c = c.with(option.name, width);
    }
  }
  return c;
}

// Rounding to 16 bits hides nearly every change in the last bit of an fp32 sum, unless the sum
// cancels. With `negative`, one channel of the keys is constant, and its gradient cancels. The gain
// spreads the terms over enough binades that their sum is not exact.
Case cancelling_sums(Draw& draw, int64_t /*turn*/) {
  draw.budget *= 2;
  return draw.plain_case(draw.between(257, 290), 16).with("inputs", "negative").with("gain", 2);
}

// Scores so large that one ulp of them overflows exp.
Case huge_scores(Draw& draw, int64_t /*turn*/) {
  return draw.plain_case(draw.between(1, 40), 64)
      .with("dtype", "bf16")
      .with("inputs", "constant")
      .with("gain", 133120);
}

// A grid's second and third sizes end at 65535, and so does a 16-bit index.
template <Axis axis>
Case past_16_bits(Draw& draw, int64_t turn) {
  draw.budget = kLargeBudget;
  const bool tokens = axis == Axis::token;
  const int64_t beyond = tokens ? draw.pick({64, 300, 500}) : draw.pick({0, 1, 64, 500});
  draw.pin(draw.in_turn({axis}, turn).name, 65536 + beyond);
  Case c = draw.small_case();
  if (!tokens) return c;
  // A mask could hide the far tokens, and among thousands of terms in a sum only a probe shows one.
  if (draw.index < 256 || draw.one_in(2)) {
    for (const auto& option : draw.signature.options) c = c.without(option.name);
    return c.with("inputs", "dominant");
  }
  return c;
}

// Too large to check whole.
Case long_both_ways(Draw& draw, int64_t /*turn*/) {
  draw.budget = kLargeBudget;
  Case c = draw.small_case();
  for (const auto& dimension : draw.signature.dimensions) {
    if (dimension.axis == Axis::token) c = c.with(dimension.name, 32768 + draw.between(1, 300));
  }
  return c.with("sample", 1021).with("inputs", draw.pick({"dominant", "peaked", "normal"}));
}

std::vector<const Operand*> batched_optional_inputs(const Draw& draw) {
  auto inputs = draw.optional_inputs();
  std::erase_if(inputs, [](const Operand* x) { return x->dimensions.size() != Index{}.size(); });
  return inputs;
}

// The n-th optional input that has a batch axis, with its second sequence past 2^31.
Case far_optional_input(Draw& draw, int64_t n) {
  const auto inputs = batched_optional_inputs(draw);
  const Operand& input = *inputs[n % std::ssize(inputs)];
  const Option& option = find_named(draw.signature.options, "option", input.needs[0]);
  Case c = draw.settled(draw.plain_case(8, 32)
                            .with(draw.dimension(Axis::batch).name, 2)
                            .with(option.name, option.choices[1]));
  pad(c, input, 'b', int64_t{1} << 31, draw.kernel);
  return c;
}

// Beside the rounding of P to fp8, a short accumulator shows only at a real context's length, and
// where V has a mean and the scores are small, as with `largest`. The longer, the clearer.
Case long_fp8_sum(Draw& draw, int64_t /*turn*/) {
  draw.budget = kLargeBudget;
  draw.require("fp8_query=yes");
  const Case c = draw.settled(draw.plain_case(1, 16).with("inputs", "largest"));
  int64_t keys = 1 << 18;
  while (keys > 1 && (!holds(draw.conditions(), c.with("tk", keys)) ||
                      draw.kernel.op->work(c.with("tk", keys)) > 2 * kLargeBudget)) {
    keys /= 2;
  }
  return c.with("tk", keys);
}

// DeepSeek's heads, whole or as one of eight GPUs has them.
Case latent_heads(Draw& draw, int64_t turn) {
  draw.budget *= 16;
  draw.require("mla=yes hkv=1");
  draw.pin("d", 576);
  draw.pin("dv", 512);
  draw.pin("hq", turn % 2 == 0 ? 16 : 128);
  const Case c = draw.any_case().with("b", 2).with("tq", 1);
  return c.with("tk", draw.between(60, 140));
}

// A dense pool whose pages in use lie past 2^32 elements, or past 2^31.
Case far_pool(Draw& draw, int64_t turn) {
  draw.pin("pool_start", int64_t{1} << (32 - turn % 2));
  draw.require("dv=d");
  return draw.plain_case(draw.between(1, 40), 64).with("page", draw.pick({1, 16, 64}));
}

// For a scenario that is the same in every turn.
template <Case (*make)(Draw&, int64_t), int64_t turn>
Case always(Draw& draw, int64_t /*turn*/) {
  return make(draw, turn);
}

bool any(const Draw& /*draw*/) { return true; }
bool is_recurrent(const Draw& draw) {
  return std::ranges::any_of(draw.signature.options, is_state);
}
bool has_heads(const Draw& draw) { return draw.has(Axis::head); }
bool on_gpu(const Draw& draw) { return draw.kernel.device != "host"; }
bool has_batched_input(const Draw& draw) { return !batched_optional_inputs(draw).empty(); }
bool takes(const Draw& draw, const char* option) { return contains(draw.kernel.options, option); }
bool takes_fp8_query(const Draw& draw) { return takes(draw, "fp8_query"); }
bool takes_mla(const Draw& draw) { return takes(draw, "mla"); }
bool takes_any_pool(const Draw& draw) { return takes(draw, "pool_start"); }

// Where two fall on one index, the earlier takes it.
constexpr auto kScenarios = std::to_array<Scenario>({
    {"accuracy", "window at a tile's edge", 128, 121, window_at_edge},
    {"accuracy", "few steps between states", 16, 9, few_steps, is_recurrent},
    {"accuracy", "many heads of one token", 64, 4, many_heads},
    {"accuracy", "many rows", 32, 20, many_rows},
    {"accuracy", "long sum", 32, 12, long_sum},
    {"accuracy", "long sum in fp8", 256, 17, long_fp8_sum, takes_fp8_query},
    {"accuracy", "latent heads", 128, 7, latent_heads, takes_mla},
    {"determinism", "cancelling sums", 8, 2, cancelling_sums},
    {"range", "huge scores", 64, 45, huge_scores},
    {"limits", "queries past 2^16", 256, 6, always<past_16_bits<Axis::token>, 0>, any,
     kLongPatience},
    {"limits", "batch past 2^16", 256, 10, always<past_16_bits<Axis::batch>, 0>, any,
     kLongPatience},
    {"limits", "heads past 2^16", 256, 14, past_16_bits<Axis::head>, has_heads, kLongPatience},
    {"limits", "keys past 2^16", 256, 18, always<past_16_bits<Axis::token>, 1>, any, kLongPatience},
    {"limits", "long both ways", 256, 22, long_both_ways, on_gpu, kLongPatience},
    {"limits", "an optional input past 2^31", 256, 29, always<far_optional_input, 7>,
     has_batched_input},
    {"limits", "the next one past 2^31", 256, 33, always<far_optional_input, 8>, has_batched_input},
    {"limits", "a pool past 2^32", 64, 3, far_pool, takes_any_pool},
});

}  // namespace

std::span<const Scenario> scenarios() { return kScenarios; }

const Scenario* scenario_for(std::string_view property, const Draw& draw) {
  const auto* found = std::ranges::find_if(kScenarios, [&](const Scenario& x) {
    return x.property == property && draw.index % x.period == x.first &&
           draw.attempt < x.patience && x.suits(draw);
  });
  return found == kScenarios.end() ? nullptr : found;
}

}  // namespace attncheck::inline properties
