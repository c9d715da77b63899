// determinism: reruns are bit-equal where the kernel promises it, and within bounds everywhere.
#include <fmt/format.h>

#include "fixtures/inputs.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "properties/judge/repeats.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

// Two terms add up alike in either order, so a case needs three tiles to show an order.
Case draw_for_determinism(Draw& draw) {
  if (!draw.one_in(4)) draw.require(draw.dimension(Axis::token).name + ">=130");
  return draw.any_case();
}

// Lengths that the seed draws are spelt out, since they fix the shapes of packed tensors.
Case reseeded(const Case& c) {
  Case other = c.with("seed", c.integer("seed") ^ 1);
  for (const auto& ragged : c.signature->ragged) {
    const auto lengths = sequence_lengths(c, ragged.dimension);
    if (lengths == sequence_lengths(other, ragged.dimension)) continue;
    other.keys["lengths" + ragged.suffix] = fmt::format("{}", fmt::join(lengths, "/"));
  }
  return other;
}

// The worker first gets the same case with other data, so that whatever it keeps by shape is stale.
std::vector<Outputs> run_after_other_data(Trial& trial, std::vector<Call> calls) {
  Call other = calls[0];
  other.c = reseeded(trial.c);
  const Arrays inputs = make_inputs(other.c, trial.execution.threads);
  other.inputs = &inputs;
  calls.insert(calls.begin(), other);
  auto runs = trial.run(calls);
  runs.erase(runs.begin());
  return runs;
}

void check_reruns(Trial& trial) {
  const bool on_host = trial.kernel.device == "host";
  std::vector<Call> calls(on_host ? 3 : 5, trial.call());
  for (size_t i = 1; i < calls.size(); ++i) {
    calls[i].schedule += i;
    calls[i].contend = true;
  }
  auto runs = run_after_other_data(trial, std::move(calls));
  trial.judge(runs[0]);

  std::vector<bool> differs(runs.size());
  for (const Operand* operand : trial.c.operands()) {
    const std::string& name = operand->name;
    if (!runs[0].values.contains(name)) continue;
    const Array& first = runs[0].values.at(name);
    int reruns = 0;
    std::string example;
    for (size_t i = 1; i < runs.size(); ++i) {
      const Array& again = runs[i].values.at(name);
      const auto [count, at] = difference(first, again);
      if (count == 0) continue;
      differs[i] = true;
      ++reruns;
      example = fmt::format("in {} of {} elements, first at {}: {:.9g}, then {:.9g}", count,
                            first.size(), describe_element(trial.c.axes(*operand), first.shape, at),
                            first.values[at], again.values[at]);
    }
    if (reruns == 0) continue;
    trial.result.varied.push_back(name);
    if (!contains(trial.kernel.deterministic, name)) continue;
    trial.object(
        {.symptom = Symptom::nondeterministic,
         .tensor = name,
         .message = fmt::format("promised to be deterministic, but {} of {} reruns differ, {}",
                                reruns, runs.size() - 1, example)});
  }
  for (size_t i = 1; i < runs.size(); ++i) {
    if (differs[i]) trial.judge(without_repeats(std::move(runs[i]), runs[0]));
  }
}

}  // namespace

extern const Property kDeterminism{
    .name = "determinism",
    .summary =
        "reruns under other schedules are bit-equal where promised, and always within bounds",
    .weight = 2,
    .draw = draw_for_determinism,
    .check = check_reruns};

}  // namespace attncheck::inline properties
