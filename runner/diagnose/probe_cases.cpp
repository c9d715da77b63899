// The cases on which a Python function is probed.
#include "runner/diagnose/probe_cases.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck::inline runner {
namespace {

using Sizes = std::vector<int64_t>;
using Words = std::vector<std::string>;

// Sequences, heads, tokens and channels. The later ones are for kernels with narrow limits.
constexpr auto kPlainSizes = std::to_array<Index>({{2, 4, 128, 64},
                                                   {1, 8, 256, 128},
                                                   {2, 4, 64, 32},
                                                   {1, 4, 64, 16},
                                                   {1, 4, 128, 80},
                                                   {1, 4, 128, 96},
                                                   {1, 4, 128, 256},
                                                   {1, 1, 128, 64}});

// Each case with each further one of the changes.
std::vector<Case> with_one_more(const std::vector<Case>& cases, const Case& plain,
                                const std::vector<std::pair<std::string, std::string>>& changes) {
  std::vector<Case> more;
  for (const Case& c : cases) {
    for (const auto& [key, value] : changes) {
      const Case other = c.with(key, value);
      if (c.text(key) == plain.text(key) && std::ranges::count(more, other) == 0)
        more.push_back(other);
    }
  }
  return more;
}

// What a function may always need: another choice, one or two optional tensors, those with another
// choice, or all of them. vLLM's kernel takes only packed queries, a paged cache and a causal mask.
std::vector<Case> with_needs(const Kernel& kernel, const Case& c) {
  std::vector<Case> cases{c};
  std::vector<std::pair<std::string, std::string>> tensors;
  std::vector<std::pair<std::string, std::string>> others;
  Case all = c;
  for (const Option& option : c.signature->options) {
    if (option.of_inputs) continue;
    if (option.opt_in ? !brings(*c.signature, option, true) : option.numeric) continue;
    // Of pages, the largest is the one that most kernels take.
    Words choices = option.numeric ? Words{option.choices.back()} : option.choices;
    std::erase_if(choices, [&](const auto& x) {
      return x == c.text(option.name) || (option.opt_in && !contains(kernel.options, option.name));
    });
    for (const auto& choice : choices) {
      cases.push_back(c.with(option.name, choice));
      if (!option.opt_in) others.emplace_back(option.name, choice);
      if (!option.opt_in) continue;
      // One shape of a mask or a bias stands for all, but each way to store sequences is tried.
      if (choice == choices[0] || option.name == "varlen")
        tensors.emplace_back(option.name, choice);
      if (all.text(option.name) != c.text(option.name)) continue;
      if (kernel.takes(all.with(option.name, choice))) all = all.with(option.name, choice);
    }
  }
  const std::vector<Case> one = with_one_more({c}, c, tensors);
  const std::vector<Case> two = with_one_more(one, c, tensors);
  for (const auto& more : {two, with_one_more(one, c, others), with_one_more(two, c, others)}) {
    cases.insert(cases.end(), more.begin(), more.end());
  }
  if (std::ranges::count(cases, all) == 0) cases.push_back(all);
  for (const auto& dtype : cache_dtypes(kernel)) {
    cases.insert(cases.end(), {with_cache(c, dtype), with_cache(all, dtype)});
  }
  return cases;
}

}  // namespace

bool copies(const Dimension& dimension) {
  return !dimension.fallback.empty() && !parse_integer(dimension.fallback);
}

Sizes sizes_to_try(Axis axis, bool compiles) {
  switch (axis) {
    case Axis::batch:
      return {0, 1, 2, 3, 5};
    case Axis::head:
      return {1, 2, 3, 4, 6, 16};
    case Axis::token:
      return {0, 1, 2, 16, 17, 32, 48, 64, 96, 127, 128, 136, 192, 256, 384, 512, 1024};
    case Axis::channel:
      if (compiles) return {8, 16, 32, 33, 40, 64, 80, 128, 256};
      return {1, 8, 16, 20, 32, 33, 34, 40, 48, 64, 80, 96, 128, 192, 256, 320, 512};
  }
  return {};
}

