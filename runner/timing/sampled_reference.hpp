// What the kernels at one case are held against: the reference of its parts, once for each profile.
#pragma once

#include <deque>

#include "properties/judge/parts.hpp"
#include "properties/trial.hpp"

namespace attncheck::inline runner {

struct SampleVerdict {
  std::vector<const Operand*> weak;  // in every part
  double compared = 0;               // the share of the main output
};

class SampledReference {
 public:
  SampledReference(Case c, std::vector<Part> parts, int threads)
      : c_(std::move(c)), parts_(std::move(parts)), threads_(threads) {}

  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  // The bytes that judging takes.
  [[nodiscard]] double memory() const;

  // Holds the parts of what a call left against their bounds, and the rest to being written and
  // finite. `given` has the tensors' names and dtypes, and no values. Objects through the trial.
  SampleVerdict judge(Trial& trial, const Arena& arena, const Outputs& given);

 private:
  struct Reference {
    Numerics numerics;
    bool backward;
    std::vector<Expectations> parts;
  };

  // Calls body(part's number, its threads).
  void each_part(const std::function<void(int64_t, int)>& body) const;
  const Reference& reference(const Numerics& numerics, bool backward);

  Case c_;
  std::vector<Part> parts_;
  int threads_;
  std::vector<Arrays> inputs_;
  std::deque<Reference> references_;
};

}  // namespace attncheck::inline runner
