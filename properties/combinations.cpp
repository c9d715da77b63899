// combinations: every class of one feature meets every class of each other one, so that a long
// context or a large batch is checked with each option, dtype, pattern, group size and head dim.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "fixtures/text.hpp"
#include "properties/generate/cost.hpp"
#include "properties/generate/features.hpp"
#include "properties/ordinary.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

// The size may take a whole budget. The other features may bring a case to this share of one, or
// to so many times what its size costs.
constexpr double kShareOfBudget = 1.0 / 8;
constexpr double kGrowth = 1.5;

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

// The case in that class, if it can be had within the budget. Where it is too dear, another member
// of the class may not be, or one without gradients.
Case moved_into(const FeatureClass& wanted, const Case& c, Draw& draw, double budget) {
  constexpr int kTries = 8;
  constexpr int kTriesWithGradients = 3;
  for (int i = 0; i < kTries; ++i) {
    Case next =
        draw.settled(wanted.give(draw, i < kTriesWithGradients ? c : c.with("grad", "none")));
    if (cost_of(draw.kernel, next) <= budget) return next;
  }
  return c;
}

// Kernels also choose by products of sizes, such as the blocks of a launch or the bytes of K and V.
// So some or all sizes that the case's class leaves free grow until the budget is spent, and the
// other lengths make room, down to a few tokens or a few tiles. The heads grow together and keep
// their groups, and their number is seldom a power of 2, which every block of heads would divide.
Case grown(Case c, const FeatureClass& size, Draw& draw, double budget) {
  constexpr int kMostSteps = 48;
  const auto& dimensions = draw.signature.dimensions;
  const bool in_class = size.holds(c);
  const auto take = [&](const Case& next) {
    const bool fits = holds(draw.conditions(), next) && size.holds(next) == in_class &&
                      cost_of(draw.kernel, next) <= budget;
    if (fits) c = next;
    return fits;
  };
  // On the host, wide heads take much of the budget that those products need.
  Case narrow = c;
  for (const Dimension& x : dimensions) {
    if (x.axis == Axis::channel && draw.kernel.device == "host") narrow = narrow.with(x.name, 16);
  }
  if (draw.one_in(2)) take(narrow);
  std::vector<const Dimension*> free;
  for (const Dimension& x : dimensions) {
    if (x.axis != Axis::channel) c = c.with(x.name, c.integer(x.name));  // it follows no other
  }
  for (const Dimension& x : dimensions) {
    const bool with_others = x.axis == Axis::head && !free.empty() && free.back()->axis == x.axis;
    if (x.axis == Axis::channel || with_others) continue;
    if (x.axis != Axis::token || take(c.with(x.name, draw.between(1, kLongestDraft))))
      free.push_back(&x);
    if (x.axis == Axis::token && draw.one_in(2)) take(c.with(x.name, draw.between(129, 200)));
  }
  std::vector<const Dimension*> turns{draw.pick(free)};
  if (draw.one_in(2)) turns.push_back(draw.pick(free));
  if (draw.one_in(2)) turns = free;
  for (int step = 0; step < kMostSteps && !turns.empty(); ++step) {
    const Dimension* due = draw.pick(turns);
    Case next = c.with(due->name, draw.near(2 * c.integer(due->name)));
    const int64_t factor = draw.between(2, 3);
    for (const Dimension& x : dimensions) {
      if (x.axis == Axis::head && due->axis == Axis::head)
        next = next.with(x.name, factor * c.integer(x.name));
    }
    if (next.integer(due->name) > kLargestGrid || !take(next)) std::erase(turns, due);
  }
  return c;
}

// Without the uncommon options that the kernel does not take, which would only lengthen the cycles.
std::vector<Feature> features_for(const Draw& draw) {
  auto features = features_of(draw.signature);
  for (const Option& x : draw.signature.options) {
    if (!x.uncommon || contains(draw.kernel.options, x.name)) continue;
    std::erase_if(features[1], [&](const FeatureClass& each) { return each.name == x.name; });
  }
  return features;
}

Case draw_for_combinations(Draw& draw) {
  const auto features = features_for(draw);
  const auto lengths = cycle_lengths(features);
  // A spare turn gets any class, and so does one whose class the conditions seem to rule out.
  const auto due = [&](size_t i) -> const FeatureClass& {
    const int64_t turn = (draw.index + draw.shift) % lengths[i];
    const bool any = turn >= std::ssize(features[i]) || draw.attempt >= kPatience;
    return features[i][any ? draw.between(0, std::ssize(features[i]) - 1) : turn];
  };
  Case c = draw.plain_case(1, 16);
  for (const Dimension& x : draw.signature.dimensions) {
    if (x.axis == Axis::token) c = c.with(x.name, draw.spread(2, 40));
  }
  // What every kernel takes, such as a causal mask, is on in most of the calls that are served.
  for (const Option& x : draw.signature.options) {
    if (!x.opt_in && !x.numeric && x.needs.empty()) c = c.with(x.name, draw.pick(x.choices));
  }
  const std::string gradients = c.text("grad");
  draw.budget = INFINITY;
  const FeatureClass& size = due(0);
  c = moved_into(size, c, draw, budget_at_scale(draw));
  const double budget =
      std::max(kShareOfBudget * budget_at_scale(draw), kGrowth * cost_of(draw.kernel, c));

  std::vector<size_t> order(features.size() - 1);
  std::iota(order.begin(), order.end(), 1);
  // The last two are the dear ones, and each gets the first chance in turn.
  if (draw.one_in(2)) std::reverse(order.end() - 2, order.end());
  for (const size_t i : order) c = moved_into(due(i), c, draw, budget);
  // Options go together, so a run that is shorter than the cycles can still have most of their
  // pairs.
  if (draw.one_in(2)) {
    for (const FeatureClass& option : features[1]) {
      if (!option.holds(c) && draw.one_in(4)) c = moved_into(option, c, draw, budget);
    }
  }
  // The gradients that a class went without come back, if the whole budget holds them.
  if (const Case whole = c.with("grad", gradients);
      holds(draw.conditions(), whole) && cost_of(draw.kernel, whole) <= budget_at_scale(draw)) {
    c = whole;
  }
  if (draw.one_in(2)) c = grown(c, size, draw, budget_at_scale(draw));
  // A kernel that compiles may hold the case to more heads, or to wider ones.
  draw.budget = std::max(budget, draw.kernel.op->work(c));
  return c;
}

}  // namespace

extern const Property kCombinations{
    .name = "combinations",
    .summary = "every pair of a size, an option, a pattern, a dtype, a group size and a head dim",
    .weight = 3,
    .draw = draw_for_combinations,
    .check = check_accuracy};

}  // namespace attncheck::inline properties
