// What a run has compared, and whether that is enough for a pass to mean something.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "runner/results/scale_coverage.hpp"

namespace attncheck::inline runner {

struct SizeRange {
  int64_t least = INT64_MAX;
  int64_t most = 0;

  void add(int64_t size) { *this = {std::min(least, size), std::max(most, size)}; }
};

// By the dimension's name.
using SizeRanges = std::map<std::string, SizeRange>;

class Coverage {
 public:
  void add(const Result& result);

  // The dtypes, sizes and options of the cases that passed and were not weak, a line for each.
  [[nodiscard]] std::vector<std::string> describe() const;
  // Why too little was compared, and what to do about it.
  [[nodiscard]] std::vector<std::string> gaps() const;

  PairCoverage pairs;
  ModelCoverage models;

 private:
  // Of ordinary cases, for the outputs or for the gradients. A case is lost if it was refused, ran
  // out of memory or was weak.
  struct Counts {
    int64_t compared = 0;
    int64_t lost = 0;
    int64_t longest = 0;  // tokens in a case that was compared
    int64_t lost_long = 0;

    void add(int64_t tokens, bool was_compared);
    [[nodiscard]] std::string gap(const std::string& what) const;
  };

  void add_compared(const Case& c, bool with_gradients);

  const Signature* signature_ = nullptr;
  std::set<std::string> dtypes_;
  SizeRanges sizes_;
  int64_t longest_both_ways_ = 0;   // queries and keys in one case
  std::set<std::string> settings_;  // as in "causal=none", "softcap" and "gradients"

  Counts outputs_;
  Counts gradients_;
  int64_t out_of_memory_ = 0;
  std::map<std::string, int64_t> weak_;  // by dtype
  std::map<std::string, int64_t> weak_settings_;
};

}  // namespace attncheck::inline runner
