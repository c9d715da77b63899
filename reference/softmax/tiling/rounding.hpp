// The rounding of a line of intermediates, whose equal elements round alike.
#pragma once

#include <vector>

#include "reference/softmax/bounds/ties.hpp"
#include "reference/softmax/tiling/lines.hpp"

namespace attncheck::softmax {

using Counts [[gnu::vector_size(kPackBytes / 2)]] = int32_t;

// A view of a line after its rounding.
struct Rounded {
  Line before;
  const Pack* size;     // the most that an element can be
  const Counts* group;  // how many share its bin
  LineRounding rounding;

  [[nodiscard]] Pack ties(int64_t j) const { return __builtin_convertvector(group[j], Pack); }
  Packed operator[](int64_t j) const { return rounding(before[j], size[j], ties(j)); }
};

// Rounds one line after another.
class Rounder {
 public:
  // `truncation` is one more relative variance. Without `bounds`, nothing is added.
  Rounder(int64_t length, const Format& format, double truncation, bool bounds);

  // Where the line lies, with 0 ± 0 in the rest of its last pack. One more pack is free.
  Line line() { return {storage_[0], storage_[1], storage_[2]}; }
  // Rounds the line whose packs are make(j). The view is valid until the next line is written.
  template <class Make>
  Rounded round(Make make);
  // The same, for a line that is written already.
  Rounded round() {
    return round([x = line()](int64_t j) { return x[j]; });
  }
  // For the next lines, where the smallest normal number is relative to the line's largest element.
  void set_min_normal(double min_normal) { format_.min_normal = min_normal; }
  [[nodiscard]] bool overflows() const { return largest_ > format_.max; }

 private:
  enum Row { kSizes = 3, kBins, kGroups, kRows };

  void find_groups();
  [[nodiscard]] Rounded view(double sum);

  int64_t packs_;
  Format format_;
  double truncation_;
  Grid storage_;
  uint64_t bins_;  // a power of two
  // Of each bin, above `base_`. That rises with each line, so that they need not be cleared.
  std::vector<int32_t> counts_;
  int32_t base_ = 0;
  double largest_ = 0;
};

template <class Make>
Rounded Rounder::round(Make make) {
  const int64_t packs = packs_;
  const Line x = line();
  if (counts_.empty()) {
    x.fill(packs, false, make);
    return view(0);
  }
  const Format format = format_;
  const uint64_t last_bin = bins_ - 1;
  // Where each lane counts what is 0 ± 0, without waiting for its neighbours.
  BitsOf<Pack>::Type aside{};
  for (int lane = 0; lane < kLanes; ++lane) aside[lane] = bins_ + lane;
  Pack* sizes = storage_[kSizes];
  auto* bins = reinterpret_cast<Counts*>(storage_[kBins]);
  Pack sum{};
  Pack largest{};
  const auto measure = [&](int64_t j) {
    const Pack size = size_of(x[j]);
    bins[j] =
        __builtin_convertvector(size > 0 ? bin_of(x.value[j], format) & last_bin : aside, Counts);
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
    for (int64_t j = first; j < end; ++j) x.set(j, make(j));
    for (int64_t j = first; j < end; ++j) measure(j);
    for (int64_t j = first; j < end; ++j) count(j);
  }
  largest_ = std::max(largest_, max_of(largest));
  find_groups();
  return view(sum_of(sum));
}

}  // namespace attncheck::softmax
