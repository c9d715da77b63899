// The cases at which the flags of `bench` ask for kernels to be timed.
#pragma once

#include "cli/commands.hpp"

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

// For kernels of one operator; empty if every --case names another. Throws UsageError.
std::vector<Series> series_to_time(const BenchArguments& arguments,
                                   const std::vector<const Kernel*>& kernels);

// Null for a case line that leaves its operator out. Throws UsageError.
const Operator* named_operator(const std::string& line);

// The token dimensions that a kernel keeps too short for a sweep, as one for decoding does.
std::vector<std::string> short_dimensions(const Kernel& kernel);

}  // namespace attncheck
