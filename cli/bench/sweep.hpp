// The flags that say at which cases to time kernels, and the cases that they give.
#pragma once

#include "cli/common/command.hpp"
#include "harness/kernel.hpp"

namespace attncheck {

// Cases that differ only in their batch and their length.
struct Series {
  struct Point {
    Case c;
    int64_t batch;
    int64_t length;
  };

  std::string title;
  std::vector<Point> points;
};

struct SweepArguments {
  std::vector<std::string> cases;
  std::vector<std::string> batches;
  std::vector<std::string> lengths;
  std::string tokens;
  std::vector<std::string> dtypes;
  std::vector<std::string> sweeps;
  bool forward_only = false;

  std::vector<Flag> flags();
  // For kernels of one operator; empty if every --case names another. Throws UsageError.
  [[nodiscard]] std::vector<Series> series(const std::vector<const Kernel*>& kernels) const;
};

// Null for a case line that leaves its operator out. Throws UsageError.
const Operator* named_operator(const std::string& line);

// The token dimensions that a kernel keeps too short for a sweep, as one for decoding does.
std::vector<std::string> short_dimensions(const Kernel& kernel);

}  // namespace attncheck
