// memory: nothing is read from, or written to, what lies around and between the tensors' elements.
// Every call has guard bands; this property adds gaps, and a second poison.
#include "properties/judge/repeats.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

// Gaps of whole 16-byte vectors keep a kernel on its fast path.
Case draw_for_memory(Draw& draw) {
  Case c = draw.settled(draw.any_case());
  if (draw.one_in(3)) return c;
  for (const Operand* operand : draw.placed_operands(c)) {
    if (draw.one_in(4)) continue;
    const int64_t gap = 8 * draw.between(1, 40);
    pad(c, *operand, draw.pick({'b', 't', 'h'}), gap, draw.kernel);
  }
  return c;
}

// max() and comparisons swallow a NaN, and a product with 0 swallows a finite value.
void check_poisons(Trial& trial) {
  Call finite = trial.call();
  finite.fill = kHugeFill;
  auto runs = trial.run({trial.call(), finite});
  trial.judge(runs[0]);
  trial.judge(without_repeats(std::move(runs[1]), runs[0]));
}

}  // namespace

extern const Property kMemory{
    .name = "memory",
    .summary = "inputs, guard bands and gaps stay as they were, and their poison reaches no result",
    .weight = 2,
    .draw = draw_for_memory,
    .check = check_poisons,
    .applies = [](const Kernel& kernel, const Case&) { return kernel.sees_memory; }};

}  // namespace attncheck::inline properties
