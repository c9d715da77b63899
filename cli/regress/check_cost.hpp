// Holds a kernel to a regression's demands on time and memory.
#pragma once

#include "cli/gate/previous.hpp"
#include "cli/regress/regression.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck {

struct CostVerdict {
  std::optional<Measurement> own;
  std::optional<Measurement> peer;
  std::vector<std::string> figures;
  std::vector<std::string> excesses;  // each fails the case
  std::string gap;                    // why a demand was not decided
};

// `result` is what the case gave untimed. `peer` counts only where time is demanded.
CostVerdict check_cost(const Demands& demands, const Setting& setting, const Peer& peer,
                       const Result& result);

}  // namespace attncheck
