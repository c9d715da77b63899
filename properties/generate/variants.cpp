// Which cases run on a variant's code.
#include "properties/generate/variants.hpp"

#include <algorithm>
#include <iterator>
#include <optional>

#include "fixtures/text.hpp"
#include "properties/ordinary.hpp"

namespace attncheck::inline properties {
namespace {

// Triton specialises on whether an integer is a multiple of this.
constexpr int64_t kSpecialisedMultiple = 16;

// A size that was not tried runs the same code if the nearest tried sizes of its kind do.
bool keeps_code(const std::map<int64_t, bool>& tried, int64_t size) {
  if (const auto known = tried.find(size); known != tried.end()) return known->second;
  std::optional<bool> below;
  std::optional<bool> above;
  for (const auto& [other, same] : tried) {
    if ((other % kSpecialisedMultiple == 0) != (size % kSpecialisedMultiple == 0) || other == 1)
      continue;
    if (other < size) below = same;
    if (other > size && !above) above = same;
  }
  const auto is_same = [](const auto& x) { return x.second; };
  return size > 1 && std::ranges::count_if(tried, is_same) > 1 && (below || above) &&
         below.value_or(true) && above.value_or(true);
}

int64_t fitted_size(const Variant& variant, const std::string& name, int64_t size) {
  const auto tried = variant.sizes.find(name);
  if (tried == variant.sizes.end()) return variant.c.integer(name);
  if (keeps_code(tried->second, size)) return size;
  std::vector<int64_t> same;
  for (const auto& [other, keeps] : tried->second) {
    if (keeps) same.push_back(other);
  }
  return same[size % std::ssize(same)];
}

bool keeps_option(const Variants& variants, const Option& option, const Case& own, const Case& c) {
  const auto is_on = [&](const Case& x) { return x.text(option.name) != option.choices[0]; };
  return option.of_inputs || variants.free_keys.contains(option.name) ||
         own.text(option.name) == c.text(option.name) ||
         (variants.switches.contains(option.name) && is_on(own) && is_on(c));
}

bool keeps_gradients(const Variants& variants, const Case& own, const Case& c) {
  return own.text("grad") == c.text("grad") ||
         (variants.free_keys.contains("grad") && own.text("grad") == "all");
}

bool have_same_dtypes(const Case& a, const Case& b) {
  return std::ranges::all_of(a.operands(),
                             [&](const Operand* x) { return a.dtype(*x) == b.dtype(*x); });
}

// The keys that place tensors in memory.
std::map<std::string, std::string> placement_of(Case c) {
  for (const auto& [key, value] : with_dense_tensors(c).keys) c.keys.erase(key);
  return c.keys;
}

bool runs_on(const Variants& variants, const Variant& variant, const Case& c) {
  const Case& own = variant.c;
  const auto keeps_size = [&](const Dimension& x) {
    const int64_t size = c.integer(x.name);
    return variants.free_keys.contains(x.name) || fitted_size(variant, x.name, size) == size;
  };
  return own.text("dtype") == c.text("dtype") && own.text("config") == c.text("config") &&
         std::ranges::all_of(c.signature->dimensions, keeps_size) &&
         keeps_gradients(variants, own, c) &&
         std::ranges::all_of(c.signature->options,
                             [&](const Option& x) { return keeps_option(variants, x, own, c); }) &&
         have_same_dtypes(c, own) &&
         (variants.free_placement || placement_of(own) == placement_of(c));
}

}  // namespace

Case fitted(const Variants& variants, const Variant& variant, Case c) {
  const Case& own = variant.c;
  const Case drawn = c;
  for (const Dimension& x : c.signature->dimensions) {
    if (variants.free_keys.contains(x.name)) continue;
    c.keys[x.name] = std::to_string(fitted_size(variant, x.name, drawn.integer(x.name)));
  }
  for (const Option& option : c.signature->options) {
    if (!keeps_option(variants, option, own, c)) c.keys[option.name] = own.text(option.name);
  }
  if (!keeps_gradients(variants, own, c)) c.keys["grad"] = own.text("grad");
  const auto is_dtype = [](const auto& key) { return key.first.ends_with("dtype"); };
  std::erase_if(c.keys, is_dtype);
  std::ranges::copy_if(own.keys, std::inserter(c.keys, c.keys.end()), is_dtype);
  return c.with("config", own.text("config"));
}

bool is_cheap(const Variants& variants, const Case& c) {
  const auto is_alike = [&](const Case& x) { return runs_on(variants, {x}, c); };
  return variants.shared.empty() ||
         std::ranges::any_of(variants.shared,
                             [&](const Variant& x) { return runs_on(variants, x, c); }) ||
         std::ranges::any_of(
             variants.own, [&](const auto& x) { return std::ranges::any_of(x.second, is_alike); });
}

bool has_own_variants(std::string_view property) {
  return contains({"layout", "memory", "mixed_dtype", "limits", "workloads"}, property);
}

bool has_own_sizes(std::string_view property) {
  return contains({"limits", "workloads"}, property);
}

bool is_cheap(const Kernel& kernel, const Case& c) {
  return !kernel.variants || is_cheap(*kernel.variants, c);
}

}  // namespace attncheck::inline properties
