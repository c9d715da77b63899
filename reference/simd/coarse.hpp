// Products of sizes in bf16 on the matrix unit. Both factors are rounded up, by less than 2^-7.
#pragma once

#include <memory>

#include "reference/simd/matrix_unit.hpp"
#include "reference/simd/products.hpp"

namespace attncheck::simd {

// The bits of scale · x, for a power of two and a result from 0 to 2^127. Below 2^-126 they are
// those of a subnormal number, which counts as 0.
class RoundUp {
 public:
  explicit RoundUp(double scale)
      : least_(0x1p-127 / scale),
        offset_((uint64_t{1} << kDropped) - 1 - std::bit_cast<uint64_t>(least_)) {}

  Bits operator()(Pack x) const { return (bits_of(max(x, least_)) + offset_) >> kDropped; }

 private:
  static constexpr int kDropped = 52 - 7;

  double least_;
  uint64_t offset_;
};

// The left factor: a row for each line.
class CoarseLines {
 public:
  CoarseLines() = default;
  CoarseLines(int64_t lines, int64_t length) : pairs_(lines, (length + kLanes) / 2) {}

  Bf16* row(int64_t i) { return reinterpret_cast<Bf16*>(pairs_[i]); }
  [[nodiscard]] const Bf16* row(int64_t i) const {
    return reinterpret_cast<const Bf16*>(pairs_[i]);
  }

 private:
  FloatGrid pairs_;
};

// Writes what RoundUp gave as the elements from j · kLanes on.
inline void store(Bf16* row, int64_t j, Bits x) {
  using Halves [[gnu::vector_size(kPackBytes / 4)]] = uint16_t;
#ifdef __AVX512F__
  const auto halves = Halves(_mm512_maskz_cvtepi64_epi16(0xff, __m512i(x)));
#else
  const auto halves = __builtin_convertvector(x, Halves);
#endif
  reinterpret_cast<Halves*>(row)[j] = halves;
}

// The right factor: an input's sizes, or their squares.
class CoarseFactor {
 public:
  CoarseFactor() = default;
  // Makes room.
  CoarseFactor(int64_t rows, int64_t width);

  void fill(const Grid& x, Form form);
  explicit operator bool() const { return steps_ != nullptr; }

  // sum += x · this over one block, for the first `lines` lines. `sum` has whole blocks of 32 lines
  // and channels.
  void add_product(FloatGrid& sum, const CoarseLines& x, int64_t lines, const Block& block) const;
  // What that reads of this.
  [[nodiscard]] Ahead memory(const Block& block) const;

 private:
  int64_t down_ = 0;
  int64_t across_ = 0;
  std::unique_ptr<Right<Bf16>[]> steps_;  // for each 32 rows, across the channels
};

}  // namespace attncheck::simd
