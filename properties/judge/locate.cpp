// Says where in a tensor its wrong elements lie.
#include "properties/judge/locate.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "fixtures/text.hpp"

namespace attncheck::inline properties {
namespace {

constexpr int64_t kHeatCells = 32;
constexpr float kHottest = 1e6;

// `failing` counts all the wrong elements: a few of them lie in a narrow range by chance.
std::string along_axis(char axis, const std::set<int64_t>& wrong, int64_t size, int64_t failing) {
  const int64_t first = *wrong.begin();
  const int64_t last = *wrong.rbegin();
  const double covered = double(last - first + 1) / double(size);
  if (covered == 1 || (covered > 0.75 && size > 8) ||
      (first != size - 1 && std::pow(covered, double(failing - 1)) > 0.01))
    return "";
  if (first == size - 1) return "only the last " + axis_noun(axis);
  if (first == last) return fmt::format("only {} {}", axis_noun(axis), first);
  if (axis == char(Axis::token) && first % 16 == 0 && last == size - 1) {
    const int64_t tile = std::min<int64_t>(first & -first, 256);
    if (size - first <= tile) return fmt::format("only the last tile, rows {} to {}", first, last);
  }
  return fmt::format("only {}s {} to {}", axis_noun(axis), first, last);
}

// Whether one factor turns every wanted value into the one that was given.
std::string constant_factor(const Comparison& x) {
  double product = 0;
  double norm = 0;
  for (int64_t i = 0; i < x.got.size(); ++i) {
    const double want = x.expected.value.values[i];
    if (!x.is_checked(i) || std::isinf(want)) continue;
    product += want * x.got.values[i];
    norm += want * want;
  }
  const double factor = product / norm;
  if (!std::isfinite(factor) || x.got.size() < 4) return "";
  if (std::ranges::all_of(x.got.values, [](double got) { return got == 0; })) return "all zeros";
  // So near to 1, the slack below would explain the errors, and not the factor.
  if (std::abs(factor - 1) < info(x.dtype).format.u()) return "";
  for (int64_t i = 0; i < x.got.size(); ++i) {
    // Dividing moves the last rounding to another place in its binade.
    const double got = x.got.values[i] / factor;
    const double slack = std::abs(got - x.expected.value.values[i]) - 3 * x.last_rounding(i);
    if (x.share(i, got) > 1 && !(slack <= x.tolerance(i))) return "";
  }
  return fmt::format("a constant factor: {:.4g} times the right values", factor);
}

}  // namespace

std::string axis_noun(char axis) {
  static const std::map<char, std::string> nouns{{'b', "sequence"},    {'t', "row"},
                                                 {'h', "head"},        {'s', "key"},
                                                 {'k', "key channel"}, {'p', "slot"}};
  return nouns.contains(axis) ? nouns.at(axis) : "channel";
}

std::string locate(const Comparison& x, bool finite) {
  if (auto factor = constant_factor(x); !factor.empty()) return factor;
  std::array<std::set<int64_t>, 4> wrong;
  int64_t failing = 0;
  for (int64_t i = 0; i < x.got.size(); ++i) {
    if (x.share(i) <= 1 || std::isfinite(x.got.values[i]) != finite) continue;
    ++failing;
    const Index at = unflatten(x.got.shape, i);
    for (int axis = 0; axis < 4; ++axis) wrong[axis].insert(at[axis]);
  }
  std::vector<std::string> phrases;
  for (size_t axis = 0; axis < x.axes.size() && failing > 0; ++axis) {
    const char letter = axis == 0 && x.name == "new_state_pool" ? 'p' : x.axes[axis];
    auto phrase = along_axis(letter, wrong[axis], x.got.shape[axis], failing);
    if (!phrase.empty()) phrases.push_back(std::move(phrase));
  }
  return join(phrases, "; ");
}

std::vector<std::vector<float>> heat_map(const Comparison& x) {
  const Index& shape = x.got.shape;
  const int64_t rows = std::min(shape[1], kHeatCells);
  const int64_t columns = std::min(shape[3], kHeatCells);
  std::vector<std::vector<float>> heat(rows, std::vector<float>(columns));
  for (int64_t i = 0; i < x.got.size(); ++i) {
    const Index at = unflatten(shape, i);
    float& cell = heat[at[1] * rows / shape[1]][at[3] * columns / shape[3]];
    cell = std::max(cell, float(std::min<double>(x.share(i), kHottest)));
  }
  return heat;
}

}  // namespace attncheck::inline properties
