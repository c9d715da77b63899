// Sorts a line into bins, to find the elements that round alike.
#include "reference/softmax/tiling/rounding.hpp"

namespace attncheck::softmax {
namespace {

// A line has at most this many groups with over 1/kHeavy of its weight, and for so few the
// worst-case sum is smaller than z σ, since z² / 3 > kHeavy.
constexpr double kHeavy = 12;
constexpr int64_t kMostBins = 1 << 30;

}  // namespace

Rounder::Rounder(int64_t length, const Format& format, double truncation, bool bounds)
    : packs_(packs_for(length)),
      format_(format),
      truncation_(truncation),
      storage_(kRows, length + kLanes),
      bins_{.shift = 52 - (format.digits - 1) - 2,
            .floor = format.min_normal,
            .count = std::bit_ceil(uint64_t(std::min(16 * length, kMostBins)))},
      counts_(bounds ? bins_.count + kLanes : 0) {
  if (!bounds) storage_ = Grid::zeros(kRows, length + kLanes);
}

void Rounder::find_groups() {
  int32_t* counts = counts_.data();
  const int32_t base = base_;
  std::fill_n(counts + bins_.count, kLanes, std::max(counts[bins_(Pack{})[0]], base));

  const int64_t length = packs_ * kLanes;
  const auto* bins = reinterpret_cast<const int32_t*>(storage_[kBins]);
  auto* groups = reinterpret_cast<int32_t*>(storage_[kGroups]);
  for (int64_t first = 0; first < length; first += kLanes) {
#pragma GCC unroll 8
    for (int64_t j = first; j < first + kLanes; ++j) groups[j] = counts[bins[j]] - base;
  }
  if (base + 2 * length <= INT32_MAX) {
    base_ += int32_t(length);
  } else {
    std::ranges::fill(counts_, base_ = 0);
  }
}

Rounded Rounder::view(double sum) {
  return {.before = line(),
          .size = storage_[kSizes],
          .group = reinterpret_cast<const Counts*>(storage_[kGroups]),
          .u = format_.u(),
          .min_normal = format_.min_normal,
          .heavy = sum / kHeavy,
          .truncation = truncation_};
}

}  // namespace attncheck::softmax
