// The rounding of a line of intermediates, whose equal elements round alike.
#pragma once

#include "reference/softmax/tiling/lines.hpp"

namespace attncheck::softmax {

// A view of a line after its rounding.
struct Rounded {
  Line before;
  const Pack* size;     // the most that an element can be
  const Counts* group;  // how many share its bin
  double u;
  double min_normal;
  double heavy;       // a bin that weighs more than this counts in full
  double truncation;  // a relative variance

  [[nodiscard]] Pack ties(int64_t j) const { return to_pack(group[j]); }

  Uncertain operator[](int64_t j) const {
    const Pack worst = min(u * max(size[j], min_normal), size[j]);
    const Pack summed = ties(j) * size[j] > heavy ? worst : 0;
    Uncertain x = before[j];
    x.bias += summed + min(size[j], kFlush);
    x.variance += square(worst - summed) * (1.0 / 3) + truncation * square(x.value);
    return x;
  }
};

// Rounds one line after another.
class Rounder {
 public:
  // `truncation` is one more relative variance. Without `bounds`, nothing is added.
  Rounder(int64_t length, const Format& format, double truncation, bool bounds);

  // Where to write the next line, with 0 ± 0 in the rest of its last pack. One more pack is free.
  Line line() { return {storage_[0], storage_[1], storage_[2]}; }
  // Valid until the next line is written.
  Rounded round() {
    return round_after([](int64_t) {});
  }
  // Writes the line's packs make(j) on the way.
  template <class Make>
  Rounded round(Make make) {
    const Line x = line();
    if (!counts_.empty()) return round_after([&](int64_t j) { x.set(j, make(j)); });
    x.fill(packs_, false, make);
    return view(0);
  }
  [[nodiscard]] bool overflows() const { return largest_ > format_.max; }

 private:
  enum Row { kSizes = 3, kBins, kGroups, kRows };

  // A bin is a quarter of an ulp wide: further apart, rounding errors no longer correlate.
  struct Bins {
    int shift;
    double floor;
    uint64_t count;

    Bits operator()(Pack x) const {
      // Bins begin this many of fp64's ulps below round numbers, so that weights of 1 or 1/8 share
      // a bin whatever their last bits are.
      constexpr uint64_t kEdge = 1 << 16;
      return (bits_of(abs(x) + floor) + kEdge) >> shift & (count - 1);
    }
  };

  template <class Write>
  Rounded round_after(Write write);
  void find_groups();
  [[nodiscard]] Rounded view(double sum);

  int64_t packs_;
  Format format_;
  double truncation_;
  Grid storage_;
  Bins bins_;
  // Of each bin, above `base_`. That rises with each line, so that they need not be cleared.
  std::vector<int32_t> counts_;
  int32_t base_ = 0;
  double largest_ = 0;
};

template <class Write>
Rounded Rounder::round_after(Write write) {
  if (counts_.empty()) return view(0);
  const int64_t packs = packs_;
  const Line x = line();
  const Bins bin_of = bins_;
  Bits aside{};  // where each lane counts what is 0 ± 0, without waiting for its neighbours
  for (int lane = 0; lane < kLanes; ++lane) aside[lane] = bin_of.count + lane;
  Pack* sizes = storage_[kSizes];
  auto* bins = reinterpret_cast<Counts*>(storage_[kBins]);
  Pack sum{};
  Pack largest{};
  const auto measure = [&](int64_t j) {
    const Pack size = abs(x.value[j]) + reach(x[j]);
    bins[j] = to_counts(size > 0 ? bin_of(x.value[j]) : aside);
    sizes[j] = size;
    sum += size;
    largest = max(largest, size);
  };
  const auto count = [bins, counts = counts_.data(), base = base_](int64_t j) {
    const auto* bin = reinterpret_cast<const int32_t*>(bins + j);
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; ++lane) {
      int32_t& count = counts[bin[lane]];
      count = std::max(count, base) + 1;
    }
  };
  // A short stretch at a time, so that no step waits for the last one's result, or for memory.
  for (int64_t first = 0; first < packs; first += 32) {
    const int64_t end = std::min(first + 32, packs);
    for (int64_t j = first; j < end; ++j) write(j);
    for (int64_t j = first; j < end; ++j) measure(j);
    for (int64_t j = first; j < end; ++j) count(j);
  }
  largest_ = std::max(largest_, max_of(largest));
  find_groups();
  return view(sum_of(sum));
}

}  // namespace attncheck::softmax
