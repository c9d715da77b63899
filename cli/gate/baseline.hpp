// The gate's file: what kernels did when they were last accepted, and the failures that the user
// knows of. docs/gate.md gives the format.
#pragma once

#include "cli/gate/known_failures.hpp"
#include "runner/runner.hpp"

namespace attncheck {

inline constexpr int kBaselineFormat = 1;

// A figure for each tensor.
using PerTensor = std::map<std::string, double>;

struct PassedCase {
  GivenCase given;
  PerTensor rms;  // of the error: the highest of several runs
};

// One kernel on one device.
struct Record {
  Kernel kernel;  // only its name, op, device, device_name, versions and profile
  std::string attncheck;
  std::string build;  // the digest of a plugin
  std::string flags;  // the declarations that the command line or probing gave it
  PerTensor noise;    // the largest factor between two runs of one case
  std::vector<PassedCase> passed;
  std::vector<GivenCase> known;  // examples of the known failures
  size_t first_line = 0;         // of its table in the file, from 1
  size_t last_line = 0;
};

struct Baseline {
  std::string path;
  std::vector<std::string> lines;
  std::vector<KnownFailure> known;
  std::vector<Record> records;

  // The record of this kernel from this very device, else from the likest one, else null.
  [[nodiscard]] const Record* find(const Kernel& kernel) const;
};

// Throws UsageError, with the file and line of what is wrong.
Baseline read_baseline(const std::string& path);
Baseline empty_baseline(const std::string& path);

// Replaces the file in one step. Each record takes the place of the earlier one of its kernel and
// device, or removes it when it holds no case. Comments and all other lines stay.
void update_baseline(const std::string& path, const std::vector<Record>& records);

}  // namespace attncheck
