// The vector kernel. A block attends from R rows, which are the queries and the query heads that
// share one KV head, to one split of its keys.
//
// K and V stream through two slabs: one is filled while the other is used. Each row goes through
// the same operations whatever R is and whatever the other rows are.
#pragma once

#include "kernels/decode/splits.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kWarpKeys = kTileKeys / kWarps;

// One value for each row, which a thread reads with wide loads.
template <class T, int R>
struct alignas(R * sizeof(T) < 16 ? R * sizeof(T) : 16) ByRow {
  T row[R];
};

// Q and the output follow it, in as many pairs of columns as the call needs. At head dims of 128,
// that lets a Hopper multiprocessor hold five blocks.
template <class Pair, int R>
struct Shared {
  using Pairs = ByRow<Pair, R>;

  Slab slabs[2];
  ByRow<typename Pair::Weight, R> weight[kTileKeys];
  float product[R][kTileKeys];
  float keep[R];  // the share of the keys before this tile
  Mass mass[R];
  Query owner[R];

  ATTNCHECK_DEVICE Pairs* query() { return reinterpret_cast<Pairs*>(this + 1); }
  // The weighted mean of the values so far. Unlike their sum, it stays within their range.
  ATTNCHECK_DEVICE Pairs* output(const Problem& p) { return query() + p.k.padded_pairs(); }

  static size_t bytes(const Problem& p) {
    return sizeof(Shared) + (p.k.padded_pairs() + p.v.padded_pairs()) * sizeof(Pairs);
  }
};

// What a block is to do.
struct Task {
  int64_t sequence;
  int64_t kv_head;
  int split;
  int64_t first_row;  // of the KV head's rows, which count [token, head of the group]
  int rows;
  Span queries, keys;

  ATTNCHECK_DEVICE Query query(const Problem& p, int r) const {
    const int64_t row = first_row + r;
    const auto token = static_cast<int>(row / p.group);
    return {.sequence = sequence,
            .token = token,
            .head = kv_head * p.group + row % p.group,
            .position = token + (p.top_left ? 0 : int64_t{keys.length} - queries.length)};
  }

  ATTNCHECK_DEVICE int64_t part(const Params& params, int r) const {
    const Query owner = query(params.problem, r);
    return params.first_part(sequence, owner.token, owner.head) + split;
  }
};

ATTNCHECK_ANYWHERE int64_t row_blocks(const Problem& p, int rows) {
  return ceil_div(p.queries.most * p.group, rows);
}

// Blocks that read the same or neighbouring memory are neighbours in the grid.
ATTNCHECK_DEVICE Task assigned_task(const Params& params, int rows) {
  const Problem& p = params.problem;
  auto index = static_cast<uint32_t>(block_index().x);
  const auto next = [&](int64_t size) {
    const uint32_t digit = index % static_cast<uint32_t>(size);
    index /= static_cast<uint32_t>(size);
    return digit;
  };
  Task task{};
  task.first_row = int64_t{next(row_blocks(p, rows))} * rows;
  task.kv_head = next(p.hkv);
  task.split = static_cast<int>(next(params.splits));
  task.sequence = index;
  task.queries = p.queries.of(task.sequence);
  task.keys = p.keys.of(task.sequence);
  task.rows = count_below(task.queries.length * p.group, task.first_row, rows);
  return task;
}

// Absent rows, and the columns up to the end of the last chunk, are zeros.
template <class Pair, int R>
ATTNCHECK_DEVICE void start_rows(Shared<Pair, R>& shared, const Problem& p, const Task& task) {
#pragma unroll 1
  for (int r = warp_index(); r < R; r += kWarps) {
    const Query query = task.query(p, r);
    const Row row = task.queries.row(query.token, query.head);
    const auto load = [&](int c) { return r < task.rows && c < p.k.width ? p.q.load(row, c) : 0; };
    for (int n = lane_index(); n < p.k.padded_pairs(); n += kWarpSize) {
      shared.query()[n].row[r] = Pair::of(load(2 * n), load(2 * n + 1));
    }
    for (int n = lane_index(); 2 * n < p.v.width; n += kWarpSize) shared.output(p)[n].row[r] = {};
    for (int j = lane_index(); j < kTileKeys; j += kWarpSize) shared.weight[j].row[r] = {};
    if (lane_index() == 0) {
      shared.keep[r] = 0;
      shared.mass[r] = {};
      shared.owner[r] = query;
    }
  }
}

// The four quarters of a warp share each sum. A thread works on two sums at once, so that what it
// reads of Q or of the weights serves twice: shared memory's bandwidth limits both products.
inline constexpr int kQuarterLanes = kWarpSize / 4;

ATTNCHECK_DEVICE int quarter_index() { return lane_index() / kQuarterLanes; }

