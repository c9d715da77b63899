// Takes a case off its edges, one at a time.
#include "runner/diagnose/edges.hpp"

#include <algorithm>

#include "fixtures/placement.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/generator.hpp"
#include "properties/ordinary.hpp"

namespace attncheck::inline runner {
namespace {

constexpr int64_t kAligned = 16;  // elements, which is 16 bytes or more in any dtype

bool meets(const Case& c, const std::string& conditions) {
  return inconsistency(c).empty() && holds(parse_where(*c.signature, conditions), c);
}

// The same views with small, aligned offsets and gaps. A kernel that ignores a stride still fails
// on them, and so is not blamed on the edge.
Case with_tame_views(const Case& c, const Kernel& kernel) {
  Case tame = with_dense_tensors(c);
  for (const Operand* x : c.operands()) {
    const std::string layout = x->name + ".layout";
    if (c.keys.contains(layout) && place(c, *x, kernel.layout).strides[3] == 1)
      tame.keys[layout] = c.text(layout);
    if (c.keys.contains(x->name + ".offset")) tame = tame.with(x->name + ".offset", kAligned);
    for (const char axis : {'h', 't', 'b'}) {
      if (c.keys.contains(x->name + ".stride_" + axis)) pad(tame, *x, axis, kAligned, kernel);
    }
  }
  return meets(tame, "aligned=1 far=0") ? tame : with_dense_tensors(c);
}

Case with_one_dtype(Case c) {
  std::erase_if(c.keys, [](const auto& key) {
    return key.first.ends_with(".dtype") && is_real(parse_any_dtype(key.second));
  });
  return c;
}

}  // namespace

std::vector<Edge> edges_of(const Case& c, const Kernel& kernel) {
  std::vector<Edge> edges;
  const auto offer = [&](const std::string& condition, const Case& other) {
    const Case without = pruned(other);
    if (meets(c, condition) && inconsistency(without).empty() && !meets(without, condition)) {
      edges.push_back({parse_where(*c.signature, condition).at(0), simplified(without)});
    }
  };
  for (const auto& [name, axis, fallback] : c.signature->dimensions) {
    if (!c.keys.contains(name)) continue;
    offer(name + "=0", c.with(name, 2));
    offer(name + ">=" + std::to_string(kLargestGrid + 1), c.with(name, kLargestGrid));
  }
  if (c.keys.contains("scale")) offer("scale<=0", c.without("scale"));
  for (const char* trait : {"far=1", "aligned=0"}) offer(trait, with_tame_views(c, kernel));
  offer("mixed=1", with_one_dtype(c));
  // Extreme patterns, gains, NaN in unused slots and -inf in a bias.
  for (const auto& [key, value] : c.keys) {
    const auto& options = c.signature->options;
    const auto option = std::ranges::find(options, key, &Option::name);
    if (key.ends_with("gain")) offer(key + "!=" + c.without(key).text(key), c.without(key));
    const bool of_values = key == "inputs" || (option != options.end() && option->of_inputs);
    if (of_values && !has_moderate_values({.signature = c.signature, .keys = {{key, value}}}))
      offer(key + "=" + value, c.without(key));
  }
  for (const auto& [dimension, suffix] : c.signature->ragged) {
    auto lengths = sequence_lengths(c, dimension);
    if (c.integer(dimension) == 0 || std::ranges::count(lengths, 0) == 0) continue;
    std::ranges::replace(lengths, 0, 1);
    const Case without = with_lengths(c, dimension, lengths);
    if (!inconsistency(without).empty()) continue;
    edges.push_back(
        {{.key = "lengths" + suffix, .relation = "!=", .values = {"full", "nonempty"}}, without});
  }
  return edges;
}

}  // namespace attncheck::inline runner
