// limits: the kernel is right, or refuses, on each side of its own limits and of the hardware's.
#include <fmt/core.h>

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/storage.hpp"
#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

void pin(Draw& draw, const std::string& dimension, int64_t size) {
  draw.require(fmt::format("{}={}", dimension, size));
}

// Only a kernel that checks its own arguments is called outside its domain.
void lift_limits(Draw& draw, Axis axis) {
  if (!draw.kernel.guards_domain) return;
  std::erase_if(draw.domain, [&](const Clause& clause) {
    const auto dimension =
        std::ranges::find(draw.signature.dimensions, clause.key, &Dimension::name);
    return dimension != draw.signature.dimensions.end() && dimension->axis == axis;
  });
}

// The least that the domain allows of everything that no condition holds.
Case small_case(Draw& draw) {
  Case c = draw.plain_case(1, 16);
  const Case any = draw.any_case();
  for (const auto& dimension : draw.signature.dimensions) {
    if (dimension.axis == Axis::token) c = c.with(dimension.name, draw.between(1, 3));
  }
  for (const auto& option : draw.signature.options) c.keys[option.name] = any.text(option.name);
  return c.with("inputs", any.text("inputs"));
}

Case any_head_dim(Draw& draw) {
  lift_limits(draw, Axis::channel);
  const int64_t size =
      draw.one_in(2) ? draw.between(1, 576)
                     : draw.pick({8, 16, 32, 64, 128, 192, 256, 512, 575}) + draw.between(-1, 1);
  pin(draw, draw.dimension(Axis::channel).name, draw.one_in(8) ? 1 : size);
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
  pin(draw, dimension->name, std::max<int64_t>(1, size + kSteps[draw.index / 4 % 4]));
  return size > 1024 ? small_case(draw) : draw.any_case();
}

Case empty(Draw& draw) {
  pin(draw, draw.in_turn({Axis::batch, Axis::token}, draw.index / 4).name, 0);
  return draw.any_case();
}

// A grid's second and third sizes end at 65535, and so does a 16-bit index.
Case past_16_bits(Draw& draw, Axis axis, int64_t turn) {
  draw.budget = 1e9;
  const bool tokens = axis == Axis::token;
  pin(draw, draw.in_turn({axis}, turn).name,
      65536 + (tokens ? draw.pick({64, 300, 500}) : draw.pick({0, 1, 64, 500})));
  Case c = small_case(draw);
  if (!tokens) return c;
  // A mask could hide the far tokens, and among thousands of terms in a sum only a probe shows one.
  if (draw.index < 256 || draw.one_in(2)) {
    for (const auto& option : draw.signature.options) c = c.without(option.name);
    return c.with("inputs", "dominant");
  }
  return c;
}

// Too large to check whole.
Case long_both_ways(Draw& draw) {
  draw.budget = 1e9;
  Case c = small_case(draw);
  for (const auto& dimension : draw.signature.dimensions) {
    if (dimension.axis == Axis::token) c = c.with(dimension.name, 32768 + draw.between(1, 300));
  }
  return c.with("sample", 1021).with("inputs", draw.pick({"dominant", "peaked", "normal"}));
}

// One stride so large that the last elements lie past 2^31 or 2^32, and the first ones do not.
Case far_offsets(Draw& draw) {
  draw.budget /= 4;
  // The outermost axis longer than 1 gets that stride: in turn the batch, and the next one.
  if (draw.attempt < 10) {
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

// Each optional input that has a batch axis, in turn, with its second sequence past 2^31.
std::optional<Case> far_optional_input(Draw& draw, int64_t turn) {
  auto inputs = draw.optional_inputs();
  std::erase_if(inputs, [](const Operand* x) { return x->dimensions.size() != 4; });
  if (inputs.empty()) return std::nullopt;
  const Operand& input = *inputs[turn % std::ssize(inputs)];
  const Option& option = find_named(draw.signature.options, "option", input.needs[0]);
  Case c = draw.settled(draw.plain_case(8, 32)
                            .with(draw.dimension(Axis::batch).name, 2)
                            .with(option.name, option.choices[1]));
  pad(c, input, 'b', int64_t{1} << 31, draw.kernel);
  return c;
}

Case draw_case(Draw& draw) {
  // After a few attempts, the domain or `where` rules out the kind that this index stands for.
  const int64_t turn = draw.attempt < 20 ? draw.index : draw.between(0, 3);
  // The large ones come early, so that a short run has them, and then seldom.
  const int64_t seldom = draw.attempt < 20 ? draw.index % 256 : -1;
  if (seldom == 6) return past_16_bits(draw, Axis::token, 0);
  if (seldom == 10) return past_16_bits(draw, Axis::batch, 0);
  if (seldom == 14 && draw.has(Axis::head)) return past_16_bits(draw, Axis::head, draw.index / 256);
  if (seldom == 18) return past_16_bits(draw, Axis::token, 1);
  if (seldom == 22 && draw.kernel.device != "host") return long_both_ways(draw);
  if ((seldom == 29 || seldom == 33) && draw.attempt < 10) {
    if (auto c = far_optional_input(draw, seldom / 4)) return *c;
  }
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
    .draw = draw_case,
    .check = check_accuracy};

}  // namespace attncheck::inline properties
