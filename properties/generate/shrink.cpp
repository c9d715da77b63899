// The shrink tree of a case.
#include "properties/generate/shrink.hpp"

#include <rapidcheck.h>

#include <algorithm>
#include <set>

#include "fixtures/text.hpp"

namespace attncheck::inline properties {
namespace {

std::set<int64_t> smaller_sizes(int64_t size, Axis axis) {
  std::set<int64_t> sizes;
  if (axis == Axis::channel) sizes = {16, 32, 64, 128};
  // Few of the sizes below would leave the heads in whole groups.
  if (axis == Axis::head) sizes = {2, size / 3, size / 2};
  // A bug in a tail stays when whole tiles go.
  if (axis == Axis::token) sizes = {2, 3, 17, 33, 65, 129, size % 64, size % 64 + 64, size - 64};
  // A common head dim is a better reproducer than a head dim of 1.
  if (size > 1 && !(axis == Axis::channel && sizes.contains(size))) {
    rc::seq::forEach(
        rc::shrink::towards<int64_t>(size, axis == Axis::channel && size > 16 ? 16 : 1),
        [&](int64_t candidate) { sizes.insert(candidate); });
  }
  std::erase_if(sizes, [&](int64_t candidate) { return candidate < 1 || candidate >= size; });
  return sizes;
}

void shrink_sizes(const Case& c, Axis axis, std::vector<Case>& out) {
  Case pinned = c;  // in which no dimension follows another
  for (const auto& dimension : c.signature->dimensions)
    pinned.keys[dimension.name] = c.text(dimension.name);
  Case all_ones = c;
  for (const auto& dimension : c.signature->dimensions) {
    if (dimension.axis == axis && c.integer(dimension.name) > 1)
      all_ones.keys[dimension.name] = "1";
  }
  if (axis != Axis::channel) out.push_back(all_ones);
  for (const auto& [name, its_axis, fallback] : c.signature->dimensions) {
    if (its_axis != axis) continue;
    const Case following = c.without(name);
    if (!fallback.empty() && following.integer(name) < c.integer(name) &&
        following.integer(name) > 0) {
      out.push_back(following);
    }
    for (const int64_t size : smaller_sizes(c.integer(name), axis)) {
      out.push_back(c.with(name, size));
      if (axis != Axis::channel) out.push_back(pinned.with(name, size));
    }
  }
}

}  // namespace

bool is_gross(const Result& result) {
  constexpr double kGrossShare = 32;
  return result.findings.at(0).symptom == Symptom::out_of_bound &&
         std::ranges::any_of(result.tensors,
                             [](const TensorError& t) { return t.share > kGrossShare; });
}

std::vector<std::string> optional_keys(const Case& c) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : simplified(c).keys) {
    const bool sized = std::ranges::count(c.signature->dimensions, key, &Dimension::name) > 0;
    if (!sized && !contains({"dtype", "seed", "grad", "sample"}, key)) keys.push_back(key);
  }
  return keys;
}

std::vector<Case> smaller_cases(const Case& c) {
  std::vector<Case> candidates;
  for (const auto& key : optional_keys(c)) candidates.push_back(c.without(key));
  // Some kernels take a window only on both sides.
  Case open = c;
  for (const Option& x : c.signature->options) {
    if (x.counts_tokens) open = open.without(x.name);
  }
  candidates.push_back(open);
  for (const Axis axis : {Axis::batch, Axis::head, Axis::token}) shrink_sizes(c, axis, candidates);
  candidates.push_back(c.without("seed"));
  if (c.has_backward()) candidates.push_back(c.without("grad"));
  shrink_sizes(c, Axis::channel, candidates);
  candidates.push_back(c.without("dtype"));

  std::vector<Case> smaller;
  std::set<std::map<std::string, std::string>> seen{simplified(c).keys};
  for (const Case& candidate : candidates) {
    Case plain = simplified(pruned(candidate));
    if (seen.insert(plain.keys).second && inconsistency(plain).empty())
      smaller.push_back(std::move(plain));
  }
  return smaller;
}

Case shrink(const Case& c, const std::function<bool(const Case&)>& fails) {
  const auto tree = rc::shrinkable::shrinkRecur(
      c, [](const Case& parent) { return rc::seq::fromContainer(smaller_cases(parent)); });
  return rc::shrinkable::findLocalMin(tree, fails).first;
}

}  // namespace attncheck::inline properties
