// Decides whether an exception is a kernel's refusal of a case, or its fault.
#include "properties/refusal.hpp"

#include <algorithm>
#include <cmath>

#include "fixtures/inputs.hpp"
#include "properties/ordinary.hpp"

namespace attncheck::inline properties {
namespace {

// Masks, indices and infinities stay: they say which keys a query sees, and a kernel may refuse
// that.
Arrays other_numbers(const Call& call, int threads) {
  const Case moderate = with_moderate_values(call.c).with("seed", call.c.integer("seed") ^ 1);
  Arrays inputs = *call.inputs;
  for (const auto& [name, drawn] : make_inputs(moderate, threads)) {
    if (!inputs.contains(name) || is_whole(call.c.dtype(call.c.operand(name)))) continue;
    auto& values = inputs.at(name).values;
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::isfinite(values[i]) && std::isfinite(drawn.values[i])) values[i] = drawn.values[i];
    }
  }
  return inputs;
}

// Whether a right kernel could give a result that is not finite.
bool may_overflow(const Trial& trial, const Call& call) {
  const Operand* observed = observed_operand(call.c);
  const Case c = observed != nullptr ? call.c.without(observed->needs[0]) : call.c;
  Arrays inputs = *call.inputs;
  if (observed != nullptr) inputs.erase(observed->name);
  const Expectations all = trial.kernel.op->evaluate(
      c, inputs, numerics_for(c, trial.kernel.profile), trial.execution.threads);
  return std::ranges::any_of(all, [&](const auto& entry) {
    const double largest = info(c.dtype(c.operand(entry.first))).format.max;
    const auto is_near_the_end = [&](double x) {
      return std::isfinite(x) && 2 * std::abs(x) > largest;
    };
    return entry.second.may_overflow ||
           std::ranges::any_of(entry.second.value.values, is_near_the_end);
  });
}

}  // namespace

bool is_fault(const Kernel& kernel, const Case& c, const Raised& raised) {
  if (raised.stated || !holds(kernel.domain, c)) return false;
  if (raised.absent && c.has_backward() && kernel.may_lack_backward) return false;
  if (kernel.declares_limits && is_plain(c)) return true;
  return !raised.check && !raised.tile_limit && is_ordinary(c);
}

std::string hidden_cause(Trial& trial, Worker& worker, const Call& call, const Raised& raised) {
  if (!raised.check) return "";
  const int threads = trial.execution.threads;
  if (const auto taken = worker.smallest_taken) {
    const Arrays inputs = make_inputs(*taken, threads);
    const Call again{.c = *taken, .inputs = &inputs};
    if (trial.send(worker, again, Arena(again, trial.kernel, threads)).raised) {
      return "it took '" + taken->line() + "' earlier in this process, and now refuses that too";
    }
  }
  std::string cause = "a check for finite values fails, though every input is finite";
  if (!raised.of_values || !is_ordinary(call.c)) {
    const Arrays inputs = other_numbers(call, threads);
    Call other = call;
    other.inputs = &inputs;
    const Reply reply = trial.send(worker, other, Arena(other, trial.kernel, threads));
    if (reply.status != "ok" || reply.raised) return "";
    cause = "the same call with other numbers is taken, so this is no check of the arguments";
  }
  return may_overflow(trial, call) ? "" : cause;
}

}  // namespace attncheck::inline properties
