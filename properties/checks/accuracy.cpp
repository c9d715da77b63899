// accuracy: every element of every output and gradient lies within its bound.
#include "properties/property.hpp"

namespace attncheck {
namespace {

// An accumulator that is too narrow stands out from legitimate rounding only after some hundred
// tiles. Such a sum is cheap when the other length is short.
Case long_sum(Draw& draw, int64_t turn) {
  draw.budget *= 8;
  const std::string& name = draw.in_turn({Axis::token}, turn).name;
  return draw.plain_case(draw.between(16, 24), 16).with(name, draw.between(8192, 12000));
}

Case draw_case(Draw& draw) {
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

}  // namespace attncheck
