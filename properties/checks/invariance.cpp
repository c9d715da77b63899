// invariance: the future does not touch the past, and a sequence does not touch its neighbours.
#include <fmt/core.h>

#include <algorithm>

#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck {
namespace {

Case draw_case(Draw& draw) {
  if (draw.attempt < 20) draw.require(draw.dimension(Axis::batch).name + ">=2");
  return draw.any_case();
}

// Overwrites the block of `whole` that starts at `start`.
void splice(Array& whole, const Array& part, const Index& start) {
  for (int64_t i = 0; i < part.size(); ++i) {
    Index at = unflatten(part.shape, i);
    for (int axis = 0; axis < 4; ++axis) at[axis] += start[axis];
    whole[at] = part.values[i];
  }
}

// `patched` is a right result, of which a part was replaced by what the changed call gave for it.
void judge_patched(Trial& trial, const Outputs& patched, const std::string& change) {
  for (Finding& finding : trial.compare(patched).findings) {
    finding.symptom = Symptom::dependence;
    finding.message = change + ": " + finding.message;
    trial.object(std::move(finding));
  }
}

// The future becomes much larger, so that even a small leak is an error of order one.
void check_past(Trial& trial, const Outputs& whole) {
  const Case& c = trial.c;
  const auto output = std::ranges::find(c.signature->operands, Role::output, &Operand::role);
  const int64_t queries = c.shape(*output)[1];
  if (queries < 2) return;
  const int64_t cut = 1 + c.integer("seed") % (queries - 1);
  Arrays inputs = trial.inputs();
  for (auto& [name, array] : inputs) {
    const Operand& operand = c.operand(name);
    if (c.text(name + ".stride_t") == "0") continue;
    const int64_t first = trial.kernel.op->future(c, operand, cut);
    const double max = info(c.dtype(operand)).format.max;
    const double factor = operand.role == Role::value ? -1024 : -4;
    for (int64_t i = 0; i < array.size(); ++i) {
      double& x = array.values[i];
      if (i / (array.shape[2] * array.shape[3]) % array.shape[1] < first) continue;
      if (std::abs(x * factor) < std::min(max, kFp16.max)) x *= factor;
    }
  }
  Call call = trial.call();
  call.c = c.with("grad", "none");
  call.inputs = &inputs;
  Outputs patched = trial.run(call);
  for (auto& [name, array] : patched.values) {
    const Array past = slice(array, {}, {array.shape[0], cut, array.shape[2], array.shape[3]});
    array = whole.values.at(name);
    splice(array, past, {});
  }
  judge_patched(trial, patched,
                fmt::format("once the tokens that follow query {} change", cut - 1));
}

void check_alone(Trial& trial, const Outputs& whole) {
  const Case& c = trial.c;
  const std::string& batch = c.signature->operands[0].dimensions[0];
  if (c.integer(batch) < 2) return;
  const Index start{c.integer("seed") % c.integer(batch), 0, 0, 0};
  Call call = trial.call();
  call.c = c.with(batch, 1);
  if (!holds(trial.kernel.domain, call.c)) return;
  Arrays inputs;
  for (const auto& [name, array] : trial.inputs()) {
    inputs[name] = slice(array, start, call.c.shape(c.operand(name)));
  }
  call.inputs = &inputs;
  const std::string change = fmt::format("with sequence {} run alone", start[0]);
  Outputs patched = trial.run(call);
  for (auto& [name, array] : patched.values) {
    const Array& together = whole.values.at(name);
    const Array alone = std::exchange(array, together);
    splice(array, alone, start);
    const auto [count, at] = difference(together, array);
    if (count == 0 || !contains(trial.kernel.batch_invariant, name)) continue;
    trial.object(
        {.symptom = Symptom::dependence,
         .tensor = name,
         .message = fmt::format(
             "promised to be batch-invariant, but {}, {} elements change, first at {}: from "
             "{:.9g} to {:.9g}",
             change, count, describe_element(c.axes(c.operand(name)), array.shape, at),
             together.values[at], array.values[at])});
  }
  judge_patched(trial, patched, change);
}

void check_invariance(Trial& trial) {
  const Outputs whole = trial.run(trial.call());
  if (!trial.judge(whole) || !trial.result.backward_refusal.empty()) return;
  check_past(trial, whole);
  check_alone(trial, whole);
}

}  // namespace

extern const Property kInvariance{
    .name = "invariance",
    .summary = "later tokens do not change earlier results, nor other sequences this one's",
    .weight = 1,
    .draw = draw_case,
    .check = check_invariance};

}  // namespace attncheck
