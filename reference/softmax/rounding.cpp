// Sorts a line into bins, to find the elements that round alike.
#include "reference/softmax/rounding.hpp"

namespace attncheck::softmax {
namespace {

// A line has at most this many groups with over 1/kHeavy of its weight, and for so few the
// worst-case sum is smaller than z σ, since z² / 3 > kHeavy.
constexpr double kHeavy = 12;
// Bins begin this many of fp64's ulps below round numbers, so that weights of 1 or 1/8 share a bin
// whatever their last bits are.
constexpr uint64_t kEdge = 1 << 16;

enum Row { kSizes = 3, kGroups, kRows };

}  // namespace

Rounder::Rounder(int64_t length, const Format& format, double truncation, bool bounds)
    : packs_(packs_for(length)),
      format_(format),
      truncation_(truncation),
      storage_(kRows, length + kLanes),
      counts_(bounds ? std::bit_ceil(static_cast<uint64_t>(16 * length)) + kLanes : 0) {
  for (const int row : {kSizes, kGroups}) std::fill_n(storage_[row], packs_, Pack{});
}

// Fills in the sizes and the groups, and returns the sum of the sizes.
double Rounder::count_bins() {
  const int64_t packs = packs_;
  const int64_t length = packs * kLanes;
  if (base_ > UINT32_MAX - 2 * length) {
    std::ranges::fill(counts_, 0);
    base_ = 0;
  }
  const uint32_t base = base_;
  base_ += length;
  uint32_t* counts = counts_.data();
  const uint64_t bins = counts_.size() - kLanes;
  // A bin is a quarter of an ulp wide: further apart, rounding errors no longer correlate.
  const auto bin_of = [shift = 52 - (format_.digits - 1) - 2, floor = format_.min_normal,
                       bins](Pack x) {
    return (bits_of(abs(x) + floor) + kEdge) >> shift & (bins - 1);
  };
  Bits aside{};  // where each lane counts what is 0 ± 0, without waiting for its neighbours
  for (int lane = 0; lane < kLanes; ++lane) aside[lane] = bins + lane;

  const Line x = line();
  Pack* sizes = storage_[kSizes];
  auto* groups = reinterpret_cast<int32_t*>(storage_[kGroups]);  // at first, the bins
  const auto count = [&](int64_t j) {
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t& counted = counts[groups[j * kLanes + lane]];
      counted = std::max(counted, base) + 1;
    }
  };
  Pack sum{};
  Pack largest{};
  // Counting lags behind, so that it runs while the roots are taken.
  constexpr int64_t kLag = 4;
  for (int64_t j = 0; j < packs; ++j) {
    const Pack size = abs(x.value[j]) + reach(x[j]);
    const Bits bin = size > 0 ? bin_of(x.value[j]) : aside;
    reinterpret_cast<Counts*>(groups)[j] = __builtin_convertvector(bin, Counts);
    sizes[j] = size;
    sum += size;
    largest = max(largest, size);
    if (j >= kLag) count(j - kLag);
  }
  for (int64_t j = std::max<int64_t>(packs - kLag, 0); j < packs; ++j) count(j);

  std::fill_n(counts + bins, kLanes, std::max(counts[bin_of(Pack{})[0]], base));
#pragma GCC unroll 8
  for (int64_t j = 0; j < length; ++j) groups[j] = int32_t(counts[groups[j]] - base);
  largest_ = std::max(largest_, max_of(largest));
  return sum_of(sum);
}

Rounded Rounder::round() {
  return {.before = line(),
          .size = storage_[kSizes],
          .group = reinterpret_cast<const Counts*>(storage_[kGroups]),
          .u = format_.u(),
          .min_normal = format_.min_normal,
          .heavy = counts_.empty() ? 0 : count_bins() / kHeavy,
          .truncation = truncation_};
}

}  // namespace attncheck::softmax
