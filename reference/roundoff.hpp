// What the error models of all operators have in common.
#pragma once

#include <cstdint>

#include "fixtures/dtype.hpp"
#include "reference/host_device.hpp"

namespace attncheck {

// An intermediate's error is taken to stay within this many σ, where its size matters.
inline constexpr double kReach = 8;

ATTNCHECK_HOST_DEVICE constexpr double square(double x) { return x * x; }
// The relative variance of one rounding.
constexpr double variance_of(const Format& format) { return square(format.u()) / 3; }

struct Range {
  int64_t begin;
  int64_t end;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

}  // namespace attncheck