// The whole of the first sum in quarter 0, and of the second in quarter 1.
ATTNCHECK_DEVICE float sum_of_quarters(float first, float second) {
  const bool odd = quarter_index() % 2 == 1;
  const float half = (odd ? second : first) + shuffle_xor(odd ? first : second, kQuarterLanes);
  return half + shuffle_xor(half, 2 * kQuarterLanes);
}

// product += Q K^T, over the slab's `columns` columns, which start at `first_column`. A thread
// takes every fourth chunk of two keys. The products of keys past the tile mean nothing.
template <class T, class Pair, int R>
ATTNCHECK_DEVICE void add_products(Shared<Pair, R>& shared, const Slab& slab, int keys,
                                   int first_column, int columns) {
  if (warp_index() * kWarpKeys >= keys) return;
  const int key = warp_index() * kWarpKeys + lane_index() % kQuarterLanes;
  Pair sums[2][R] = {};
#pragma unroll
  for (int first = 0; first < kChunks; first += 4) {
    const int c = first + quarter_index();
    if (key >= keys || 2 * c * kChunkPairs<T> >= columns) break;
    const Chunk chunks[] = {slab.chunk[key][c], slab.chunk[key + kQuarterLanes][c]};
#pragma unroll
    for (int n = 0; n < kChunkPairs<T>; ++n) {
      const Pair k[] = {read_pair<Pair, T>(chunks[0], n), read_pair<Pair, T>(chunks[1], n)};
      const ByRow<Pair, R> q = shared.query()[first_column / 2 + c * kChunkPairs<T> + n];
#pragma unroll
      for (int i = 0; i < 2 * R; ++i) sums[i / R][i % R].add_product(q.row[i % R], k[i / R]);
    }
  }
#pragma unroll
  for (int r = 0; r < R; ++r) {
    const float parts[] = {sums[0][r][0] + sums[0][r][1], sums[1][r][0] + sums[1][r][1]};
    const float sum = sum_of_quarters(parts[0], parts[1]);
    if (quarter_index() >= 2) continue;
    float& product = shared.product[r][key + kQuarterLanes * quarter_index()];
    product = first_column == 0 ? sum : product + sum;
  }
}

// The online softmax, with a warp for each row: turns the tile's products into normalised weights.
template <class Pair, int R>
ATTNCHECK_DEVICE void weigh(Shared<Pair, R>& shared, const Problem& p, const Task& task,
                            const Tile& tile) {
#pragma unroll 1
  for (int r = warp_index(); r < task.rows; r += kWarps) {
    const Query& query = shared.owner[r];
    const auto score = [&](int j) {
      return j < tile.count ? p.score(query, tile.first + j, shared.product[r][j]) : -kInfinity;
    };
    const int lane = lane_index();
    const float scores[] = {score(lane), score(lane + kWarpSize)};
    // Lane 0 alone keeps the mass, and hands it round as a part of the two reductions.
    const Mass before = lane == 0 ? shared.mass[r] : Mass{};
    Mass mass{.max = max_across<kWarpSize>(larger(before.max, larger(scores[0], scores[1])))};
    const float earlier = mass.weight(before);
    const float weights[] = {mass.weight(scores[0]), mass.weight(scores[1])};
    mass.sum = sum_across<kWarpSize>(earlier + (weights[0] + weights[1]));

    shared.weight[lane].row[r] = Pair::weight(mass.share(weights[0]));
    shared.weight[lane + kWarpSize].row[r] = Pair::weight(mass.share(weights[1]));
    if (lane == 0) {
      shared.keep[r] = mass.share(earlier);
      shared.mass[r] = mass;
    }
  }
}

// output = keep output + weight V. A thread takes two pairs of the slab's columns, and every fourth
// run of four keys, so that neighbouring quarters read different banks.
template <class T, class Pair, int R>
ATTNCHECK_DEVICE void add_values(Shared<Pair, R>& shared, const Problem& p, const Slab& slab,
                                 int keys, int first_column, int columns) {
  if (4 * kQuarterLanes * warp_index() >= columns) return;
  const int quad = kQuarterLanes * warp_index() + lane_index() % kQuarterLanes;
  Pair sums[2][R] = {};
#pragma unroll
  for (int first = 0; first < kTileKeys; first += 16) {
    const int run = first + 4 * quarter_index();
    if (run >= keys || 4 * quad >= columns) break;
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const Quad<T> values = read_quad<T>(slab, run + key, quad);
      const Pair v[] = {read_pair<Pair, T>(values, 0), read_pair<Pair, T>(values, 1)};
      const auto weight = shared.weight[run + key];
#pragma unroll
      for (int i = 0; i < 2 * R; ++i) sums[i / R][i % R].add_product(weight.row[i % R], v[i / R]);
    }
  }
  const int n = 2 * quad + quarter_index();
