// The pass rules of four other test suites. docs/faults.md says how they are applied.
#include "cli/faults/other_rules.hpp"

#include <algorithm>
#include <cmath>

#include "cli/faults/plain_16_bit.hpp"
#include "fixtures/inputs.hpp"

namespace attncheck {
namespace {

// Of the kinds that those suites run: odd lengths, GQA, rows with no key, many tiles, decoding.
constexpr std::array kShapes{
    "b=2 hq=4 hkv=2 tq=113 tk=203 d=40",
    "b=2 tq=113 tk=203 d=64 causal=bottom_right",
    "hq=2 tq=217 tk=128 d=32 causal=bottom_right",
    "tq=512 d=64 causal=bottom_right",
    "tq=128 tk=1025 d=59",
    "hq=2 tq=97 d=16",
    "hq=4 hkv=1 tq=3 tk=512 d=128",
    "tq=128 tk=217 d=256",
};

double max_error(const Array& got, const Array& want) {
  double largest = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    largest = std::max(largest, std::abs(got.values[i] - want.values[i]));
  }
  return largest;
}

// Each comparison is written so that a NaN fails it.
RuleVerdicts judge_tensor(const Array& got, const Array& want, const Array& plain, bool gradient) {
  double squared_error = 0;
  double squared_value = 0;
  bool close = true;
  for (int64_t i = 0; i < got.size(); ++i) {
    const double error = std::abs(got.values[i] - want.values[i]);
    squared_error += error * error;
    squared_value += want.values[i] * want.values[i];
    close &= error <= 1e-2 + (gradient ? 0.1 * std::abs(want.values[i]) : 0);
  }
  const double nmse = squared_error / squared_value;
  return {std::isnan(nmse) || max_error(got, want) > (gradient ? 3 : 2) * max_error(plain, want),
          !(std::sqrt(nmse) <= 0.005), !(nmse <= 5e-4), !close};
}

void merge(RuleVerdicts& any, const RuleVerdicts& more, const RuleVerdicts& unless = {}) {
  for (size_t rule = 0; rule < any.size(); ++rule) any[rule] |= more[rule] && !unless[rule];
}

}  // namespace

OtherRules::OtherRules(const Kernel& control, const Execution& execution) : execution_(execution) {
  // What those suites do with other operators and options is not modelled here.
  if (control.op->signature.name != "softmax_attention" || !control.options.empty()) return;
  WorkerPool pool(control.command, 1);
  for (const std::string shape : kShapes) {
    for (const char* dtype : {"fp16", "bf16"}) {
      const Case c = parse_case("softmax_attention " + shape).with("dtype", dtype);
      if (!holds(control.domain, c)) continue;
      Sample& sample = samples_.emplace_back(Sample{.c = c, .inputs = make_inputs(c)});
      Numerics numerics = numerics_for(c, control.profile);
      numerics.bounds = false;
      sample.exact = control.op->evaluate(c, sample.inputs, numerics, execution.threads);
      sample.plain = plain_16_bit_attention(c, sample.inputs);
      sample.flags_control = apply(control, pool, sample);
    }
  }
}

RuleVerdicts OtherRules::apply(const Kernel& kernel, WorkerPool& pool, const Sample& sample) const {
  RuleVerdicts flagged{};
  try {
    Trial trial(kernel, pool, sample.c, execution_);
    const Outputs outputs = trial.run(Call{.c = sample.c, .inputs = &sample.inputs});
    for (const auto& [name, plain] : sample.plain) {
      merge(flagged, judge_tensor(outputs.values.at(name), sample.exact.at(name).value, plain,
                                  sample.c.operand(name).is_backward()));
    }
  } catch (const Trial::Ended&) {
    flagged.fill(true);  // Any suite sees a crash, an error or a hang.
  }
  return flagged;
}

RuleVerdicts OtherRules::flags(const Kernel& kernel) const {
  WorkerPool pool(kernel.command, 1);
  RuleVerdicts flagged{};
  for (const Sample& sample : samples_) {
    merge(flagged, apply(kernel, pool, sample), sample.flags_control);
    if (std::ranges::all_of(flagged, std::identity())) break;
  }
  return flagged;
}

RuleVerdicts OtherRules::false_alarms() const {
  RuleVerdicts flagged{};
  for (const Sample& sample : samples_) merge(flagged, sample.flags_control);
  return flagged;
}

}  // namespace attncheck
