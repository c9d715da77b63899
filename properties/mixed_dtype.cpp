// mixed_dtype: the kernel is right, or refuses, on the mixes that automatic mixed precision makes.
#include <algorithm>

#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

// Autograd hands a function the gradient of its output in that output's dtype, which is nearly
// always that of the first input. An output in fp32 takes any.
Case as_under_autograd(const Case& c, const Operand& upstream) {
  const Operand& first = c.signature->operands[0];
  const std::string key = upstream.name + ".dtype";
  const bool follows = c.dtype(first) != DType::fp32 || c.dtype(upstream) == DType::fp32;
  return follows ? c.with(key, c.text(first.name + ".dtype")) : c.without(key);
}

Case draw_for_mixed_dtype(Draw& draw) {
  draw.require("dtype!=fp32");
  Case c = draw.any_case();
  const Operand* optional = draw.optional_input(c);
  c = draw.settled(c);
  auto inputs = c.operands();
  std::erase_if(inputs, [&](const Operand* x) { return !x->is_input() || !is_real(c.dtype(*x)); });
  if (inputs.empty()) return c;  // all are fp8
  const auto upstream = std::ranges::find(inputs, Role::upstream, &Operand::role);

  // A loss scaler multiplies the gradient by a power of 2, up to and past what fp16 can hold.
  const bool loss_scaled = upstream != inputs.end() && draw.one_in(3);
  if (loss_scaled)
    c = c.with((*upstream)->name + ".gain", int64_t{1} << draw.pick({7, 10, 12, 16}));
  if (loss_scaled && draw.one_in(2)) return c;

  const std::string other_half = c.text("dtype") == "fp16" ? "bf16" : "fp16";
  const std::string odd = draw.one_in(4) ? other_half : "fp32";
  for (int64_t count = draw.pick({1, 1, 2}); count > 0; --count) {
    const bool its_turn = count == 1 && std::ranges::count(inputs, optional) > 0;
    const Operand& input = its_turn ? *optional : *draw.pick(inputs);
    // What is fp32 by default, such as a state, may come in 16 bits instead.
    c.keys[input.name + ".dtype"] =
        c.dtype(input) == DType::fp32 && input.dtype == "fp32" ? c.text("dtype") : odd;
  }
  return draw.kernel.allocates && upstream != inputs.end() ? as_under_autograd(c, **upstream) : c;
}

bool is_mixed(const Kernel& /*kernel*/, const Case& c) {
  return Clause{.key = "mixed", .relation = "=", .values = {"1"}}.holds(c) ||
         std::ranges::any_of(c.operands(), [&](const Operand* x) {
           return x->role == Role::upstream && c.text(x->name + ".gain") != "1";
         });
}

}  // namespace

extern const Property kMixedDtype{
    .name = "mixed_dtype",
    .summary = "fp32 beside 16-bit operands, fp16 beside bf16, and loss-scaled gradients",
    .weight = 2,
    .draw = draw_for_mixed_dtype,
    .check = check_accuracy,
    .applies = is_mixed};

}  // namespace attncheck::inline properties
