// accuracy: every element of every output and gradient lies within its bound.
#include <algorithm>

#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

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
Case many_heads(Draw& draw) {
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
  Case c = draw.plain_case(kind == three_tokens ? 3 : 1, 16).with("dtype", "bf16");
  c = c.with("inputs", turn % 2 == 0 ? "uniform" : "positive");
  const bool has_heads = draw.has(Axis::head);
  const int64_t count = (has_heads ? 512 : 128) * int64_t{kind == small_scale ? 2 : 1};
  for (const auto& [name, axis, fallback] : draw.signature.dimensions) {
    if (axis == (has_heads ? Axis::head : Axis::batch)) c = c.with(name, count);
  }
  for (const Option& option : draw.signature.options) {
    // It flattens a softmax between two scans.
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
Case window_at_edge(Draw& draw) {
  constexpr int64_t kEdge = 256;
  const int64_t width = draw.between(2, 30);
  Case c = draw.plain_case(4, 32).with(draw.in_turn({Axis::token}, 1).name, kEdge + width + 2);
  for (const Option& option : draw.signature.options) {
    if (option.most == INT32_MAX && contains(draw.kernel.options, option.name)) {
      c = c.with(option.name, width);
    }
  }
  return c;
}

Case draw_case(Draw& draw) {
  if (draw.index % 128 == 121 && draw.attempt < 10) return window_at_edge(draw);
  const bool recurrent = std::ranges::any_of(draw.signature.options, is_state);
  if (recurrent && draw.index % 16 == 9 && draw.attempt < 10)
    return few_steps(draw, draw.index / 16);
  if (draw.index % 64 == 4 && draw.attempt < 10) return many_heads(draw);
  if (draw.index % 32 == 20 && draw.attempt < 10) return many_rows(draw, draw.index / 32);
  const bool long_turn = draw.index % 32 == 12 && draw.attempt < 10;
  return long_turn ? long_sum(draw, draw.index / 32) : draw.any_case();
}

}  // namespace

void check_accuracy(Trial& trial) { trial.judge(trial.run(trial.call())); }

extern const Property kAccuracy{.name = "accuracy",
                                .summary = "every output and gradient is within its bound",
                                .weight = 8,
                                .draw = draw_case,
                                .check = check_accuracy};

}  // namespace attncheck::inline properties
