// invariance: the future does not touch the past, and every way to ask for a result gives it.
#include <fmt/core.h>

#include <algorithm>

#include "fixtures/inputs.hpp"
#include "fixtures/quantised.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/variants.hpp"
#include "properties/judge/repeats.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

struct Declined {};

Case draw_for_invariance(Draw& draw) {
  if (draw.attempt < kLongPatience) draw.require(draw.dimension(Axis::batch).name + ">=2");
  Case c = draw.any_case();
  // The options that have an equivalent, and ragged lengths, come more often than elsewhere.
  for (const Option& option : draw.signature.options) {
    const bool has_equivalent = contains(draw.kernel.op->equivalent_names, option.name) &&
                                contains(draw.kernel.options, option.name);
    if ((has_equivalent || (option.list && !draw.kernel.options.empty())) && draw.one_in(2)) {
      c.keys[option.name] = draw.alternative(option);
    }
  }
  // A dropout mask may depend on the shape of the call.
  const Operand* observed = observed_operand(c);
  return observed != nullptr ? c.without(observed->needs[0]) : c;
}

// `patched` is the right result `whole`, of which a part was replaced by what the changed call gave
// for it.
void judge_patched(Trial& trial, const Outputs& whole, Outputs patched, const std::string& change) {
  for (Finding& finding : trial.compare(without_repeats(std::move(patched), whole)).findings) {
    finding.symptom = Symptom::dependence;
    finding.message = change + ": " + finding.message;
    trial.object(std::move(finding));
  }
}

// The future becomes much larger, so that even a small leak is an error of order one. What has a
// maker of its own may have to keep its size, as a key of unit length does.
void change_future(const Trial& trial, const Operand& operand, int64_t cut, Array& array) {
  const Case& c = trial.c;
  const double max = std::min(info(c.dtype(operand)).format.max, kFp16.max);
  const double factor = !operand.maker.empty() ? -1 : operand.role == Role::value ? -1024 : -4;
  const auto firsts = trial.kernel.op->future(c, operand, cut);
  for (int64_t n = 0; n < array.rows(); ++n) {
    const Index at = unflatten(array.shape, n * array.shape[3]);
    if (at[1] < firsts[at[0]]) continue;
    const std::span row(&array[at], array.shape[3]);
    for (double& x : row) x *= std::abs(x * factor) < max ? factor : 1;
    round_row(c.dtype(operand), row);
  }
}

bool check_past(Trial& trial, const Outputs& whole) {
  const Case& c = trial.c;
  const auto output = std::ranges::find(c.signature->operands, Role::output, &Operand::role);
  const int64_t queries = c.shape(*output)[1];
  // Under int8_scores, later tokens rightly change the step to which earlier ones are rounded.
  if (queries < 2 || numerics_for(c, trial.kernel.profile).int8_scores) return false;
  const int64_t cut = 1 + c.integer("seed") % (queries - 1);
  Arrays inputs = trial.inputs();
  for (auto& [name, array] : inputs) {
    const Operand& operand = c.operand(name);
    if (operand.is_qkv() && c.text(name + ".stride_t") != "0") {
      change_future(trial, operand, cut, array);
    }
  }
  Call call = trial.call();
  call.c = c.with("grad", "none");
  call.inputs = &inputs;
  Outputs patched = trial.run(call);
  std::erase_if(patched.values,
                [&](const auto& x) { return !c.axes(c.operand(x.first)).starts_with("bt"); });
  for (auto& [name, array] : patched.values) {
    const Array past = slice(array, {}, {array.shape[0], cut, array.shape[2], array.shape[3]});
    array = whole.values.at(name);
    splice(array, past, {});
  }
  judge_patched(trial, whole, std::move(patched),
                fmt::format("once the tokens that follow query {} change", cut - 1));
  return true;
}

void require_same_bits(Trial& trial, const Outputs& whole, const Outputs& patched,
                       const Equivalent& equivalent) {
  const Case& c = trial.c;
  for (const auto& [name, array] : patched.values) {
    const Array& before = whole.values.at(name);
    const auto [count, at] = difference(before, array);
    if (count == 0 || !contains(trial.kernel.batch_invariant, name)) continue;
    trial.object(
        {.symptom = Symptom::dependence,
         .tensor = name,
         .message = fmt::format(
             "promised to be {}, but {}, {} elements change, first at {}: from {:.9g} to {:.9g}",
             equivalent.name == "batch" ? "batch-invariant" : "bit-equal", equivalent.description,
             count, describe_element(c.axes(c.operand(name)), array.shape, at), before.values[at],
             array.values[at])});
  }
}

bool check_equivalent(Trial& trial, const Outputs& whole, const Equivalent& equivalent) {
  bool ran = false;
  const RunKernel run = [&](const Case& c, const Arrays& inputs) {
    if (!inconsistency(c).empty() || !trial.kernel.takes(c) || !is_cheap(trial.kernel, c))
      throw Declined{};
    ran = true;
    return trial.runner()(c, inputs);
  };
  Outputs patched = whole;
  try {
    equivalent.redo(run, trial.inputs(), patched.values);
  } catch (const Declined&) {
    return false;
  }
  if (equivalent.name == "batch" || contains(trial.kernel.bit_equal, equivalent.name)) {
    require_same_bits(trial, whole, patched, equivalent);
  }
  judge_patched(trial, whole, std::move(patched), equivalent.description);
  return ran;
}

void check_invariance(Trial& trial) {
  const Case& c = trial.c;
  const Outputs whole = trial.run(trial.call());
  if (!trial.judge(whole)) return;
  bool varied = check_past(trial, whole);
  const bool can_be_cut = std::ranges::all_of(c.operands(), [&](const Operand* x) {
    return !x->is_input() || x->role == Role::index || is_held(c, *x);
  });
  if (can_be_cut && observed_operand(c) == nullptr) {
    const bool forward_only = !trial.result.backward_refusal.empty();
    for (const auto& each :
         trial.kernel.op->equivalents(forward_only ? c.with("grad", "none") : c)) {
      varied |= check_equivalent(trial, whole, each);
    }
  }
  trial.result.weak |= !varied;
}

}  // namespace

extern const Property kInvariance{
    .name = "invariance",
    .summary =
        "later tokens change no earlier result; alone, packed, paged or split, it is the same",
    .weight = 2,
    .draw = draw_for_invariance,
    .check = check_invariance};

}  // namespace attncheck::inline properties
