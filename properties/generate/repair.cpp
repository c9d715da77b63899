// Moves a drawn case inside a set of conditions, so that narrow ones need no lucky draw.
#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/generator.hpp"

namespace attncheck::inline properties {
namespace {

constexpr int kRounds = 6;
constexpr int kRedraws = 6;

void meet_modulus(Case& c, const Clause& clause, int64_t target, Draw& draw) {
  const int64_t size = c.integer(clause.key);
  const bool by_dimension =
      std::ranges::count(draw.signature.dimensions, clause.modulus, &Dimension::name) > 0;
  if (!parse_integer(clause.modulus) && size > 0 && draw.one_in(by_dimension ? 2 : 4)) {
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
    c.keys[clause.key] = resolve(c, draw.pick(clause.values));
  } else if (clause.relation == ">") {
    c = c.with(clause.key, int64_t(std::min(std::stod(resolve(c, clause.values[0])), 1e12)) + 1);
  } else {
    const Case other = draw.any_case();
    c = other.keys.contains(clause.key) ? c.with(clause.key, other.text(clause.key))
                                        : c.without(clause.key);
  }
}

// As in bias.grad=0.
void meet_gradient(Case& c, const Clause& clause) {
  const std::string name = clause.key.substr(0, clause.key.find('.'));
  std::vector<std::string> wanted;
  for (const Operand* operand : c.operands()) {
    if (operand->role == Role::gradient) wanted.push_back(operand->of);
  }
  if (std::erase(wanted, name) == 0) wanted.push_back(name);
  c.keys["grad"] =
      wanted.empty() ? "none" : canonical_value(*c.signature, "grad", join(wanted, "+"));
}

// Switches on what the clause's option or tensor needs, if the clause fails without it.
bool meet_needs(Case& c, const Clause& clause, Draw& draw) {
  const Signature& signature = draw.signature;
  const size_t dot = clause.key.find('.');
  const auto option = std::ranges::find(signature.options, clause.key, &Option::name);
  const Needs& needs = dot != std::string::npos ? c.operand(clause.key.substr(0, dot)).needs
                       : option != signature.options.end() ? option->needs
                                                           : Needs{};
  if (c.meets(needs) || clause.holds(c.without(clause.key))) return false;
  const auto need = split(draw.pick(needs), "=");
  c.keys[need[0]] =
      need.size() > 1 ? need[1] : draw.alternative(find_named(signature.options, "", need[0]));
  return true;
}

// As in window_left>=0: of the usual values, one that meets it.
bool meet_by_choice(Case& c, const Clause& clause, Draw& draw) {
  const auto option = std::ranges::find(draw.signature.options, clause.key, &Option::name);
  if (option == draw.signature.options.end() || clause.relation == "=") return false;
  auto choices = option->choices;
  std::erase_if(choices, [&](const auto& x) { return !clause.holds(c.with(clause.key, x)); });
  if (!choices.empty()) c.keys[clause.key] = draw.pick(choices);
  return !choices.empty();
}

void meet(Case& c, const Clause& clause, Draw& draw) {
  const auto& dimensions = draw.signature.dimensions;
  const auto dimension = std::ranges::find(dimensions, clause.key, &Dimension::name);
  if (dimension != dimensions.end()) {
    meet_size(c, clause, dimension->axis, draw);
  } else if (clause.key.ends_with(".grad")) {
    meet_gradient(c, clause);
  } else if (!meet_by_choice(c, clause, draw)) {
    meet_other(c, clause, draw);
  }
}

// Traits of the layout are left to chance: the case may have no layout yet.
bool is_mendable(const Clause& clause) {
  return (!is_trait(clause.key) || clause.key.ends_with(".grad")) &&
         std::ranges::all_of(clause.premises, is_mendable);
}

}  // namespace

void repair(Case& c, const Where& conditions, Draw& draw) {
  for (int round = 0; round < kRounds; ++round) {
    bool changed = false;
    for (const Clause& clause : conditions) {
      if (!is_mendable(clause)) continue;
      changed |= meet_needs(c, clause, draw);
      if (clause.holds(c)) continue;
      changed = true;
      // Where its conclusion keeps being undone, a premise goes instead.
      const bool drops_premise = round >= kRounds / 2 && !clause.premises.empty() &&
                                 std::ranges::count(draw.signature.dimensions,
                                                    clause.premises[0].key, &Dimension::name) == 0;
      if (drops_premise) {
        c = c.without(clause.premises[0].key);
      } else {
        meet(c, clause, draw);
      }
    }
    if (!changed) return;
  }
}

}  // namespace attncheck::inline properties
