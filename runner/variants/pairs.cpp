// Greedy covering of pairs of features.
#include "runner/variants/pairs.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "runner/diagnose/probe_cases.hpp"

namespace attncheck::inline runner {
namespace {

// A feature that no variant has yet is worth this many new pairs.
constexpr int kWorthOfFeature = 8;

std::string kind_of_size(const Case& c, const Dimension& dimension) {
  const int64_t size = c.integer(dimension.name);
  if (copies(dimension)) {
    const auto [least, most] = std::minmax({size, c.integer(dimension.fallback)});
    if (least == most) return "same";
    if (dimension.axis == Axis::head)
      return std::has_single_bit(uint64_t(most / least)) ? "groups of 2^n" : "other groups";
    return size == least ? "less" : "more";
  }
  if (dimension.axis == Axis::channel)
    return size == 64 || size == 128 ? std::to_string(size) : "other";
  if (size == 1) return "one";
  if (dimension.axis != Axis::token) return "several";
  return size % 16 == 0 ? "whole tiles" : size < 64 ? "short" : "a tail";
}

std::vector<std::string> features_of(const Case& c, const std::set<std::string>& ignored) {
  std::vector<std::string> features{"dtype " + c.text("dtype")};
  for (const Dimension& x : c.signature->dimensions) {
    if (!ignored.contains(x.name)) features.push_back(x.name + " " + kind_of_size(c, x));
  }
  for (const Option& x : c.signature->options) {
    if (x.of_inputs || ignored.contains(x.name)) continue;
    const std::string value = c.text(x.name);
    features.push_back(x.name + " " + (x.numeric && value != x.choices[0] ? "on" : value));
  }
  for (const Operand& x : c.signature->operands) {
    if (!x.narrow.empty() && !is_real(c.dtype(x))) features.push_back(x.name + " quantised");
  }
  return features;
}

}  // namespace

std::vector<Case> by_new_pairs(std::vector<Case> cases, const std::set<std::string>& ignored,
                               size_t count) {
  std::map<std::string, size_t> numbers;
  std::vector<std::vector<size_t>> features(cases.size());
  for (size_t i = 0; i < cases.size(); ++i) {
    for (const auto& name : features_of(cases[i], ignored))
      features[i].push_back(numbers.try_emplace(name, numbers.size()).first->second);
  }
  std::vector<char> covered(numbers.size() * numbers.size());
  const auto gain = [&](const std::vector<size_t>& own) {
    int sum = 0;
    for (const size_t a : own) {
      for (const size_t b : own)
        sum += covered[a * numbers.size() + b] != 0 ? 0 : a == b ? 2 * kWorthOfFeature : 1;
    }
    return sum;
  };
  count = std::min(count, cases.size());
  for (size_t next = 0; next < count; ++next) {
    std::vector<int> gains(cases.size() - next);
    std::transform(features.begin() + int64_t(next), features.end(), gains.begin(), gain);
    const size_t best = next == 0 ? 0 : next + (std::ranges::max_element(gains) - gains.begin());
    std::swap(cases[next], cases[best]);
    std::swap(features[next], features[best]);
    for (const size_t a : features[next]) {
      for (const size_t b : features[next]) covered[a * numbers.size() + b] = 1;
    }
  }
  cases.resize(count);
  return cases;
}

}  // namespace attncheck::inline runner
