// Which pairs of features and which shapes of real models a run has compared.
#pragma once

#include <set>

#include "properties/result.hpp"

namespace attncheck::inline runner {

class PairCoverage {
 public:
  void add(const Case& compared);

  // As in "512 of 540 pairs of ...". It counts the classes that were each compared.
  [[nodiscard]] std::string describe() const;
  // As in "tk over 65536 with: dropout; dtype=fp32": a line for each class that lacks a pair.
  [[nodiscard]] std::vector<std::string> missing() const;

 private:
  // Calls visit(a class, one of a later feature, whether they were compared together).
  template <class Visit>
  void each_pair(Visit visit) const;

  const Signature* signature_ = nullptr;
  std::vector<std::vector<bool>> together_;  // by the classes' numbers, through all features
};

class ModelCoverage {
 public:
  void add(const Result& compared);

  [[nodiscard]] std::vector<std::string> describe() const;
  // Whether a case had the shape of the layer of that name, and not only its heads.
  [[nodiscard]] bool has(const std::string& layer) const { return layers_.contains(layer); }

 private:
  std::set<std::string> layers_;
  int64_t cases_ = 0;
  int64_t exact_ = 0;
  int64_t long_ = 0;  // of the exact ones
  bool with_prompt_ = false;
  double elements_ = 0;  // of the main output
  double checked_ = 0;
};

}  // namespace attncheck::inline runner
