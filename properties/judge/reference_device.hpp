// Runs the reference on a GPU where the user asks for that. The CPU stays the authority.
#pragma once

#include <atomic>

#include "properties/judge/judge.hpp"
#include "reference/softmax/gpu/gpu.hpp"

namespace attncheck::inline properties {

// Any number of threads may use it.
class ReferenceDevice {
 public:
  // Null: the CPU.
  explicit ReferenceDevice(std::unique_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {}
  // The one that ATTNCHECK_REFERENCE names. Throws UsageError and EnvironmentError.
  static ReferenceDevice& chosen();

  // Throws EnvironmentError if the GPU proves wrong.
  Expectations evaluate(const Operator& op, const Case& c, const Arrays& inputs, Numerics numerics,
                        int threads);

 private:
  std::unique_ptr<Gpu> gpu_;
  std::atomic<int64_t> agreed_ = 0;  // cases
  std::atomic<int64_t> other_bounds_ = 0;
};

// As `judge`. Where a failure rests on the GPU, `expected` becomes the CPU's, which must show a
// failure too. Throws EnvironmentError if it does not.
Judgement judge_confirmed(const Case& c, const Arrays& inputs, const Outputs& outputs,
                          std::shared_ptr<const Expectations>& expected, const Numerics& numerics,
                          int threads);

}  // namespace attncheck::inline properties
