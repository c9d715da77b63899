// Lays the report's cells out in columns of fixed widths.
#include "cli/bench/table.hpp"

#include <fmt/core.h>

#include "cli/console.hpp"
#include "cli/report/merge.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr std::array<size_t, 5> kFigureWidths{13, 8, 8, 6, 8};
constexpr double kManyZeros = 0.125;

std::string ratio(const std::optional<Timing>& first, const std::optional<Timing>& own) {
  return first && own ? fmt::format("{:.2f}x", first->median() / own->median()) : "";
}

}  // namespace

SpeedTable::SpeedTable(const Series& series, const std::vector<const Kernel*>& kernels)
    : sweep_{.has_backward = series.points[0].c.has_backward()}, has_ratios_(kernels.size() > 1) {
  Row places;
  name_width_ = sweep_.columns()[2].size();
  for (const Kernel* kernel : kernels) {
    add_once(places, kernel->place());
    name_width_ = std::max(name_width_, kernel->name.size());
  }
  if (places.size() > 1) {
    places.clear();
    for (const Kernel* kernel : kernels) places.push_back(kernel->place() + " for " + kernel->name);
  }
  print(fmt::format("{}  on {}\n", series.title, join(places, ", ")));
  print_row(sweep_.columns(), {"speed", "speed"}, "compared");
}

void SpeedTable::print_row(Row cells, const Row& ratios, const std::string& compared) const {
  std::string line = fmt::format("{:>5} {:>6}  {:<{}}", cells[0], cells[1], cells[2], name_width_);
  for (size_t i = 0; i + kSweepTextColumns < cells.size(); ++i) {
    const size_t figure = i % kFigureWidths.size();
    line += fmt::format(" {:>{}}", cells[i + kSweepTextColumns], kFigureWidths[figure]);
    if (figure == 0 && has_ratios_) line += fmt::format(" {:>6}", ratios[i / kFigureWidths.size()]);
  }
  line += fmt::format(" {:>8}", compared);
  print(line.erase(line.find_last_not_of(' ') + 1) + "\n");
}

void SpeedTable::print_point(const Series::Point& point,
                             const std::vector<Measurement>& measurements) {
  const Measurement& first = measurements[0];
  for (size_t i = 0; i < measurements.size(); ++i) {
    const Measurement& m = measurements[i];
    sweep_.rows.push_back({.batch = point.batch,
                           .length = point.length,
                           .series = i,
                           .name = m.kernel,
                           .measured = &measured_.emplace_back(Measured{.measurement = m})});
    print_row(sweep_.cells(sweep_.rows.back()),
              {ratio(first.forward, m.forward), ratio(first.backward, m.backward)},
              m.cell == Cell::timed ? fmt::format("{:.3g}%", 100 * m.compared) : "");
  }
}

void SpeedTable::print_notes() const {
  Row notes = sweep_.notes();
  for (const SweepRow& row : sweep_.rows) {
    const double zeroed = row.measured->measurement.zeroed;
    if (zeroed <= kManyZeros) continue;
    add_once(notes, fmt::format("batch {}, length {}: sampling left {:.0f}% of the upstream "
                                "gradient 0, which can flatter a backward pass",
                                row.batch, row.length, 100 * zeroed));
  }
  for (const std::string& note : notes) print("  " + join(split(note, "\n"), "\n    ") + "\n");
  print("\n");
}

}  // namespace attncheck
