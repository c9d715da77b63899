// Sorts measurements into sweeps, and words their cells.
#include "cli/report/sweeps.hpp"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "cli/report/merge.hpp"
#include "fixtures/text.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

constexpr size_t kFigures = 5;  // of each pass
// A share of the upstream gradient. Zeros run faster than real data, so more of them get a note.
constexpr double kManyZeros = 0.125;

Row figures(const Measurement& m, const Timing& timing) {
  const double seconds = timing.median();
  return {fmt::format("{} ±{:.0f}%", format_seconds(seconds), 50 * timing.spread()),
          three_digits(timing.flops / seconds * 1e-12), format_count(m.tokens / seconds),
          three_digits(timing.bytes / seconds * 1e-9),
          timing.peak_bytes ? format_bytes(*timing.peak_bytes) : "unknown"};
}

// Sets the row's batch and length, and returns the rest of its case.
std::string place(SweepRow& row) {
  const Case& c = row.measured->measurement.c;
  const auto& dimensions = c.signature->dimensions;
  for (const auto& [name, axis, fallback] : dimensions) {
    if (axis == Axis::token) row.length = std::max(row.length, c.integer(name));
  }
  Row words = split(c.line());
  for (const auto& [name, axis, fallback] : dimensions) {
    if (axis == Axis::batch) row.batch = c.integer(name);
    if (axis == Axis::batch || (axis == Axis::token && c.integer(name) == row.length))
      std::erase(words, name + "=" + c.text(name));
  }
  return join(words, " ");
}

// Times of different runs are never pooled: a kernel that has a case twice goes by its folders.
std::vector<SweepRow> named_rows(const Report& report) {
  std::map<std::tuple<size_t, std::string, std::string>, std::string> folders;
  std::set<size_t> rerun;
  for (const auto& [kernel, peer, folder, m] : report.measurements) {
    if (folders.try_emplace({kernel, m.kernel, m.c.line()}, folder).first->second != folder)
      rerun.insert(kernel);
  }
  std::map<std::string, size_t> series;
  std::set<size_t> taken;
  size_t further = report.kernels.size();
  std::vector<SweepRow> rows;
  for (const Measured& x : report.measurements) {
    const Kernel& kernel = report.kernels[x.kernel].kernel;
    const auto elsewhere = [&](const KernelReport& other) {
      return other.kernel.name == kernel.name && other.kernel.place() != kernel.place();
    };
    std::string name = x.measurement.kernel;
    if (std::ranges::any_of(report.kernels, elsewhere)) name += " on " + kernel.place();
    if (rerun.contains(x.kernel)) name += " in " + x.folder;
    const std::string key = std::to_string(x.kernel) + " " + name;
    if (!series.contains(key))
      series[key] = !x.peer && taken.insert(x.kernel).second ? x.kernel : further++;
    rows.push_back(
        {.batch = 1, .length = 0, .series = series.at(key), .name = name, .measured = &x});
  }
  return rows;
}

}  // namespace

std::string timed_only_note(const KernelReport& entry) {
  const bool only_timed = entry.summary.properties.empty() && entry.summary.cases.passed > 0;
  return only_timed ? "; only the timed cases were checked" : "";
}

std::string timed_only_note(const Report& report) {
  std::string note;
  for (const KernelReport& entry : report.kernels) {
    if (!entry.summary.properties.empty()) return "";
    if (note.empty()) note = timed_only_note(entry);
  }
  return note;
}

std::string cell_words(Cell cell) { return join(split(to_string(cell), "_"), " "); }

Row Sweep::columns() const {
  Row all{"batch", "length", "kernel", "forward", "TFLOP/s", "tokens/s", "GB/s", "peak"};
  if (has_backward) all.insert(all.end(), {"backward", "TFLOP/s", "tokens/s", "GB/s", "peak"});
  all.emplace_back("compared");
  return all;
}

Row Sweep::cells(const SweepRow& row) const {
  const Measurement& m = row.measured->measurement;
  Row all{std::to_string(row.batch), std::to_string(row.length), row.name};
  for (const auto* timing : {&m.forward, &m.backward}) {
    Row some{m.cell == Cell::timed ? "not timed" : timing == &m.forward ? cell_words(m.cell) : ""};
    if (*timing) some = figures(m, **timing);
    some.resize(kFigures);
    all.insert(all.end(), some.begin(), some.end());
  }
  all.resize(columns().size() - 1);
  all.push_back(m.cell == Cell::timed ? fmt::format("{:.3g}%", 100 * m.compared) : "");
  return all;
}

std::vector<std::string> Sweep::notes() const {
  Row notes;
  Row general;
  // Reasons that differ only in their numbers are one.
  const auto reason_of = [](const SweepRow& row) {
    const Measurement& m = row.measured->measurement;
    return m.cell == Cell::timed ? m.backward_gap : m.reason;
  };
  const auto kind_of = [&](const SweepRow& row) {
    return std::pair(row.series, split(reason_of(row), "0123456789"));
  };
  std::map<std::pair<size_t, Row>, int64_t> unsaid;
  for (const SweepRow& row : rows) ++unsaid[kind_of(row)];
  for (const SweepRow& row : rows) {
    const Measurement& m = row.measured->measurement;
    const bool timed = m.cell == Cell::timed;
    const std::string reason = reason_of(row);
    const int64_t alike = std::exchange(unsaid[kind_of(row)], 0);
    if (!reason.empty() && alike > 0) {
      const std::string more = alike > 1 ? fmt::format(" and {} more", alike - 1) : "";
      notes.push_back(fmt::format("{}, batch {}, length {}{}, {}: {}{}", row.name, row.batch,
                                  row.length, more, timed ? "no backward pass" : cell_words(m.cell),
                                  reason, m.reproduce.empty() ? "" : "\n" + m.reproduce));
    }
    if (m.copy_bandwidth > 0) {
      add_once(general, fmt::format("a large copy on {} moves {} GB/s", m.device,
                                    three_digits(m.copy_bandwidth * 1e-9)));
    }
    if (timed && m.device == "cuda" && m.clock != "device")
      add_once(general, row.name + " was timed by the host's clock");
    if (const std::string warning = zeros_warning(m); !warning.empty())
      add_once(general, fmt::format("batch {}, length {}: {}", row.batch, row.length, warning));
  }
  notes.insert(notes.end(), general.begin(), general.end());
  return notes;
}

std::string zeros_warning(const Measurement& m) {
  if (m.zeroed <= kManyZeros) return "";
  return fmt::format(
      "sampling left {:.0f}% of the upstream gradient 0, which can flatter a backward pass",
      100 * m.zeroed);
}

std::vector<Sweep> sweeps(const Report& report) {
  std::vector<Sweep> all;
  for (SweepRow& row : named_rows(report)) {
    const std::string title = place(row);
    auto sweep = std::ranges::find(all, title, &Sweep::title);
    if (sweep == all.end()) sweep = all.insert(sweep, {.title = title});
    const Measurement& m = row.measured->measurement;
    sweep->has_backward |= m.backward || !m.backward_gap.empty();
    sweep->rows.push_back(std::move(row));
  }
  for (Sweep& sweep : all) {
    std::ranges::stable_sort(
        sweep.rows, {}, [](const SweepRow& x) { return std::tuple(x.batch, x.length, x.series); });
  }
  return all;
}

}  // namespace attncheck
