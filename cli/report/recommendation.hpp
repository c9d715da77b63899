// The atol that a row of the tolerance table offers for pasting. docs/reports.md says how well it
// holds on fresh seeds.
#pragma once

#include <map>

#include "properties/result.hpp"

namespace attncheck {

class Recommendation {
 public:
  void add(const Case& c, const TensorError& error);
  // An atol to go with an rtol of the dtype's epsilon, or a few words on why there is none.
  [[nodiscard]] std::string atol(double measured) const;

 private:
  // How many cases have their bound in each step of a logarithmic scale.
  std::map<int, int64_t> bounds_;
  int64_t cases_ = 0;
  // The first case's keys that set how large values are.
  std::map<std::string, std::string> magnitudes_;
  bool alike_ = true;  // every case has those keys
};

}  // namespace attncheck
