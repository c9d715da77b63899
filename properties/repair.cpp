// Moves a drawn case inside a set of conditions, so that narrow ones need no lucky draw.
#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/generator.hpp"

namespace attncheck {
namespace {

constexpr int kRounds = 6;
constexpr int kRedraws = 6;

void meet_modulus(Case& c, const Clause& clause, int64_t target, Draw& draw) {
  const int64_t size = c.integer(clause.key);
  if (!parse_integer(clause.modulus) && size > 0 && draw.one_in(2)) {
    std::vector<int64_t> divisors;
    for (int64_t n = 1; n * n <= size; ++n) {
      if (size % n == 0) divisors.insert(divisors.end(), {n, size / n});
    }
    c = c.with(clause.modulus, draw.pick(divisors));
    return;
  }
  const int64_t modulus = std::max(std::stoll(resolve(c, clause.modulus)), 1LL);
  const int64_t remainder = clause.relation == "=" ? target : draw.between(0, modulus - 1);
  const int64_t met = size / modulus * modulus + remainder;
  c = c.with(clause.key, met > 0 ? met : modulus);
}

void meet_size(Case& c, const Clause& clause, Axis axis, Draw& draw) {
  const std::string word = draw.pick(clause.values);
  const int64_t target = std::stoll(resolve(c, word));
  if (!clause.modulus.empty()) return meet_modulus(c, clause, target, draw);
  if (clause.relation == "=") {
    // Of two dimensions that must agree, the one that can copy the other does.
    const auto copies = [&](const std::string& name, const std::string& other) {
      return !parse_integer(name) &&
             find_named(draw.signature.dimensions, "", name).fallback == other;
    };
    c = copies(clause.key, word)   ? c.without(clause.key)
        : copies(word, clause.key) ? c.without(word)
                                   : c.with(clause.key, target);
    return;
  }
  for (int i = 0; i < kRedraws && !clause.holds(c); ++i) c = c.with(clause.key, draw.size(axis));
  if (clause.holds(c) || clause.relation == "!=") return;
  const int64_t edge = target + (clause.relation == ">") - (clause.relation == "<");
  const int64_t inward = draw.one_in(2) ? 0 : draw.between(0, edge / 2);
  const int64_t least = axis == Axis::batch || axis == Axis::token ? 0 : 1;
  c = c.with(clause.key,
             std::max(least, clause.relation[0] == '<' ? edge - inward : edge + inward));
}

void meet_other(Case& c, const Clause& clause, Draw& draw) {
  if (clause.relation == "=" || clause.relation == "<=" || clause.relation == ">=") {
    c.keys[clause.key] = draw.pick(clause.values);
  } else if (clause.relation == ">") {
    c = c.with(clause.key, int64_t(std::min(std::stod(clause.values[0]), 1e12)) + 1);
  } else {
    const Case other = draw.any_case();
    c = other.keys.contains(clause.key) ? c.with(clause.key, other.text(clause.key))
                                        : c.without(clause.key);
  }
}

}  // namespace

void repair(Case& c, const Where& conditions, Draw& draw) {
  const auto& dimensions = draw.signature.dimensions;
  for (int round = 0; round < kRounds; ++round) {
    bool changed = false;
    for (const Clause& clause : conditions) {
      if (is_trait(clause.key) || clause.holds(c)) continue;
      changed = true;
      const auto dimension = std::ranges::find(dimensions, clause.key, &Dimension::name);
      if (dimension != dimensions.end()) {
        meet_size(c, clause, dimension->axis, draw);
      } else {
        meet_other(c, clause, draw);
      }
    }
    if (!changed) return;
  }
}

}  // namespace attncheck
