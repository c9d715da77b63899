// Moves eight neighbouring elements of a row at a time: 16 bytes at once where a matrix allows it.
#pragma once

#include "kernels/chunked/product.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

inline constexpr int kRun = 8;

struct Run {
  float x[kRun];
};

struct [[gnu::may_alias]] Words {
  alignas(16) uint32_t word[4];
};

// A run as it came from memory. Nothing waits for the load until `widen`, so loads can overlap.
struct Fetched {
  Words low, high;
  Element element;
};

// Where the run lies, if it is whole, contiguous and aligned. Otherwise NULL.
ATTNCHECK_DEVICE Words* words_at(const Matrix& m, int row, int column) {
  const int64_t offset = m.corner + row * m.row_stride + column;
  char* address = static_cast<char*>(m.data) + offset * (m.element == Element::kFloat ? 4 : 2);
  const bool whole = m.holds(row, column + kRun - 1) && m.column_stride == 1 &&
                     reinterpret_cast<uintptr_t>(address) % sizeof(Words) == 0;
  return whole ? reinterpret_cast<Words*>(address) : nullptr;
}

ATTNCHECK_DEVICE Fetched as_words(const Run& run) {
  Fetched words{.element = Element::kFloat};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words.low.word[i] = __builtin_bit_cast(uint32_t, run.x[i]);
    words.high.word[i] = __builtin_bit_cast(uint32_t, run.x[i + 4]);
  }
  return words;
}

ATTNCHECK_DEVICE Fetched fetch(const Matrix& m, int row, int column) {
  if (!m.holds(row, column)) return {.element = Element::kFloat};
  if (const Words* words = words_at(m, row, column)) {
    return {words[0], m.element == Element::kFloat ? words[1] : Words{}, m.element};
  }
  Run run;
#pragma unroll 1
  for (int i = 0; i < kRun; ++i) run.x[i] = m(row, column + i);
  return as_words(run);
}

template <class T>
ATTNCHECK_DEVICE Run widen_pairs(const uint32_t (&pairs)[4]) {
  Run run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    run.x[i] = to_float(T{static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16))});
  }
  return run;
}

ATTNCHECK_DEVICE Run widen(const Fetched& from) {
  if (from.element == Element::kBfloat16) return widen_pairs<Bfloat16>(from.low.word);
  if (from.element == Element::kHalf) return widen_pairs<Half>(from.low.word);
  Run run;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    run.x[i] = __builtin_bit_cast(float, from.low.word[i]);
    run.x[i + 4] = __builtin_bit_cast(float, from.high.word[i]);
  }
  return run;
}

template <class T>
ATTNCHECK_DEVICE Words round_to_pairs(const Run& run) {
  Words pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs.word[i] = round_to_pair<T>(run.x[2 * i], run.x[2 * i + 1]);
  return pairs;
}

// These two are for addresses that are known to be aligned.
ATTNCHECK_DEVICE Run load_floats(const float* from) {
  const auto* words = reinterpret_cast<const Words*>(from);
  return widen({words[0], words[1], Element::kFloat});
}

ATTNCHECK_DEVICE void store_floats(Words* to, const Run& run) {
  const Fetched words = as_words(run);
  to[0] = words.low;
  to[1] = words.high;
}

ATTNCHECK_DEVICE void store_run(const Matrix& m, int row, int column, const Run& run) {
  if (!m.holds(row, column)) return;
  Words* words = words_at(m, row, column);
  if (words == nullptr) {
    const Run indexed = run;  // Only this copy leaves the registers.
#pragma unroll 1
    for (int i = 0; i < kRun; ++i) m.store(row, column + i, indexed.x[i]);
  } else if (m.element == Element::kFloat) {
    store_floats(words, run);
  } else {
    *words =
        m.element == Element::kHalf ? round_to_pairs<Half>(run) : round_to_pairs<Bfloat16>(run);
  }
}

// A tile of fp32 in shared memory. With this pitch, a transposed accumulator meets every bank.
struct Stage {
  alignas(16) float x[kTile][kTile + 4];

  ATTNCHECK_DEVICE Run run(int row, int column) const { return load_floats(&x[row][column]); }

  ATTNCHECK_DEVICE void set(int row, int column, const Run& run) {
    store_floats(reinterpret_cast<Words*>(&x[row][column]), run);
  }
};

// The block shares out a tile by runs: a thread has those at one column of every 16th row.
inline constexpr int kRunRows = kThreads * kRun / kTile;
ATTNCHECK_DEVICE int first_run_row() { return thread_index() / (kTile / kRun); }
ATTNCHECK_DEVICE int run_column() { return thread_index() % (kTile / kRun) * kRun; }

// Calls visit(row, column) on the thread's runs that start within `used`.
template <class Visit>
ATTNCHECK_DEVICE void each_run(Extent used, Visit visit) {
  if (run_column() >= used.columns) return;
#pragma unroll 1
  for (int row = first_run_row(); row < used.rows; row += kRunRows) visit(row, run_column());
}

// Fills the stage, with zeros outside `from`.
ATTNCHECK_DEVICE void copy_in(Stage& stage, const Matrix& from) {
  Fetched runs[kTile / kRunRows];
#pragma unroll
  for (int i = 0; i < kTile / kRunRows; ++i) {
    runs[i] = fetch(from, first_run_row() + i * kRunRows, run_column());
  }
#pragma unroll
  for (int i = 0; i < kTile / kRunRows; ++i) {
    stage.set(first_run_row() + i * kRunRows, run_column(), widen(runs[i]));
  }
}

ATTNCHECK_DEVICE void copy_out(const Matrix& to, const Stage& stage) {
  each_run({to.rows, to.columns},
           [&](int row, int column) { store_run(to, row, column, stage.run(row, column)); });
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
