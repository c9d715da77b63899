// limits: the kernel is right, or refuses, on each side of its own limits and of the hardware's.
#include <algorithm>

#include "fixtures/storage.hpp"
#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

// Only a kernel that checks its own arguments is called outside its domain.
void lift_limits(Draw& draw, Axis axis) {
  if (!draw.kernel.guards_domain) return;
  std::erase_if(draw.domain, [&](const Clause& clause) {
    const auto dimension =
        std::ranges::find(draw.signature.dimensions, clause.key, &Dimension::name);
    return dimension != draw.signature.dimensions.end() && dimension->axis == axis;
  });
}

Case any_head_dim(Draw& draw) {
  lift_limits(draw, Axis::channel);
  const int64_t size = draw.one_in(2)
                           ? draw.between(1, 576)
                           : draw.near(draw.pick({8, 16, 32, 64, 128, 192, 256, 512, 575}));
  const bool one = draw.one_in(8);
  draw.pin(draw.dimension(Axis::channel).name, one ? 1 : size);
  return draw.any_case();
}

Case at_declared_limit(Draw& draw) {
  std::vector<std::pair<const Dimension*, int64_t>> limits;
  for (const Clause& clause : draw.kernel.domain) {
    const auto dimension =
        std::ranges::find(draw.signature.dimensions, clause.key, &Dimension::name);
    if (dimension == draw.signature.dimensions.end()) continue;
    for (const auto& word : clause.modulus.empty() ? clause.values : std::vector{clause.modulus}) {
      const auto size = parse_integer(word);
      if (size && *size <= 1 << 17) limits.emplace_back(&*dimension, *size);
    }
  }
  if (limits.empty()) return any_head_dim(draw);
  const auto [dimension, size] = draw.pick(limits);
  lift_limits(draw, dimension->axis);
  // In turn: at the limit, just past it, just before it, and a whole vector past it.
  constexpr std::array kSteps{0, 1, -1, 8};
  draw.pin(dimension->name, std::max<int64_t>(1, size + kSteps[draw.index / 4 % 4]));
  return size > 1024 ? draw.small_case() : draw.any_case();
}

Case empty(Draw& draw) {
  draw.pin(draw.in_turn({Axis::batch, Axis::token}, draw.index / 4).name, 0);
  return draw.any_case();
}

// One stride so large that the last elements lie past 2^31 or 2^32, and the first ones do not.
Case far_offsets(Draw& draw) {
  draw.budget /= 4;
  // The outermost axis longer than 1 gets that stride: in turn the batch, and the next one.
  if (draw.attempt < kPatience) {
    draw.require(draw.dimension(Axis::batch).name + (draw.index / 4 % 2 == 0 ? ">=2" : "=1"));
  }
  Case c = draw.any_case();
  const Operand* optional = draw.optional_input(c);
  c = draw.settled(c);
  const int64_t reach = int64_t{1} << draw.pick({31, 32});
  const bool its_turn = optional != nullptr && optional->dimensions.size() > 1 && c.has(*optional);
  const Operand& operand = its_turn ? *optional : draw.placed_operand(c);
  const std::string axes = c.axes(operand);
  const Index shape = stored_shape(c, operand);
  for (const char axis : shown_order(c, operand, draw.kernel.layout).substr(0, 3)) {
    const int64_t size = shape[axes.find(axis)];
    if (size < 2) continue;
    pad(c, operand, axis, (reach / (size - 1) / 8 + 1) * 8, draw.kernel);
    break;
  }
  return c;
}

Case draw_for_limits(Draw& draw) {
  // After a few attempts, the domain or `where` rules out the kind that this index stands for.
  const int64_t turn = draw.attempt < kLongPatience ? draw.index : draw.between(0, 3);
  switch (turn % 4) {
    case 0:
      return at_declared_limit(draw);
    case 1:
      return far_offsets(draw);
    case 2:
      return empty(draw);
    default:
      return draw.kernel.compiles && draw.index > 16 ? empty(draw) : any_head_dim(draw);
  }
}

}  // namespace

extern const Property kLimits{
    .name = "limits",
    .summary = "each side of each limit, head dims 1 to 576, empty tensors, 16- and 32-bit indices",
    .weight = 2,
    .draw = draw_for_limits,
    .check = check_accuracy};

}  // namespace attncheck::inline properties
