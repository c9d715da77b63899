// attncheck bench: time and memory of kernels that have passed, side by side.
#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include "cli/bench/table.hpp"
#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "runner/timing/measure.hpp"

namespace attncheck {
namespace {

// Kernels that stand side by side.
struct Group {
  std::vector<const Kernel*> kernels;
  std::vector<Series> series;
};

// Bundled kernels that nobody named stand beside those that take the same lengths.
std::vector<Group> grouped(const std::vector<Kernel>& kernels, bool named) {
  std::vector<Group> groups;
  for (const Kernel& kernel : kernels) {
    const auto same = std::ranges::find_if(groups, [&](const Group& group) {
      const Kernel& other = *group.kernels[0];
      return other.op == kernel.op &&
             (named || short_dimensions(other) == short_dimensions(kernel));
    });
    (same == groups.end() ? groups.emplace_back() : *same).kernels.push_back(&kernel);
  }
  return groups;
}

// A bundled kernel that nobody named is left out where the sweep has nothing that it takes.
std::vector<Group> planned(const BenchArguments& arguments, const std::vector<Kernel>& kernels) {
  const bool named = !arguments.kernel.names.empty();
  std::vector<Group> groups = grouped(kernels, named);
  std::string complaint;
  for (Group& group : groups) {
    try {
      group.series = series_to_time(arguments, group.kernels);
    } catch (const UsageError& error) {
      if (named) throw;
      if (complaint.empty()) complaint = error.what();
    }
    const Kernel& first = *group.kernels[0];
    if (named && group.series.empty()) {
      throw UsageError(fmt::format("{} computes {}, and no --case is of that operator", first.name,
                                   first.op->signature.name));
    }
    std::erase_if(group.kernels, [&](const Kernel* kernel) {
      return !named && std::ranges::none_of(group.series, [&](const Series& series) {
        return std::ranges::any_of(series.points,
                                   [&](const auto& x) { return kernel->takes(x.c); });
      });
    });
  }
  std::erase_if(groups, [](const Group& group) { return group.kernels.empty(); });
  if (groups.empty()) {
    throw UsageError(complaint.empty() ? "no bundled kernel takes these cases" : complaint);
  }
  for (const std::string& line : arguments.cases) {
    const Operator* op = named_operator(line);
    const auto computes = [&](const Group& group) { return group.kernels[0]->op == op; };
    if (op != nullptr && std::ranges::none_of(groups, computes))
      throw UsageError(fmt::format("--case '{}': none of the kernels takes it", line));
  }
  return groups;
}

// One kernel's cells.
struct Cells {
  Summary summary;
  std::map<Cell, int64_t> counts;

  void add(const Measurement& m) {
    summary.add(m);
    ++counts[m.cell];
    if (m.cell == Cell::too_slow)
      summary.omissions.push_back("it is too slow, or hangs, at " + m.c.line() +
                                  ". Give it a longer --timeout, or shorter cases");
  }

  // As in "3 cells timed, 1 too slow".
  [[nodiscard]] std::string tally() const {
    const int64_t timed = counts.contains(Cell::timed) ? counts.at(Cell::timed) : 0;
    std::string text = timed > 0 ? counted(timed, "cell") + " timed" : "it was timed at no case";
    for (const auto& [cell, count] : counts) {
      if (cell != Cell::timed) text += fmt::format(", {} {}", count, cell_words(cell));
    }
    return text;
  }
};

class Bench {
 public:
  Bench(const MeasureOptions& options, int64_t rounds, ResultsFolder& folder)
      : options_(options), rounds_(rounds), folder_(folder) {}

  Verdict run(const Group& group) {
    std::deque<WorkerPool> pools;
    for (const Kernel* kernel : group.kernels) {
      WorkerPool& pool = pools.emplace_back(kernel->command, 1);
      if (kernel->spare) pool.adopt(*kernel->spare);
    }
    parallel_for(std::ssize(pools), options_.execution.threads,
                 [&](int64_t i) { pools[i].lease(); });
    std::vector<Cells> cells(pools.size());
    for (const Series& series : group.series) {
      SpeedTable table(series, group.kernels);
      for (const Series::Point& point : series.points) {
        const auto measurements = measure(point, group.kernels, pools);
        for (size_t i = 0; i < measurements.size(); ++i) {
          cells[i].add(measurements[i]);
          folder_.add(measurements[i]);
        }
        table.print_point(point, measurements);
      }
      table.print_notes();
    }
    Verdict verdict = Verdict::passed;
    for (size_t i = 0; i < cells.size(); ++i) {
      const Kernel& kernel = *group.kernels[i];
      const Summary& summary = cells[i].summary;
      folder_.finish(kernel, summary);
      verdict = worse(verdict, summary.verdict());
      print(fmt::format("{} {}: {}\n", verdict_word(summary.verdict()), kernel.name,
                        cells[i].tally()) +
            field("because", summary.verdict() == Verdict::unchecked ? summary.gap() : ""));
    }
    return verdict;
  }

 private:
  // The kernels take turns, so that a drift of the machine's speed meets them alike.
  std::vector<Measurement> measure(const Series::Point& point,
                                   const std::vector<const Kernel*>& kernels,
                                   std::deque<WorkerPool>& pools) {
    const Phase phase("timing");
    Workload workload(point.c, options_);
    std::vector<Measurement> all;
    for (int64_t round = 0; round < rounds_; ++round) {
      for (size_t i = 0; i < kernels.size(); ++i) {
        if (round > 0 && all[i].cell != Cell::timed) continue;
        const Kernel& kernel = *kernels[i];
        phase.describe(
            fmt::format("{} at batch {}, length {}", kernel.name, point.batch, point.length),
            (double(round) + double(i) / double(kernels.size())) / double(rounds_));
        const bool with_copy = round == 0 && !contains(copied_on_, kernel.device);
        const Measurement m = workload.measure(kernel, pools[i], with_copy);
        if (m.copy_bandwidth > 0) copied_on_.push_back(kernel.device);
        if (round == 0) {
          all.push_back(m);
        } else {
          add_round(all[i], m);
        }
      }
    }
    return all;
  }

  MeasureOptions options_;
  int64_t rounds_;
  ResultsFolder& folder_;
  std::vector<std::string> copied_on_;
};

}  // namespace

int run_bench(BenchArguments& arguments, const std::string& command_line) {
  MeasureOptions options{.execution = arguments.kernel.execution(),
                         .check_all = arguments.check_all};
  if (!arguments.time.empty()) options.seconds = parse_seconds("--time", arguments.time, true);
  if (!arguments.memory_limit.empty()) {
    options.memory_limit = parse_bytes("--memory-limit", arguments.memory_limit);
  }
  const std::vector<Kernel> found = load_kernels(arguments.kernel, arguments.kernel.names.size());
  const std::vector<Group> groups = planned(arguments, found);
  std::vector<Kernel> kernels;
  for (const Group& group : groups) {
    for (const Kernel* kernel : group.kernels) kernels.push_back(*kernel);
  }
  ResultsFolder folder(arguments.out, {.command = command_line, .version = ATTNCHECK_VERSION},
                       kernels);
  folder.open();
  if (std::ranges::count(kernels, "host executor", &Kernel::device_name) > 0) {
    spdlog::warn("the host executor imitates a GPU: its times say nothing about one");
  }
  Bench bench(options, arguments.rounds, folder);
  Verdict verdict = Verdict::passed;
  report_on_error(folder, [&] {
    for (const Group& group : groups) verdict = worse(verdict, bench.run(group));
  });
  write_reports(folder);
  return static_cast<int>(verdict);
}

}  // namespace attncheck
