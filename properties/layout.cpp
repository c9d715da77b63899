// layout: results do not depend on where the elements lie, nor on where they lay in the last call.
#include <algorithm>

#include "properties/judge/repeats.hpp"
#include "properties/ordinary.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

constexpr int64_t kWays = 5;

// Offsets and gaps are multiples of `unit` elements.
void displace(Case& c, const Operand& operand, int64_t way, int64_t unit, Draw& draw) {
  const std::string axes = c.axes(operand);
  switch (way) {
    case 0:
      if (!operand.order.empty()) {
        std::string order = operand.order;
        std::swap(order[draw.between(0, std::ssize(order) - 2)],
                  order[draw.between(1, std::ssize(order) - 1)]);
        c.keys[operand.name + ".layout"] = order;
        return;
      }
      c.keys[operand.name + ".layout"] =
          draw.pick({"bhtd", "bthd", "tbhd", "htbd", "bhdt", "dthb"});
      return;
    case 1:
      c.keys[operand.name + ".offset"] = std::to_string(unit * draw.between(1, 3));
      return;
    case 2:
      if (operand.is_input()) {
        c.keys[operand.name + ".stride_" + draw.pick(axes)] = "0";
        return;
      }
      [[fallthrough]];
    default:
      const char axis = draw.pick(axes);
      pad(c, operand, axis, axis == 'd' || axis == 's' ? 1 : unit * draw.between(1, 5),
          draw.kernel);
  }
}

Case draw_for_layout(Draw& draw) {
  draw.require("contiguous=0");
  Case c = draw.settled(draw.any_case());
  // Every tensor at once, off its alignment, in each way in turn: no way is left to chance.
  if (draw.index % 4 == 1 && draw.attempt < kPatience) {
    for (const Operand* operand : draw.placed_operands(c)) {
      displace(c, *operand, draw.index / 4 % kWays, 1, draw);
    }
    return c;
  }
  if (draw.one_in(5)) return c.with("layout", draw.pick({"bhtd", "bthd", "tbhd"}));
  for (int64_t count = draw.between(1, 3); count > 0; --count) {
    const Operand& operand = draw.placed_operand(c);
    const int64_t unit = draw.one_in(3) ? 1 : 8;
    displace(c, operand, draw.between(0, kWays - 1), unit, draw);
  }
  return c;
}

// The same values twice, first dense: a plan that is cached by shape goes stale in between.
void check_both_ways(Trial& trial) {
  Call dense = trial.call();
  dense.c = with_dense_tensors(dense.c);
  auto runs = trial.run({dense, trial.call()});
  trial.judge(runs[1]);
  trial.judge(without_repeats(std::move(runs[0]), runs[1]));
}

// A case may name the layout that the kernel has anyway.
bool moves_something(const Kernel& kernel, const Case& c) {
  const Case dense = with_dense_tensors(c);
  return std::ranges::any_of(c.operands(), [&](const Operand* x) {
    const Placement here = place(c, *x, kernel.layout);
    const Placement there = place(dense, *x, kernel.layout);
    return here.strides != there.strides || here.offset != there.offset;
  });
}

}  // namespace

extern const Property kLayout{
    .name = "layout",
    .summary =
        "permuted, padded, offset and broadcast tensors, right after dense ones of that shape",
    .weight = 2,
    .draw = draw_for_layout,
    .check = check_both_ways,
    .applies = moves_something};

}  // namespace attncheck::inline properties
