// Says whether errors have grown since the baseline. docs/gate.md gives the rule.
#pragma once

#include "cli/gate/baseline.hpp"

namespace attncheck {

// The error of a smaller tensor is too much a matter of chance to speak by itself.
inline constexpr int64_t kLeastElements = 256;

// A tensor's RMS error over several runs of one case.
struct Spread {
  double low;
  double high;
  // Added to both sides of a ratio: a change far below the last rounding means nothing.
  double floor;
  int64_t elements;
  bool weak;

  [[nodiscard]] double ratio(double now, double before) const {
    return (now + floor) / (before + floor);
  }
};

using Spreads = std::map<std::string, Spread>;  // by tensor

void widen(Spreads& spreads, const Result& result);

// `now` has an entry for each of the record's passed cases. One line for each dtype and tensor.
std::vector<std::string> find_growth(const Record& record, const std::vector<Spreads>& now);

}  // namespace attncheck
