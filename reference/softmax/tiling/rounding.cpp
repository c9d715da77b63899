// Sorts a line into bins, to find the elements that round alike.
#include "reference/softmax/tiling/rounding.hpp"

namespace attncheck::softmax {

Rounder::Rounder(int64_t length, const Format& format, double truncation, bool bounds)
    : packs_(packs_for(length)),
      format_(format),
      truncation_(truncation),
      storage_(Grid::zeros(kRows, length + kLanes)),
      bins_(bins_for(length)),
      counts_(bounds ? bins_ + kLanes : 0) {}

void Rounder::find_groups() {
  int32_t* counts = counts_.data();
  const int32_t base = base_;
  std::fill_n(counts + bins_, kLanes, std::max(counts[bin_of(0.0, format_) & (bins_ - 1)], base));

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
          .rounding = LineRounding(format_, truncation_, sum)};
}

}  // namespace attncheck::softmax