#pragma unroll
  for (int r = 0; r < R; ++r) {
    const float low = sum_of_quarters(sums[0][r][0], sums[1][r][0]);
    const float high = sum_of_quarters(sums[0][r][1], sums[1][r][1]);
    if (quarter_index() >= 2 || 2 * n >= columns) continue;
    Pair& output = shared.output(p)[first_column / 2 + n].row[r];
    output = Pair::of(multiply_add(shared.keep[r], output[0], low),
                      multiply_add(shared.keep[r], output[1], high));
  }
}

template <class Pair, int R>
ATTNCHECK_DEVICE void store_rows(Shared<Pair, R>& shared, const Params& params, const Task& task) {
  const Problem& p = params.problem;
  const int width = p.v.width;
#pragma unroll 1
  for (int r = warp_index(); r < task.rows; r += kWarps) {
    const int64_t part = task.part(params, r);
    if (lane_index() == 0) params.masses[part] = shared.mass[r];
    for (int c = lane_index(); c < width; c += kWarpSize) {
      params.outputs[part * width + c] = shared.output(p)[c / 2].row[r][c % 2];
    }
  }
}

// The combine step reads every split, so that none of its loads waits for another.
ATTNCHECK_DEVICE void store_empty_rows(const Params& params, const Task& task) {
  const int width = params.problem.v.width;
#pragma unroll 1
  for (int r = warp_index(); r < task.rows; r += kWarps) {
    const int64_t part = task.part(params, r);
    if (lane_index() == 0) params.masses[part] = {};
    for (int c = lane_index(); c < width; c += kWarpSize) params.outputs[part * width + c] = 0;
  }
}

template <class Pair, int R>
ATTNCHECK_KERNEL void ATTNCHECK_LAUNCH_BOUNDS(kThreads, R <= 4 ? 5 : 4)
    attend_kernel(const Params params) {
  const Problem& p = params.problem;
  const Task task = assigned_task(params, R);
  if (task.rows == 0) return;

  // Only whole tiles are skipped, so that a key's place in its tile does not depend on the rows.
  const int64_t size = split_keys(p, task.keys.length);
  const int64_t start = task.split * size;
  const int64_t unseen = larger<int64_t>(0, task.query(p, 0).position - p.left - start);
  const int64_t begin = start + unseen / kTileKeys * kTileKeys;
  const int64_t end = smaller(smaller<int64_t>(start + size, task.keys.length),
                              task.query(p, task.rows - 1).position + p.right + 1);
  if (begin >= end) return store_empty_rows(params, task);
  auto& shared = shared_memory<Shared<Pair, R>>();

  // A tile takes one step for each slab of K, and then one for each slab of V.
  const int key_slabs = slab_count(p.k);
  const int slabs = key_slabs + slab_count(p.v);
  const auto tile_at = [&](int first) {
    return Tile{task.keys, task.kv_head, first, smaller(static_cast<int>(end) - first, kTileKeys)};
  };
  Tile next_tile = tile_at(static_cast<int>(begin));
  int next = 0;
  for (int step = -1; step < 0 || next_tile.count > 0; ++step) {
    const Tile tile = next_tile;
    const int n = next;
    if (step >= 0 && ++next == slabs) {
      next = 0;
      next_tile = tile_at(tile.first + tile.count);
    }
    cp_async_wait<0>();
    block_barrier();  // This step's slab is whole, and the other one is free.
    Slab& spare = shared.slabs[(step + 1) & 1];
    if (next < key_slabs) {
      load_slab(spare, p, p.k, next_tile, next * slab_columns(p.k));
    } else {
      load_slab(spare, p, p.v, next_tile, (next - key_slabs) * slab_columns(p.v));
    }
    cp_async_commit();
    if (step < 0) {
      start_rows(shared, p, task);
      continue;
    }

    const Slab& slab = shared.slabs[step & 1];
    if (n < key_slabs) {
      const int first = n * slab_columns(p.k);
      const int columns = smaller(p.k.width - first, slab_columns(p.k));
      with_slab_type(p.k, [&](auto type) {
        add_products<decltype(type)>(shared, slab, tile.count, first, columns);
      });
    } else {
      const int first = (n - key_slabs) * slab_columns(p.v);
      const int columns = smaller(p.v.width - first, slab_columns(p.v));
      with_slab_type(p.v, [&](auto type) {
        add_values<decltype(type)>(shared, p, slab, tile.count, first, columns);
      });
    }
    if (n == key_slabs - 1) {
      block_barrier();  // The products are whole.
      weigh(shared, p, task, tile);
    }
  }
  block_barrier();  // The output is whole.
  store_rows(shared, params, task);
}

}  // namespace decode
}  // namespace attncheck::inline ATTNCHECK_TARGET
