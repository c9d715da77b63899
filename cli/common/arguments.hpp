// The arguments that several commands share.
#pragma once

#include "runner/runner.hpp"

namespace attncheck {

// Which kernels to run, and how.
struct KernelArguments {
  std::vector<std::string> names;  // empty: the bundled ones
  std::string op;
  std::string device = "auto";
  std::string profile;
  int64_t schedule = 0;
  std::string timeout;
  int64_t threads = 0;
  std::vector<std::string> declarations;
  bool no_probe = false;
  bool learn = false;        // set by a command that never passes a kernel on what was learned
  std::string learn_within;  // the conditions of the run

  // Throws UsageError for the slips that show before any kernel is loaded.
  void check() const;
  // Of kernels that nobody named, all but the GPU-only ones that cannot run here, which it logs,
  // or that compute another operator.
  [[nodiscard]] std::vector<std::string> runnable(std::vector<std::string> defaults) const;
  // The first few that were named keep the worker that declared them, which saves a start.
  [[nodiscard]] std::vector<Kernel> kernels(size_t kept_workers = 0) const;
  [[nodiscard]] Execution execution() const;
};

// Which cases to draw.
struct PlanArguments {
  std::vector<std::string> dtypes;
  std::vector<std::string> properties;
  int64_t seed = 0;
  int64_t cases = 0;
  std::string time;
  std::vector<std::string> where;
  std::string model;
  int64_t ranks = 0;
  std::string shard;
  bool sanitize = false;
  int64_t max_failures = Plan{}.max_failures;
  std::string shrink_time;

  [[nodiscard]] Plan plan(const Execution& execution) const;
};

// As in "90s" and "24GiB". They throw UsageError, which names the flag.
double parse_seconds(const char* flag, const std::string& text, bool may_be_zero = false);
double parse_bytes(const char* flag, const std::string& text);

std::string own_executable();

}  // namespace attncheck
