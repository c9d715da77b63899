// history: nothing that a kernel keeps from one call shows in the next. From its case it walks
// through calls of the same shape, each of which differs from the one before it in a single key.
#include <algorithm>
#include <deque>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/variants.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

// A walk has some twenty calls, so each gets this part of the usual work.
constexpr double kBudgetShare = 1.0 / 16;
// Any change but new values may cost a compilation, so such a kernel gets a few in each walk.
// One with variants gets all those that are compiled.
constexpr size_t kCompiledChanges = 3;

// Masks and windows need some rows and keys to show.
Case draw_for_history(Draw& draw) {
  draw.budget *= kBudgetShare;
  Case c = draw.any_case().with("inputs", "normal").without("scale");
  for (const auto& [name, axis, fallback] : draw.signature.dimensions) {
    if (!c.keys.contains(name)) continue;
    if (axis == Axis::token) c = c.with(name, draw.between(9, 40));
    if (axis == Axis::batch || axis == Axis::head) c = c.with(name, 2);
  }
  return draw.index % 2 == 0 && draw.kernel.sees_memory ? c.with("storage", "same") : c;
}

// The values that a key might change to; the first that the kernel takes is used.
struct Change {
  std::string key;
  std::vector<std::string> values;
};

// In an order that follows the seed, so that different walks try different values.
std::vector<std::string> rotated(std::vector<std::string> values, const Case& c) {
  std::ranges::rotate(values, values.begin() + c.integer("seed") % std::ssize(values));
  return values;
}

std::vector<Change> changes_of_values(const Case& c) {
  const std::string other = std::to_string(c.integer("seed") ^ 1);
  std::vector<Change> changes;
  for (const Operand* input : c.operands()) {
    if (input->is_input() && input->role != Role::index) {
      changes.push_back({input->name + ".seed", {other}});
    }
  }
  // In the opposite order, the lengths leave a packed tensor its shape.
  for (const auto& [dimension, suffix] : c.signature->ragged) {
    auto lengths = sequence_lengths(c, dimension);
    if (std::ranges::equal(lengths, std::vector(lengths.rbegin(), lengths.rend()))) continue;
    std::ranges::reverse(lengths);
    changes.push_back(
        {"lengths" + suffix, {with_lengths(c, dimension, lengths).text("lengths" + suffix)}});
  }
  // Every input has its own seed by now, so this changes only the page table and the dropout.
  changes.push_back({"seed", {other}});
  return changes;
}

std::vector<Change> changes_of_kind(const Kernel& kernel, const Case& c) {
  std::vector<Change> changes;
  for (const Option& option : c.signature->options) {
    if (!option.list) changes.push_back({option.name, rotated(option.choices, c)});
  }
  changes.push_back({"dtype", rotated(dtype_names(), c)});
  if (kernel.has_backward) changes.push_back({"grad", {"none", "all"}});
  for (const Operand* input : c.operands()) {
    if (!input->is_input() || input->role == Role::index) continue;
    std::string order = input->order;
    if (order.size() > 2) std::swap(order[0], order[1]);
    changes.push_back(
        {input->name + ".layout", order.empty() ? other_layouts(kernel) : std::vector{order}});
  }
  if (!kernel.compiles) return changes;
  std::ranges::rotate(changes, changes.begin() + c.integer("seed") % std::ssize(changes));
  return changes;
}

std::optional<Case> changed(const Trial& trial, const Case& c, const Change& change) {
  for (const auto& value : change.values) {
    Case next = simplified(pruned(c.with(change.key, value)));
    // The walk goes on from each call, so it keeps clear of the scales at which kernels often fail.
    const bool has_scale = change.key != "scale" || parse_real(value).value_or(1) > 0;
    if (next != c && has_scale && inconsistency(next).empty() && trial.kernel.takes(next) &&
        holds(trial.execution.where, next) && is_cheap(trial.kernel, next)) {
      return next;
    }
  }
  return std::nullopt;
}

struct Step {
  Trial trial;
  std::optional<Outputs> outputs;  // nothing where the call did not run
};

// Makes all the calls in one worker, and leaves it before any is judged.
std::deque<Step> walk(Trial& trial, Outputs& first) {
  const auto worker = trial.pool.lease();
  first = std::move(trial.run_in(*worker, {trial.call()})[0]);
  std::deque<Step> steps;
  Case last = simplified(trial.c);
  const auto take_step = [&](const Change& change) {
    const auto next = changed(trial, last, change);
    if (!next || !worker->usable()) return false;
    Step& step = steps.emplace_back(Trial(trial.kernel, trial.pool, *next, trial.execution));
    step.trial.result.after = {last};
    try {
      step.outputs = std::move(step.trial.run_in(*worker, {step.trial.call()})[0]);
      last = *next;
    } catch (const Trial::Ended&) {
      step.outputs.reset();  // its result says why
    }
    return true;
  };
  for (const Change& change : changes_of_values(trial.c)) take_step(change);
  size_t left = trial.kernel.compiles && !trial.kernel.variants ? kCompiledChanges : SIZE_MAX;
  for (const Change& change : changes_of_kind(trial.kernel, trial.c)) {
    if (left > 0) left -= take_step(change);
  }
  return steps;
}

void check_history(Trial& trial) {
  Outputs first;
  const auto steps = std::make_shared<std::deque<Step>>(walk(trial, first));
  trial.further_trials = steps;
  trial.judge(first);
  bool varied = false;
  for (Step& step : *steps) {
    if (trial.result.outcome == Outcome::fail) return;
    Result& result = step.trial.result;
    try {
      if (step.outputs) step.trial.judge(*step.outputs);
    } catch (const Trial::Ended&) {
      step.outputs.reset();  // a call that recovers its dropout did not run
    }
    varied |= result.outcome == Outcome::pass && !result.weak;
    if (result.outcome != Outcome::fail) continue;
    result.property = trial.result.property;
    result.index = trial.result.index;
    trial.result = std::move(result);
    trial.history = step.trial.history;
  }
  trial.result.weak |= !varied && trial.result.outcome == Outcome::pass;
}

}  // namespace

extern const Property kHistory{
    .name = "history",
    .summary = "right after a call that differs in one input, option, stride or dtype, it is right",
    .weight = 1,
    .draw = draw_for_history,
    .check = check_history};

}  // namespace attncheck::inline properties
