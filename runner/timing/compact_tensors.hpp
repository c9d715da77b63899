// A large case's tensors in their own dtypes, where fp64 arrays would take four times the memory.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "fixtures/placement.hpp"
#include "properties/judge/parts.hpp"

namespace attncheck::inline runner {

// Where a row, as references count them, is stored.
class RowFinder {
 public:
  RowFinder(const Case& c, const Operand& operand);
  // Unset for a token that no sequence uses.
  [[nodiscard]] std::optional<Index> operator()(Index at) const;

 private:
  std::vector<int64_t> lengths_;  // empty: all are in use
  std::vector<int64_t> starts_;   // empty: they are not packed
  std::function<Index(Index)> paged_;
};

// The inputs as kernels are given them. Zeros run faster than real data, so the upstream gradient
// is sampled only within the parts.
class CompactInputs {
 public:
  CompactInputs(const Case& c, const std::vector<Part>& parts, int threads);

  [[nodiscard]] RowReader rows(const Operand& operand) const;
  // The share of the upstream gradient that sampling set to 0.
  [[nodiscard]] double zeroed() const { return zeroed_; }

 private:
  struct Tensor {
    Placement placement;
    std::unique_ptr<std::byte[]> bytes;
  };

  void zero_unsampled(const Case& c, const Operand& upstream, const std::vector<Part>& parts);

  std::map<std::string, Tensor> tensors_;
  double zeroed_ = 0;
};

}  // namespace attncheck::inline runner
