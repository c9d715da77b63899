// Failures that the user has put on record, and what a run shows of them.
#pragma once

#include "harness/kernel.hpp"
#include "runner/results/summary.hpp"

namespace attncheck {

struct KnownFailure {
  std::string place;   // its file and line
  std::string kernel;  // empty: any
  std::string device;  // "cuda", "host" or a device's name; empty: any
  std::string where;
  std::vector<Symptom> symptoms;
  std::vector<std::string> tensors;  // empty: any
  std::string reason;
};

// Whether two names stand for one kernel, as ./a.so and a.so do.
bool same_name(const std::string& a, const std::string& b);

// The known failures of one kernel.
class KnownFailures {
 public:
  // Throws UsageError for a condition or a tensor that the kernel's operator does not have.
  KnownFailures(const std::vector<KnownFailure>& all, const Kernel& kernel);

  // Makes a failure `known` when each of its findings is on record.
  void amend(Result& result);
  // For each entry: that it still fails, that it has started to pass, or that no case met it.
  [[nodiscard]] std::vector<Remark> remarks() const;

 private:
  struct Entry {
    KnownFailure known;
    Where where;
    int64_t failed = 0;
    int64_t passed = 0;
  };
  std::vector<Entry> entries_;
};

}  // namespace attncheck
