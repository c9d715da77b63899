// Shares a plan's cases out among the properties.
#include "runner/schedule/case_order.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck::inline runner {
namespace {

constexpr int64_t kHostCases = 600;
constexpr int64_t kGpuCases = 2400;
// A run with --model gets one in so many of those, since each of its cases is large.
constexpr int64_t kCasesOfModel = 10;

int turns_of(const Property& property) { return std::max(property.weight, 1); }

}  // namespace

bool is_asked(const Property& property, const Plan& plan) {
  return plan.properties.empty() ? property.weight > 0
                                 : std::ranges::count(plan.properties, property.name) > 0;
}

CaseOrder::CaseOrder(const Kernel& kernel, const Plan& plan)
    : where(parse_where(kernel.op->signature, plan.where)),
      kernel_(kernel),
      plan_(plan),
      drawn_(plan.cases > 0     ? plan.cases
             : plan.seconds > 0 ? INT64_MAX / 2
                                : (kernel.device == "host" ? kHostCases : kGpuCases) /
                                      (plan.layers.empty() ? 1 : kCasesOfModel)) {
  const auto meets_where = [&](const Property& property) {
    return generate({.op = kernel.op, .has_backward = true}, property, where, 0, 0).has_value();
  };
  if (std::ranges::none_of(all_properties(), meets_where)) {
    throw UsageError(
        fmt::format("no case of {} meets '{}'", kernel.op->signature.name, plan.where));
  }
  for (const auto& name : plan.properties) find_property(name);
  for (const Property& property : all_properties()) {
    const bool joins = plan.properties.empty() && property.joins_default(kernel);
    if (!is_asked(property, plan) && !joins) continue;
    if (const auto first = generate(kernel, property, where, plan.seed, 0, plan.layers)) {
      require_memory(*first);
      for (int repeat = 0; repeat < turns_of(property); ++repeat) {
        round_.push_back({Turn::Stage::drawn, 0, repeat, &property});
      }
    } else {
      inapplicable.emplace_back(property.name);
    }
  }
  std::ranges::sort(round_);  // so that each property comes early
  if (round_.empty() || plan.only_given) drawn_ = 0;
  if (plan.only_given || !is_asked(find_property("accuracy"), plan)) return;
  std::ranges::copy_if(kernel.suspects, std::back_inserter(suspects_),
                       [&](const Case& c) { return holds(where, c) && kernel.takes(c); });
}

Turn CaseOrder::turn(int64_t index) const {
  const int64_t given = std::ssize(plan_.given);
  if (index < given) return {Turn::Stage::given, index};
  const int64_t suspected = std::ssize(suspects_);
  if (index < given + suspected) {
    return {Turn::Stage::suspected, index - given, 0, &find_property("accuracy")};
  }
  if (index < first_drawn()) {
    return {Turn::Stage::sanitized, index - given - suspected, 0, &find_property("sanitizer")};
  }
  const auto [round, place] = std::div(index - first_drawn(), std::ssize(round_));
  Turn turn = round_[place];
  turn.round = round;
  return turn;
}

std::optional<GivenCase> CaseOrder::at(int64_t index, Where further) const {
  const auto [stage, round, repeat, property] = turn(index);
  if (stage == Turn::Stage::given) return plan_.given[index];
  if (stage == Turn::Stage::suspected) return GivenCase{property, suspects_[round]};
  further.insert(further.begin(), where.begin(), where.end());
  auto c = generate(kernel_, *property, further, plan_.seed, round * turns_of(*property) + repeat,
                    plan_.layers);
  if (!c) return std::nullopt;
  return GivenCase{property, std::move(*c)};
}

bool can_draw(const Kernel& kernel, const Plan& plan) {
  const Where where = parse_where(kernel.op->signature, plan.where);
  return std::ranges::any_of(all_properties(), [&](const Property& property) {
    return is_asked(property, plan) && generate(kernel, property, where, plan.seed, 0, plan.layers);
  });
}

std::vector<GivenCase> draw_cases(const Kernel& kernel, const Plan& plan, int64_t count) {
  const Plan drawing{.properties = plan.properties,
                     .where = plan.where,
                     .layers = plan.layers,
                     .seed = plan.seed,
                     .cases = count};
  const CaseOrder order(kernel, drawing);
  std::vector<GivenCase> drawn;
  for (int64_t index = 0; index < std::min(count, order.end()); ++index) {
    if (auto one = order.at(index)) drawn.push_back(std::move(*one));
  }
  return drawn;
}

std::string describe_selection(const Plan& plan) {
  std::string layers;
  for (const Layer& layer : plan.layers) layers += " layer=" + layer.name();
  return fmt::format("properties={} cases={} seconds={} sanitized={} where={}{}",
                     join(plan.properties, ","), plan.cases, plan.seconds, plan.sanitized_cases,
                     join(split(plan.where), " "), layers);
}

void require_memory(const Case& c) {
  if (memory_needed(c) <= memory_available()) return;
  throw UsageError(
      fmt::format("the case is too large for memory: checking '{}' takes about {:.1f} GiB, and "
                  "this machine has {:.1f}",
                  c.line(), memory_needed(c) / 0x1p30, memory_available() / 0x1p30));
}

}  // namespace attncheck::inline runner
