// Times two kernels at one case in alternate rounds, and decides whether one costs more than the
// other. docs/gate.md gives the rule.
#pragma once

#include <functional>

#include "cli/gate/previous.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck {

// What a kernel allocates by itself shows only in whole pages, which a GPU has of this size.
inline constexpr double kMemoryNoise = 0x1p21;

// The most that a kernel may cost, as multiples of its peer's figures.
struct Allowance {
  double time = 1.1;
  double memory = 1.1;  // 0: not compared
};

struct CostComparison {
  Measurement own;  // these two are of the last measurement
  Measurement peer;
  bool memory_unknown = false;
  // Each cost of each pass has a line in one of these.
  std::vector<std::string> figures;  // within the allowance
  std::vector<Remark> alarms;
  std::vector<std::string> doubts;  // undecided

  [[nodiscard]] bool timed() const { return own.cell == Cell::timed && peer.cell == Cell::timed; }
  // Why neither a pass nor a failure was earned; empty where one was.
  [[nodiscard]] std::string gap() const;
};

// Gives one round of the kernel, or of its peer.
using Timer = std::function<Measurement(bool of_peer)>;

// `start` begins a measurement in fresh workers.
CostComparison decide_costs(const std::function<Timer()>& start, const Allowance& allowance);

CostComparison compare_costs(const Kernel& own, const Peer& peer, const Case& c,
                             const Allowance& allowance, const Execution& execution);

// As in "out of memory: ...".
std::string why_untimed(const Measurement& measurement);

}  // namespace attncheck