bool brings(const Signature& signature, const Option& option, bool inputs) {
  return std::ranges::any_of(signature.operands, [&](const Operand& x) {
    const auto names_it = [&](const auto& need) { return split(need, "=")[0] == option.name; };
    return (inputs ? x.is_input() && !x.is_backward() && x.role != Role::observed
                   : x.role == Role::output) &&
           std::ranges::any_of(x.needs, names_it);
  });
}

Words cache_dtypes(const Kernel& kernel) {
  Words dtypes = dtype_names(DTypeKind::narrow);
  std::erase_if(dtypes, [&](const auto& name) { return !contains(kernel.options, name); });
  return dtypes;
}

Case with_cache(Case c, const std::string& dtype) {
  for (const Operand& operand : c.signature->operands) {
    if (contains(operand.narrow, dtype)) c = c.with(operand.name + ".dtype", dtype);
  }
  return c;
}

std::vector<Case> plain_cases(const Kernel& kernel) {
  const Signature& signature = kernel.op->signature;
  std::vector<Case> cases;
  for (const auto& [b, h, t, d] : kPlainSizes) {
    const std::map<Axis, int64_t> sizes{
        {Axis::batch, b}, {Axis::head, h}, {Axis::token, t}, {Axis::channel, d}};
    Case c{.signature = &signature, .keys = {{"grad", "none"}}};
    for (const auto& dimension : signature.dimensions) {
      if (!copies(dimension)) c = c.with(dimension.name, sizes.at(dimension.axis));
    }
    for (const Clause& clause : kernel.domain) {
      const bool is_option = std::ranges::count(signature.options, clause.key, &Option::name) > 0;
      if (is_option && clause.relation == "=" && !clause.holds(c))
        c = c.with(clause.key, clause.values[0]);
    }
    for (const char* dtype : {"bf16", "fp16", "fp32"}) {
      std::ranges::copy(with_needs(kernel, c.with("dtype", dtype)), std::back_inserter(cases));
    }
  }
  // A decoding kernel takes one query only.
  for (const auto& dimension : signature.dimensions) {
    if (dimension.axis != Axis::token || !copies(dimension)) continue;
    for (const Case& c : std::vector(cases)) {
      cases.push_back(c.with(dimension.name, c.text(dimension.name)).with(dimension.fallback, 1));
    }
  }
  if (contains(kernel.options, "pool")) {  // one that decodes from a pool, a few tokens or one
    const std::vector<Case> longer = cases;
    for (const int64_t tokens : {2, 1}) {
      for (const Case& c : longer) cases.push_back(c.with("t", tokens));
    }
  }
  std::erase_if(cases,
                [&](const Case& c) { return !inconsistency(c).empty() || !kernel.takes(c); });
  if (!cases.empty()) return cases;
  const Where plain = parse_where(signature, "grad=none inputs=normal");
  if (const auto c = generate(kernel, find_property("accuracy"), plain, 0, 0)) cases.push_back(*c);
  return cases;
}

std::vector<Case> siblings(const Case& c) {
  std::vector<Case> cases;
  const auto add_scaled = [&](Axis axis, double factor) {
    Case scaled = c;
    for (const auto& dimension : c.signature->dimensions) {
      const auto size = int64_t(std::max(1.0, factor * c.real(dimension.name)));
      if (dimension.axis == axis) scaled = scaled.with(dimension.name, size);
    }
    cases.push_back(scaled);
  };
  for (const Axis axis : {Axis::batch, Axis::token, Axis::channel}) add_scaled(axis, 0.5);
  for (const Axis axis : {Axis::head, Axis::token}) add_scaled(axis, 2);
  add_scaled(Axis::token, 0.125);
  for (const Option& option : c.signature->options) {
    if (option.opt_in || option.numeric || option.of_inputs) continue;
    for (const auto& choice : option.choices) {
      if (choice != c.text(option.name)) cases.push_back(c.with(option.name, choice));
    }
  }
  return cases;
}

}  // namespace attncheck::inline runner
