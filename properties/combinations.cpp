// combinations: every class of one feature meets every class of each other one, so that a long
// context or a large batch is checked with each option, dtype, pattern, group size and head dim.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "properties/generate/cost.hpp"
#include "properties/generate/features.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

constexpr double kShareOfBudget = 1.0 / 4;  // there are more of these cases than of workloads

// Each feature goes through its classes in a cycle. No two cycles' lengths have a common factor, so
// cycles of p and q cases bring every pair of their classes together within p·q cases.
std::vector<int64_t> cycle_lengths(const std::vector<Feature>& features) {
  std::vector<size_t> order(features.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return features[i].size(); });
  std::vector<int64_t> lengths(features.size());
  int64_t product = 1;
  for (const size_t i : order) {
    for (lengths[i] = std::ssize(features[i]); std::gcd(lengths[i], product) > 1;) ++lengths[i];
    product *= lengths[i];
  }
  return lengths;
}

Case draw_case(Draw& draw) {
  const auto& features = features_of(draw.signature);
  const auto lengths = cycle_lengths(features);
  const double budget = kShareOfBudget * budget_at_scale(draw);
  Case c = draw.plain_case(1, 16);
  for (const Dimension& x : draw.signature.dimensions) {
    if (x.axis == Axis::token) c = c.with(x.name, draw.between(2, 40));
  }
  std::vector<size_t> order(features.size());
  std::iota(order.begin(), order.end(), 0);
  // The last two are the dear ones, and each gets the first chance in turn.
  if (draw.one_in(2)) std::reverse(order.end() - 2, order.end());
  draw.budget = INFINITY;
  for (const size_t i : order) {
    const size_t turn = (draw.index + draw.shift) % lengths[i];
    // A spare turn gets any class, and so does one whose class the conditions seem to rule out.
    const bool any = turn >= features[i].size() || draw.attempt >= kPatience;
    const FeatureClass& wanted =
        any ? features[i][draw.between(0, std::ssize(features[i]) - 1)] : features[i][turn];
    // Where the class is too dear, another member of it may not be, or one without gradients.
    for (const char* grad : {"", "", "none", "none", "none"}) {
      const Case next = draw.settled(wanted.give(draw, *grad ? c.with("grad", grad) : c));
      if (cost_of(draw.kernel, next) > std::max(budget, cost_of(draw.kernel, c))) continue;
      c = next;
      break;
    }
  }
  // A kernel that compiles may hold the case to more heads or a wider one.
  draw.budget = std::max(budget, draw.kernel.op->work(c));
  return c;
}

}  // namespace

extern const Property kCombinations{
    .name = "combinations",
    .summary = "every pair of a size, an option, a pattern, a dtype, a group size and a head dim",
    .weight = 3,
    .draw = draw_case,
    .check = check_accuracy};

}  // namespace attncheck::inline properties
