// Which cases a kernel can be expected to take.
#include "properties/ordinary.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "fixtures/where.hpp"

namespace attncheck::inline properties {

bool has_moderate_values(const Case& c) {
  const auto is_gain = [](const auto& key) {
    return key.first.ends_with("gain") && key.second != "1";
  };
  // NaN in unused slots, or -inf in a bias.
  const auto is_not_finite = [&](const Option& x) {
    return x.of_inputs && !x.list && !x.needs.empty() && c.text(x.name) != x.choices[0];
  };
  return find_named(patterns(), "input pattern", c.text("inputs")).kind != PatternKind::extreme &&
         std::ranges::none_of(c.keys, is_gain) &&
         std::ranges::none_of(c.signature->options, is_not_finite);
}

bool is_plain(const Case& c) {
  return Clause{.key = "mixed", .relation = "=", .values = {"0"}}.holds(c) &&
         Clause{.key = "contiguous", .relation = "=", .values = {"1"}}.holds(c) &&
         std::ranges::none_of(c.signature->dimensions,
                              [&](const Dimension& d) { return c.integer(d.name) == 0; });
}

namespace {

bool has_trait(const Case& c, const char* trait) {
  return Clause{.key = trait, .relation = "=", .values = {"1"}}.holds(c);
}

// A positive scale, moderate values, aligned rows and no empty sequence.
bool is_tame(const Case& c) {
  const auto has_empty_sequence = [&](const Ragged& x) {
    return std::ranges::count(sequence_lengths(c, x.dimension), 0) > 0;
  };
  const bool positive_scale =
      !c.keys.contains("scale") || parse_real(c.text("scale")).value_or(1) > 0;
  return positive_scale && has_moderate_values(c) && has_trait(c, "aligned") &&
         std::ranges::none_of(c.signature->ragged, has_empty_sequence);
}

}  // namespace

bool is_edge(const Case& c) {
  return !is_tame(c) || has_trait(c, "mixed") || has_trait(c, "far") ||
         std::ranges::any_of(c.signature->dimensions, [&](const Dimension& x) {
           return c.integer(x.name) == 0 || c.integer(x.name) > kLargestGrid;
         });
}

bool is_ordinary(const Case& c) {
  const auto is_quantised = [&](const Operand* x) {
    return info(c.dtype(*x)).kind == DTypeKind::narrow;
  };
  return is_plain(c) && is_tame(c) && std::ranges::none_of(c.operands(), is_quantised);
}

int64_t tokens_of(const Case& c) {
  int64_t tokens = 0;
  for (const auto& dimension : c.signature->dimensions) {
    if (dimension.axis == Axis::token) tokens = c.integer(dimension.name);
  }
  return tokens;
}

Case with_moderate_values(Case c) {
  std::erase_if(c.keys, [](const auto& key) { return key.first.ends_with("gain"); });
  for (const Option& option : c.signature->options) {
    if (option.of_inputs && option.needs.empty()) c.keys.erase(option.name);
  }
  return c.without("inputs");
}

Case with_dense_tensors(Case c) {
  std::erase_if(c.keys, [](const auto& key) {
    return key.first.ends_with("layout") || key.first.ends_with(".offset") ||
           key.first.find(".stride_") != std::string::npos;
  });
  return c;
}

}  // namespace attncheck::inline properties
