// A reported bug as a TOML file holds it. docs/regressions.md gives the format.
#pragma once

#include <string>
#include <vector>

#include "fixtures/case.hpp"

namespace attncheck {

inline constexpr int kRegressionFormat = 1;

// What a kernel must do here, even if it does not promise it.
struct Demands {
  bool support = false;  // a refusal fails
  std::vector<std::string> deterministic;
  std::vector<std::string> batch_invariant;
  std::vector<std::string> finite;
  double memory_ratio = 0;  // the most peak memory, as a multiple of the call's tensors; 0: any
  double time_ratio = 0;    // the most time, as a multiple of the peer's; 0: any
  std::string peer;         // a bundled kernel; the previous build stands in where it cannot

  [[nodiscard]] bool on_cost() const { return memory_ratio > 0 || time_ratio > 0; }
  bool operator==(const Demands&) const = default;
};

struct Regression {
  std::string name;     // the file's, without .toml
  std::string locator;  // the argument of `regress` that finds it
  std::string source;
  std::string symptom;
  std::vector<std::string> versions;  // of the libraries that are known to have the bug
  std::string fault;                  // the seeded one that re-creates it
  std::string property = "accuracy";
  std::vector<std::string> tensors;  // a case is evidence only if these were compared
  std::vector<Case> cases;
  std::vector<Case> gpu_cases;  // too large for the host executor
  std::vector<Case> after;      // called first, in the same process
  int64_t schedule = 0;
  Demands demands;
};

// Throws UsageError, which names `path` and the line.
Regression parse_regression(const std::string& path, const std::string& text);

// Each word is a bundled name, a file or a folder; no word means all the bundled ones. Throws
// UsageError.
std::vector<Regression> select_regressions(const std::vector<std::string>& words);

}  // namespace attncheck
