// Compares the code of cases that differ in one key.
#include "runner/variants/costs.hpp"

#include <algorithm>

namespace attncheck::inline runner {
namespace {

// Of each kind that Triton tells apart (1, multiples of 16, others), on both sides of the usual
// tiles, by which wrappers choose their constants.
std::vector<int64_t> sizes_to_compare(Axis axis) {
  if (axis == Axis::token) return {1, 3, 15, 16, 19, 32, 35, 48, 131, 256, 300, 1024, 1100};
  return axis == Axis::batch ? std::vector<int64_t>{1, 2, 5} : std::vector<int64_t>{1, 2, 3, 8, 16};
}

bool is_open(const Kernel& kernel, const Case& c) {
  return inconsistency(c).empty() && kernel.takes(c);
}

// Others along its axis keep their sizes if the kernel allows it, and follow it otherwise.
std::optional<Case> resized(const Kernel& kernel, const Case& c, const Dimension& dimension,
                            int64_t size) {
  Case alone = c;
  Case together = c;
  for (const Dimension& x : c.signature->dimensions) {
    if (x.axis != dimension.axis) continue;
    alone = alone.with(x.name, x.name == dimension.name ? size : c.integer(x.name));
    together = together.with(x.name, size);
  }
  if (is_open(kernel, alone)) return alone;
  return is_open(kernel, together) ? std::optional(together) : std::nullopt;
}

// Whether some of the cases ran, and each that ran needs no other code.
bool all_run_on(const std::vector<DryCall>& calls, const Code& code) {
  return std::ranges::any_of(calls, &DryCall::ran) &&
         std::ranges::all_of(calls, [&](const DryCall& x) {
           return x.end == DryCall::End::refused || x.runs_on(code);
         });
}

}  // namespace

void measure_keys(const Kernel& kernel, Compiler& compiler, const Case& c, Variants& variants) {
  const Code code = compiler.ask(c).code;
  const auto ask = [&](const std::string& key, const std::vector<std::string>& values) {
    std::vector<Case> cases;
    for (const auto& value : values) {
      const Case other = pruned(c.with(key, value));
      if (other.text(key) == value && is_open(kernel, other)) cases.push_back(other);
    }
    return compiler.ask(cases);
  };
  for (const Option& option : c.signature->options) {
    if (option.of_inputs) continue;
    const auto on = ask(option.name, {option.choices.begin() + 1, option.choices.end()});
    const auto first = std::ranges::find_if(on, &DryCall::ran);
    if (first == on.end() || !all_run_on(on, first->code)) continue;
    const bool is_free = first->runs_on(code) && all_run_on(ask(option.name, option.choices), code);
    (is_free ? variants.free_keys : variants.switches).insert(option.name);
  }
  if (all_run_on(ask("grad", {"none", c.signature->operands[0].name}), code))
    variants.free_keys.insert("grad");

  std::vector<Case> with_other_heads;
  std::vector<std::string> heads;
  for (const Dimension& dimension : c.signature->dimensions) {
    if (dimension.axis != Axis::head) continue;
    heads.push_back(dimension.name);
    for (const int64_t size : sizes_to_compare(Axis::head)) {
      if (const auto other = resized(kernel, c, dimension, size))
        with_other_heads.push_back(*other);
    }
  }
  if (all_run_on(compiler.ask(with_other_heads), code))
    variants.free_keys.insert(heads.begin(), heads.end());
}

void assume_keys(const Signature& signature, Variants& variants) {
  for (const Dimension& x : signature.dimensions) {
    if (x.axis != Axis::channel) variants.free_keys.insert(x.name);
  }
  for (const Option& x : signature.options) {
    if (!x.opt_in) variants.free_keys.insert(x.name);
    if (x.opt_in && x.numeric) variants.switches.insert(x.name);
  }
}

void measure_sizes(const Kernel& kernel, Compiler& compiler, Variants& variants) {
  std::vector<Case> cases;
  std::vector<std::pair<const Variant*, bool*>> answers;
  for (Variant& variant : variants.shared) {
    for (const Dimension& dimension : variant.c.signature->dimensions) {
      if (dimension.axis != Axis::batch && dimension.axis != Axis::token) continue;
      if (variant.sizes.contains(dimension.name)) continue;
      auto& tried = variant.sizes[dimension.name] = {{variant.c.integer(dimension.name), true}};
      for (const int64_t size : sizes_to_compare(dimension.axis)) {
        const auto [entry, is_new] = tried.try_emplace(size, false);
        const auto other = is_new ? resized(kernel, variant.c, dimension, size) : std::nullopt;
        if (!other) continue;
        cases.push_back(*other);
        answers.emplace_back(&variant, &entry->second);
      }
    }
  }
  const std::vector<DryCall> calls = compiler.ask(cases);
  for (size_t i = 0; i < calls.size(); ++i) {
    *answers[i].second = calls[i].runs_on(compiler.ask(answers[i].first->c).code);
  }
}

}  // namespace attncheck::inline runner
