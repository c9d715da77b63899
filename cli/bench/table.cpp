// Lays the report's cells out in columns of fixed widths.
#include "cli/bench/table.hpp"

#include <fmt/core.h>

#include "cli/common/console.hpp"
#include "cli/report/merge.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr std::array<size_t, 5> kFigureWidths{13, 8, 8, 6, 8};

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
  print_row(sweep_.columns(), {"speed", "speed"});
}

void SpeedTable::print_row(const Row& cells, const Row& ratios) const {
  std::string line = fmt::format("{:>5} {:>6}  {:<{}}", cells[0], cells[1], cells[2], name_width_);
  for (size_t i = 0; i + kSweepTextColumns + 1 < cells.size(); ++i) {
    const size_t figure = i % kFigureWidths.size();
    line += fmt::format(" {:>{}}", cells[i + kSweepTextColumns], kFigureWidths[figure]);
    if (figure == 0 && has_ratios_) line += fmt::format(" {:>6}", ratios[i / kFigureWidths.size()]);
  }
  line += fmt::format(" {:>8}", cells.back());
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
              {ratio(first.forward, m.forward), ratio(first.backward, m.backward)});
  }
}

void SpeedTable::print_notes() const {
  for (const std::string& note : sweep_.notes())
    print("  " + join(split(note, "\n"), "\n    ") + "\n");
  print("\n");
}

}  // namespace attncheck
