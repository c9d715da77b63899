// Follows the shrink tree of a case with slices of given inputs in place of generated ones.
#include "cli/compare/replay.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "fixtures/text.hpp"
#include "properties/generate/shrink.hpp"
#include "reference/equivalents.hpp"

namespace attncheck {
namespace {

using Starts = std::map<std::string, int64_t>;

// Whether the inputs of `part` can be cut from those of `whole`, with no rounding.
bool is_slice(const Case& part, const Dump& whole) {
  return std::ranges::all_of(
             part.signature->dimensions,
             [&](const Dimension& d) { return part.integer(d.name) <= whole.c.integer(d.name); }) &&
         std::ranges::all_of(part.operands(), [&](const Operand* x) {
           return !x->is_input() || x->role == Role::index ||
                  (whole.inputs.contains(x->name) && part.dtype(*x) == whole.c.dtype(*x));
         });
}

Arrays cut(const Dump& whole, const Case& part, const Starts& starts) {
  Arrays inputs = cut_inputs(part, starts, whole.inputs);
  zero_unsampled(part, inputs);
  return inputs;
}

// A smaller case keeps either the front or the back of each axis; in turn, they reach any element.
std::vector<Starts> anchors(const Case& whole, const Case& part) {
  Starts front;
  Starts back;
  for (const auto& dimension : whole.signature->dimensions) {
    front[dimension.name] = 0;
    back[dimension.name] = whole.integer(dimension.name) - part.integer(dimension.name);
  }
  return front == back ? std::vector{front} : std::vector{front, back};
}

}  // namespace

Replayed replay_inputs(const Setting& setting, WorkerPool& pool, const Case& c, Arrays inputs) {
  if (!setting.kernel.has_backward) inputs = forward_inputs(c, std::move(inputs));
  Trial trial(setting.kernel, pool, c, setting.execution, &inputs);
  trial.result.property = kSavedTensors;
  Outputs outputs;
  try {
    outputs = trial.run(trial.call());
    trial.judge(outputs);
  } catch (const Trial::Ended&) {
    outputs = {};
  }
  if (&trial.inputs() != &inputs) inputs = trial.inputs();  // with what was observed
  if (trial.c.has_backward() != c.has_backward()) {
    trial.result.backward_refusal = "the kernel has no backward pass";
  }
  return {.dump = {.c = trial.c, .inputs = std::move(inputs), .outputs = std::move(outputs)},
          .result = trial.result};
}

Replayed shrink_by_slicing(const Setting& setting, const Replayed& failed) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(setting.shrink_seconds);
  const auto fails_alike = [&](const Replayed& other) {
    const auto& findings = other.result.findings;
    return !findings.empty() && findings.front().symptom == failed.result.findings.front().symptom;
  };
  WorkerPool pool(setting.kernel.command, 1);
  Replayed best = failed;
  shrink(failed.dump.c, [&](const Case& c) {
    if (!is_slice(c, best.dump)) return false;
    for (const Starts& starts : anchors(best.dump.c, c)) {
      if (Clock::now() > deadline) return false;
      Arrays inputs = cut(best.dump, c, starts);
      if (!operator_of(c).impossibility(c, inputs).empty()) continue;
      Replayed part = replay_inputs(setting, pool, c, std::move(inputs));
      if (!fails_alike(part) || part.dump.c == best.dump.c) continue;
      for (const auto& [name, start] : starts) part.start[name] = best.start[name] + start;
      best = std::move(part);
      return true;
    }
    return false;
  });
  // The slices shared a worker, so one of them may have spoilt it for the next.
  WorkerPool fresh(setting.kernel.command, 1);
  return fails_alike(replay_inputs(setting, fresh, best.dump.c, best.dump.inputs)) ? best : failed;
}

std::string describe_slice(const Case& whole, const Replayed& part) {
  std::vector<std::string> ranges;
  for (const auto& [name, axis, fallback] : whole.signature->dimensions) {
    const int64_t size = part.dump.c.integer(name);
    if (size == whole.integer(name)) continue;
    ranges.push_back(
        fmt::format("{}[{}:{}]", name, part.start.at(name), part.start.at(name) + size));
  }
  return join(ranges, " ");
}

}  // namespace attncheck
