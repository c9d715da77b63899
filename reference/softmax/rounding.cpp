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

constexpr int64_t kMostBins = 1 << 30;

enum Row { kSizes = 3, kBins, kGroups, kRows };

}  // namespace

Rounder::Rounder(int64_t length, const Format& format, double truncation, bool bounds)
    : packs_(packs_for(length)),
      format_(format),
      truncation_(truncation),
      storage_(kRows, length + kLanes),
      counts_(bounds ? std::bit_ceil(uint64_t(std::min(16 * length, kMostBins))) + kLanes : 0) {
  if (!bounds) storage_ = Grid::zeros(kRows, length + kLanes);
}

// Fills in the sizes and the groups, and returns the sum of the sizes.
double Rounder::count_bins() {
  const int64_t packs = packs_;
  int32_t* counts = counts_.data();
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
  auto* own_bins = reinterpret_cast<Counts*>(storage_[kBins]);
  Pack sum{};
  Pack largest{};
  for (int64_t j = 0; j < packs; ++j) {
    const Pack size = abs(x.value[j]) + x.bias[j] + kReach * rough_sqrt(x.variance[j]);
    own_bins[j] = __builtin_convertvector(size > 0 ? bin_of(x.value[j]) : aside, Counts);
    sizes[j] = size;
    sum += size;
    largest = max(largest, size);
  }

  const auto each_bin = [=](auto visit) {
    const auto* bin = reinterpret_cast<const int32_t*>(own_bins);
    for (int64_t first = 0; first < packs * kLanes; first += kLanes) {
#pragma GCC unroll 8
      for (int64_t j = first; j < first + kLanes; ++j) visit(j, counts[bin[j]]);
    }
  };
  auto* groups = reinterpret_cast<int32_t*>(storage_[kGroups]);
  each_bin([](int64_t, int32_t& count) { ++count; });
  const int32_t beside_zero = counts[bin_of(Pack{})[0]];
  std::fill_n(counts + bins, kLanes, beside_zero);
  each_bin([=](int64_t j, int32_t count) { groups[j] = count; });
  each_bin([](int64_t, int32_t& count) { count = 0; });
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
