// Lays both factors out for the matrix unit.
#include "reference/simd/coarse.hpp"

#include <array>

namespace attncheck::simd {

static_assert(kStepTerms<Bf16> == kSide);

CoarseFactor::CoarseFactor(int64_t rows, int64_t width)
    : down_(sides_for(rows)),
      across_(sides_for(width)),
      steps_(std::make_unique_for_overwrite<Right<Bf16>[]>(down_ * across_)) {}

void CoarseFactor::fill(const Grid& x, Form form) {
  constexpr int64_t kPacks = kSide / kLanes;
  const RoundUp round(1);
  const int64_t rows = x.rows();
  const int64_t packs = x.packs();
  const auto bits = [&](int64_t row, int64_t c) {
    return row < rows && c < packs ? round(form(x[row][c])) : Bits{};
  };
  for (int64_t row = 0; row < down_ * kSide; row += 2) {
    for (int64_t c = 0; c < across_ * kPacks; ++c) {
      const auto pairs = to_counts(bits(row, c) | bits(row + 1, c) << 16);
      Right<Bf16>& step = steps_[row / kSide * across_ + c / kPacks];
      std::memcpy(step.at[row % kSide / 2][c % kPacks * kLanes], &pairs, sizeof pairs);
    }
  }
}

Ahead CoarseFactor::memory(const Block& block) const {
  const int64_t first = block.rows.begin / kSide;
  return {.at = reinterpret_cast<const char*>(steps_.get() + first * across_),
          .bytes = (sides_for(block.rows.end) - first) * across_ * int64_t{sizeof(Right<Bf16>)}};
}

void CoarseFactor::add_product(FloatGrid& sum, const CoarseLines& x, int64_t lines,
                               const Block& block) const {
  // A block may begin and end within a step. The rest of those steps gets weights of 0.
  const int64_t first = block.rows.begin / kSide;
  const int64_t steps = sides_for(block.rows.end) - first;
  std::array<Left<Bf16>, kBlockRows / kSide + 1> left;
  const MatrixUnit unit;
  for (int64_t top = 0; top < lines; top += kSide) {
    const int64_t count = std::min(kSide, lines - top);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t start = (first + step) * kSide;
      const Range rows{std::max(start, block.rows.begin), std::min(start + kSide, block.rows.end)};
      const int64_t column = block.column + rows.begin - block.rows.begin;
      if (count < kSide || rows.size() < kSide) left[step] = {};
      for (int64_t i = 0; i < count; ++i) {
        const Bf16* from = x.row(top + i) + column;
        fetch(from + kBlockRows);
        if (rows.size() == kSide) {
          std::memcpy(left[step].at[i], from, sizeof left[step].at[i]);
        } else {
          std::copy_n(from, rows.size(), &left[step].at[i][rows.begin - start]);
        }
      }
    }
    for (int64_t c = 0; c < across_; ++c) {
      unit.add_product(left.data(), &steps_[first * across_ + c], across_, steps,
                       sum.row(top) + c * kSide, sum.stride() * kLanesOf<FloatPack>);
    }
  }
}

}  // namespace attncheck::simd
