// Finds how a case comes apart, and how much of it a budget covers.
#include "properties/judge/parts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "fixtures/inputs.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "harness/arena.hpp"

namespace attncheck::inline properties {
namespace {

constexpr int64_t kLeastParts = 2;
constexpr int64_t kMostParts = 16;
constexpr double kMemoryBudget = 0x1p30;

// Into how many pieces a case is cut along the batch, and along the heads.
struct Grid {
  int64_t sequences = 1;
  int64_t groups = 1;
};

// Each dimension of heads times `times`, over `over`.
Case with_heads(const Case& c, int64_t times, int64_t over) {
  Case scaled = c;
  for (const auto& [name, axis, fallback] : c.signature->dimensions) {
    if (axis == Axis::head) scaled = scaled.with(name, c.integer(name) / over * times);
  }
  return scaled;
}

Part part_at(const Case& c, const Grid& grid, int64_t piece) {
  Part part{.c = with_heads(c, 1, grid.groups),
            .sequence = piece / grid.groups,
            .group = piece % grid.groups};
  std::vector<std::string> words;
  if (grid.sequences > 1) {
    part.c = part.c.with(c.signature->dimensions[0].name, 1);
    for (const auto& [dimension, suffix] : c.signature->ragged) {
      part.c = with_lengths(part.c, dimension, {sequence_lengths(c, dimension)[part.sequence]});
    }
    words.push_back(fmt::format("sequence {}", part.sequence));
  }
  if (grid.groups > 1) {
    const Operand& main = *std::ranges::find(c.signature->operands, Role::output, &Operand::role);
    const int64_t heads = part.c.shape(main)[2];
    const int64_t first = part.group * heads;
    words.push_back(heads == 1 ? fmt::format("head {}", first)
                               : fmt::format("heads {} to {}", first, first + heads - 1));
  }
  part.name = join(words, ", ");
  return part;
}

// False where a result is a sum over the pieces, as the gradient of a shared weight is.
bool cuts_every_result(const Case& c, const Grid& grid) {
  const Case part = part_at(c, grid, 0).c;
  return std::ranges::all_of(c.operands(), [&](const Operand* x) {
    return x->is_input() || part.shape(*x) != c.shape(*x);
  });
}

// False where a head's number enters the formula. The reference is asked, on a few tokens.
bool heads_are_alike(const Case& c, int64_t groups) {
  Case tiny = with_heads(c, 2, groups).with(c.signature->dimensions[0].name, 1);
  for (const auto& [name, axis, fallback] : c.signature->dimensions) {
    if (axis == Axis::token) tiny = tiny.with(name, 3);
  }
  for (const Ragged& ragged : c.signature->ragged) tiny = tiny.without("lengths" + ragged.suffix);
  tiny = tiny.without("inputs").without("sample").with("grad", "none");
  const Part second = part_at(tiny, {.groups = 2}, 1);
  const auto cut = [&](const std::string& name, const Array& whole) {
    return second.cut(tiny, tiny.operand(name), rows_of(whole), 1);
  };
  const Arrays inputs = make_inputs(tiny);
  Arrays own;
  for (const auto& [name, array] : inputs) own[name] = cut(name, array);
  const Numerics numerics = numerics_for(tiny, "default");
  const Expectations whole = operator_of(c).evaluate(tiny, inputs, numerics, 1);
  const Expectations alone = operator_of(c).evaluate(second.c, own, numerics, 1);
  return std::ranges::all_of(alone, [&](const auto& named) {
    return std::ranges::equal(
        named.second.value.values, cut(named.first, whole.at(named.first).value).values,
        [](double a, double b) { return a == b || std::abs(a - b) <= 1e-9 * (1 + std::abs(a)); });
  });
}

Grid finest_grid(const Case& c) {
  Grid grid{.sequences = c.integer(c.signature->dimensions[0].name), .groups = 0};
  for (const auto& [name, axis, fallback] : c.signature->dimensions) {
    if (axis == Axis::head) grid.groups = std::gcd(grid.groups, c.integer(name));
  }
  if (!cuts_every_result(c, {.sequences = grid.sequences})) grid.sequences = 1;
  if (grid.groups < 2 || !cuts_every_result(c, {.groups = grid.groups}) ||
      !heads_are_alike(c, grid.groups)) {
    grid.groups = 1;
  }
  return grid;
}

// The least that meets the budget, or else the last that still saves much.
int64_t sample_for(const Case& part, double budget) {
  const auto work = [&](int64_t sample) {
    return operator_of(part).work(part.with("sample", sample));
  };
  int64_t chosen = part.integer("sample");
  if (chosen > 1 || !inconsistency(part.with("sample", kSamples[0])).empty()) return chosen;
  for (const int64_t sample : kSamples) {
    if (work(chosen) <= budget || work(sample) > 0.75 * work(chosen)) break;
    chosen = sample;
  }
  return chosen;
}

}  // namespace

Index Part::corner(const Case& whole, const Operand& operand) const {
  const Index shape = c.shape(operand);
  const Index all = whole.shape(operand);
  const bool has_batch = c.axes(operand).starts_with('b');
  Index at{};
  for (int axis = 0; axis < 4; ++axis) {
    if (shape[axis] < all[axis])
      at[axis] = (axis == 0 && has_batch ? sequence : group) * shape[axis];
  }
  return at;
}

Array Part::cut(const Case& whole, const Operand& operand, const RowReader& rows,
                int threads) const {
  const Index start = corner(whole, operand);
  const auto shifted = [&](const Index& at, std::span<double> row) {
    rows({start[0] + at[0], at[1] + start[1], start[2] + at[2], 0}, row);
  };
  return read_all(shifted, c.shape(operand), threads);
}

std::vector<Part> choose_parts(const Case& c, double budget) {
  const Operator& op = operator_of(c);
  if (std::isinf(budget) || (op.work(c) <= budget && memory_needed(c) <= kMemoryBudget)) {
    return {{.c = c}};
  }
  const Grid grid = finest_grid(c);
  const int64_t pieces = grid.sequences * grid.groups;
  const int64_t least = std::min(pieces, kLeastParts);
  Case one = part_at(c, grid, 0).c;
  const int64_t sample = sample_for(one, budget / double(least));
  one = one.with("sample", sample);
  const double fitting = std::min(budget / op.work(one), 2 * kMemoryBudget / memory_needed(one));
  const auto count =
      size_t(std::clamp(fitting, double(least), double(std::min(pieces, kMostParts))));

  std::set<int64_t> chosen{0, pieces - 1};
  Site site{.seed = uint32_t(c.integer("seed")), .stream = stream_of("parts")};
  for (; chosen.size() < count; ++site.at[0]) chosen.insert(random_word(site) % pieces);
  std::vector<Part> parts;
  for (const int64_t piece : chosen) {
    Part& part = parts.emplace_back(part_at(c, grid, piece));
    part.c = part.c.with("sample", sample);
  }
  return parts;
}

}  // namespace attncheck::inline properties
