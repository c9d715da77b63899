// A slab: 256 bytes of each of 64 rows of K or V, in shared memory. 16-bit elements stay as they
// are, and all others become fp32.
#pragma once

#include "kernels/decode/problem.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

inline constexpr int kThreads = 128;
inline constexpr int kTileKeys = 64;
inline constexpr int kChunks = 16;  // in a row of a slab

struct alignas(16) Chunk {
  uint32_t word[4];
};

struct Slab {
  Chunk chunk[kTileKeys][kChunks + 1];  // The spare one puts neighbouring rows in different banks.
};

// Up to kTileKeys keys of one KV head.
struct Tile {
  Span span;
  int64_t head;
  int first;
  int count;
};

ATTNCHECK_DEVICE int chunk_columns(const Cache& cache) { return cache.is_16_bit() ? 8 : 4; }
ATTNCHECK_DEVICE int slab_columns(const Cache& cache) { return kChunks * chunk_columns(cache); }
ATTNCHECK_DEVICE int slab_count(const Cache& cache) {
  return (cache.width + slab_columns(cache) - 1) / slab_columns(cache);
}

// One element at a time: `count` of them from `column` on, and then zeros.
ATTNCHECK_DEVICE void gather(Chunk& chunk, const Cache& cache, Row row, int column, int count) {
  chunk = {};
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    if (cache.is_16_bit()) {
      chunk.word[i / 2] |= uint32_t{*cache.view.address<uint16_t>(row, column + i)} << (i % 2 * 16);
    } else {
      chunk.word[i] = __builtin_bit_cast(uint32_t, cache.load(row, column + i));
    }
  }
}

// Starts to fill the slab with the tile's columns from `first_column` on. Neighbouring threads take
// neighbouring chunks of a row. Rows past the tile and chunks past the width are never touched.
ATTNCHECK_DEVICE void load_slab(Slab& slab, const Problem& p, const Cache& cache, const Tile& tile,
                                int first_column) {
  const int chunk = thread_index() % kChunks;
  const int column = first_column + chunk * chunk_columns(cache);
  const int count = count_below(cache.width, column, chunk_columns(cache));
  if (count == 0) return;
  const int element_bytes = cache.is_16_bit() ? 2 : 4;
  for (int key = thread_index() / kChunks; key < tile.count; key += kThreads / kChunks) {
    const Row row = p.key_row(tile.span, tile.first + key, tile.head);
    if (cache.aligned) {
      const char* data = static_cast<const char*>(cache.view.data);
      cp_async(&slab.chunk[key][chunk], data + cache.view.offset(row, column) * element_bytes,
               count * element_bytes);
    } else {
      gather(slab.chunk[key][chunk], cache, row, column, count);
    }
  }
}

template <class T>
inline constexpr int kChunkPairs = sizeof(Chunk) / sizeof(T) / 2;

// Elements 2 n and 2 n + 1 of a chunk of T.
template <class Pair, class T>
ATTNCHECK_DEVICE Pair read_pair(const Chunk& chunk, int n) {
  if constexpr (std::is_same_v<T, float>) {
    return Pair::of(__builtin_bit_cast(float, chunk.word[2 * n]),
                    __builtin_bit_cast(float, chunk.word[2 * n + 1]));
  } else if constexpr (std::is_same_v<T, Half> && std::is_same_v<Pair, HalfPair>) {
    return {chunk.word[n]};
  } else {
    return Pair::of(element_of_word<T>(chunk.word[n], 0), element_of_word<T>(chunk.word[n], 1));
  }
}

// Calls visit(T{}) with the element type of the cache's slabs.
template <class Visit>
ATTNCHECK_DEVICE void with_slab_type(const Cache& cache, Visit visit) {
  if (cache.view.element == Element::kHalf) {
    visit(Half{});
  } else if (cache.view.element == Element::kBfloat16) {
    visit(Bfloat16{});
  } else {
    visit(float{});
  }
}

}  // namespace decode
}  // namespace attncheck::inline ATTNCHECK_TARGET
