// A slab: 256 bytes of each of 64 rows of K or V, in shared memory. 16-bit elements stay as they
// are, and all others become fp32.
#pragma once

#include "kernels/decode/problem.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

inline constexpr int kThreads = 128;
inline constexpr int kTileKeys = 64;
inline constexpr int kChunks = 16;  // in a row of a slab

// What one load reads.
template <int N>
struct alignas(4 * N) Words {
  uint32_t word[N];
};

using Chunk = Words<4>;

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

ATTNCHECK_DEVICE int slab_columns(const Cache& cache) { return kChunks * cache.chunk_columns; }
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
// neighbouring chunks of a run of rows, which costs one look-up for each page that it meets. Zeros
// follow the tile up to a multiple of 4 rows. Later rows, and chunks past the width, stay as they
// were.
ATTNCHECK_DEVICE void load_slab(Slab& slab, const Problem& p, const Cache& cache, const Tile& tile,
                                int first_column) {
  constexpr int kRunKeys = kTileKeys * kChunks / kThreads;
  const int chunk = thread_index() % kChunks;
  const int column = first_column + chunk * cache.chunk_columns;
  const int count = smaller(cache.width - column, cache.chunk_columns);
  if (count <= 0) return;
  int key = thread_index() / kChunks * kRunKeys;
  const int end = smaller(key + kRunKeys, tile.count);
  while (key < end) {
    Row row = p.key_row(tile.span, tile.first + key, tile.head);
    const int run =
        p.page == 0 ? end - key : smaller(end - key, static_cast<int>(p.page - row.token));
    const char* from = cache.aligned_address(row, column);
    if (cache.aligned && run == kRunKeys) {
#pragma unroll
      for (int i = 0; i < kRunKeys; ++i, from += cache.step[1]) {
        cp_async(&slab.chunk[key + i][chunk], from, sizeof(Chunk));
      }
      return;
    }
#pragma unroll 1
    for (const int stop = key + run; key < stop; ++key, ++row.token, from += cache.step[1]) {
      if (cache.aligned) {
        cp_async(&slab.chunk[key][chunk], from, sizeof(Chunk));
      } else {
        gather(slab.chunk[key][chunk], cache, row, column, count);
      }
    }
  }
#pragma unroll 1
  for (; key % 4 != 0; ++key) slab.chunk[key][chunk] = {};
}

template <class T>
inline constexpr int kChunkPairs = sizeof(Chunk) / sizeof(T) / 2;

template <class T>
using Quad = Words<sizeof(T)>;  // four elements

template <class T>
ATTNCHECK_DEVICE Quad<T> read_quad(const Slab& slab, int key, int quad) {
  const char* row = reinterpret_cast<const char*>(slab.chunk[key]);
  Quad<T> values;
  memcpy(&values, __builtin_assume_aligned(row + quad * sizeof(values), sizeof(values)),
         sizeof(values));
  return values;
}

// Elements 2 n and 2 n + 1 of some T.
template <class Pair, class T, int N>
ATTNCHECK_DEVICE Pair read_pair(const Words<N>& chunk, int n) {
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
