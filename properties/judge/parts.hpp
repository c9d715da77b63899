// Chooses what to compare of a large case: some heads of some sequences, each a case of its own.
#pragma once

#include <string>
#include <vector>

#include "fixtures/case.hpp"

namespace attncheck::inline properties {

struct Part {
  Case c;
  int64_t sequence = 0;
  int64_t group = 0;  // of the heads that share their keys and values
  std::string name;   // "sequence 3, heads 8 to 11"; empty for the whole case

  // Where its block of a tensor starts in that of the whole case.
  [[nodiscard]] Index corner(const Case& whole, const Operand& operand) const;
  // That block.
  [[nodiscard]] Array cut(const Case& whole, const Operand& operand, const RowReader& rows,
                          int threads) const;
};

// The first, the last, and others drawn from the case's seed, with about `budget` of Operator::work
// among them. Where two pass it, they get a `sample`. An infinite budget covers the whole case.
std::vector<Part> choose_parts(const Case& c, double budget);

}  // namespace attncheck::inline properties
