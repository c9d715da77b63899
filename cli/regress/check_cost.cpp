// Holds a kernel to a regression's demands on time and memory.
#include "cli/regress/check_cost.hpp"

#include <fmt/core.h>

#include "cli/gate/cost_comparison.hpp"
#include "runner/results/formatting.hpp"
#include "runner/timing/measure.hpp"

namespace attncheck {
namespace {

void check_memory(double allowed, const Measurement& m, CostVerdict& cost) {
  if (m.cell == Cell::out_of_memory) return cost.excesses.push_back(why_untimed(m));
  const auto& last = m.backward ? m.backward : m.forward;
  if (!last || !last->peak_bytes) {
    cost.gap = last ? "nothing shows its peak memory" : why_untimed(m);
    return;
  }
  const double peak = *last->peak_bytes;
  (peak > allowed * last->tensor_bytes + kMemoryNoise ? cost.excesses : cost.figures)
      .push_back(fmt::format("peak {}: {:.1f} times its tensors; {} is allowed", format_bytes(peak),
                             peak / last->tensor_bytes, allowed));
}

}  // namespace

CostVerdict check_cost(const Demands& demands, const Setting& setting, const Peer& peer,
                       const Result& result) {
  CostVerdict cost;
  if (demands.memory_ratio > 0 && result.outcome == Outcome::out_of_memory &&
      memory_needed(result.c) <= memory_available())
    return {.excesses = {"out of memory: " + result.reason}};
  if (result.outcome != Outcome::pass || result.weak)
    return {.gap = "a case that was to be measured gave no evidence"};
  Measurement own;
  if (demands.time_ratio > 0) {
    const CostComparison costs =
        compare_costs(setting.kernel, peer, result.c, {.time = demands.time_ratio, .memory = 0},
                      setting.execution);
    own = costs.own;
    cost = {.peer = costs.peer, .figures = costs.figures, .gap = costs.gap()};
    for (const auto& [kind, text] : costs.alarms)
      cost.excesses.push_back(fmt::format("{} against {}: {}", kind, peer.kernel.name, text));
  } else {
    WorkerPool pool(setting.kernel.command, 1);
    own = Workload(result.c, {.execution = setting.execution, .seconds = 0})
              .measure(setting.kernel, pool);
  }
  if (is_failure(own)) cost.excesses.push_back(own.reason);
  if (demands.memory_ratio > 0) check_memory(demands.memory_ratio, own, cost);
  cost.own = own;
  return cost;
}

}  // namespace attncheck
