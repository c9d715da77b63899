// Times two kernels at one case in alternate rounds, and decides whether one costs more than the
// other. docs/gate.md gives the rule.
#pragma once

#include <functional>

#include "runner/timing/measurement.hpp"
#include "runner/results/summary.hpp"

namespace attncheck {

struct Conditions;
struct Kernel;

// What a kernel allocates by itself shows only in whole pages, which a GPU has of this size.
inline constexpr double kMemoryNoise = 0x1p21;

// The most that a kernel may cost, as multiples of its peer's figures.
struct Allowance {
  double time = 1.1;
  double memory = 1.1;  // 0: not compared
};

struct Duel {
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
Duel decide_duel(const std::function<Timer()>& start, const Allowance& allowance);

Duel run_duel(const Kernel& own, const Kernel& peer, const Case& c, const Allowance& allowance,
              const Conditions& conditions);

// As in "out of memory: ...".
std::string why_untimed(const Measurement& measurement);

}  // namespace attncheck
