// The names of cells, and the statistics of repeats.
#include "runner/timing/measurement.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "fixtures/errors.hpp"

namespace attncheck::inline runner {
namespace {

struct NamedCell {
  std::string_view name;
  Cell cell;
};

constexpr auto kCells = std::to_array<NamedCell>({{"timed", Cell::timed},
                                                  {"failed", Cell::failed},
                                                  {"crashed", Cell::crashed},
                                                  {"weak", Cell::weak},
                                                  {"unsupported", Cell::unsupported},
                                                  {"out_of_memory", Cell::out_of_memory},
                                                  {"too_slow", Cell::too_slow},
                                                  {"too_large", Cell::too_large}});

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * double(values.size() - 1);
  const auto below = size_t(place);
  const double above = values[std::min(below + 1, values.size() - 1)];
  return values[below] + (place - double(below)) * (above - values[below]);
}

void add_round(std::optional<Timing>& all, const std::optional<Timing>& round) {
  if (!all || !round) return all.reset();
  all->seconds.insert(all->seconds.end(), round->seconds.begin(), round->seconds.end());
  all->peak_bytes = std::max(all->peak_bytes, round->peak_bytes);
}

}  // namespace

std::string to_string(Cell cell) { return std::string(kCells[size_t(cell)].name); }
Cell parse_cell(const std::string& name) { return find_named(kCells, "cell", name).cell; }

double Timing::median() const { return quantile(seconds, 0.5); }

double Timing::spread() const {
  return (quantile(seconds, 0.75) - quantile(seconds, 0.25)) / median();
}

void add_round(Measurement& all, const Measurement& round) {
  if (all.cell != Cell::timed) return;
  if (round.cell != Cell::timed) {
    all = round;
    return;
  }
  add_round(all.forward, round.forward);
  add_round(all.backward, round.backward);
  if (all.backward_gap.empty()) all.backward_gap = round.backward_gap;
}

}  // namespace attncheck::inline runner
