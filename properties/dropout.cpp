// dropout: one seed gives one mask, and another seed another. Every case with dropout has its mask
// recovered and tested; this property draws those in which the tests have power.
#include <fmt/core.h>

#include <algorithm>

#include "properties/judge/dropout_mask.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

bool has_dropout(const Signature& signature) {
  return std::ranges::count(signature.operands, Role::observed, &Operand::role) > 0;
}

Case draw_for_dropout(Draw& draw) {
  const auto observed = std::ranges::find(draw.signature.operands, Role::observed, &Operand::role);
  draw.require(observed->needs[0] + "!=0");
  draw.budget *= 4;
  Case c = draw.one_in(2) ? draw.any_case() : draw.plain_case(1, 64);
  for (const auto& [name, axis, fallback] : draw.signature.dimensions) {
    if (axis == Axis::token) c = c.with(name, draw.between(20, 140));
    if (axis == Axis::batch || axis == Axis::head) c = c.with(name, draw.pick({1, 2, 2, 2, 4}));
  }
  return c;
}

void check_seeds(Trial& trial) {
  const Outputs outputs = trial.run(trial.call());
  const Operand* observed = observed_operand(trial.c);
  if (observed == nullptr) {
    trial.judge(outputs);
    trial.result.weak = true;
    return;
  }
  const auto object = [&](Symptom symptom, std::string message) {
    trial.object({.symptom = symptom, .tensor = observed->name, .message = std::move(message)});
  };
  const Array mask = trial.observe(trial.c);
  if (const int64_t count = difference(mask, trial.observe(trial.c)).count; count > 0) {
    return object(Symptom::nondeterministic,
                  fmt::format("{} of {} weights are dropped differently on a rerun with the same "
                              "seed, so its dropout cannot be checked",
                              count, mask.size()));
  }
  if (are_related(mask, trial.observe(trial.c.with("seed", trial.c.integer("seed") ^ 1)))) {
    object(Symptom::systematic, "its dropout does not change with the seed");
  }
  trial.judge(outputs);
}

}  // namespace

extern const Property kDropout{
    .name = "dropout",
    .summary = "the mask has its rate, is independent, follows the seed, and is backward's too",
    .weight = 1,
    .draw = draw_for_dropout,
    .check = check_seeds,
    .suits = has_dropout};

}  // namespace attncheck::inline properties
