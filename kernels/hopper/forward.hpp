// The forward pass. One thread loads tiles into a ring, and two warpgroups attend from 64 queries
// each. A step starts S = Q Kᵀ for one tile and O += P V for the tile before it, which may be the
// last of another task, and takes the softmax of S while the second product runs.
//
// So the ring carries Q K0, K1 V0, K2 V1, ..., Q' K0' Vn, K1' V0', ...
#pragma once

#include "kernels/hopper/schedule.hpp"
#include "kernels/hopper/softmax.hpp"

namespace attncheck::hopper {

inline constexpr int kConsumerWarps = 2 * kGroupWarps;
inline constexpr int kThreads = 3 * kGroupThreads;
inline constexpr int kSlots = 6;

struct Params {
  CUtensorMap q, k, v, o;
  View lse;
  Mask mask;
  Scale scale;
  Schedule schedule;
  uint32_t group;
};

template <int D>
struct Shared {
  Tile<D> slots[kSlots];
  Tile<D> output;
  Task tasks[kSlots];  // beside each Q
  Ring<kSlots> ring;
};

template <int D>
ATTNCHECK_DEVICE void produce(Shared<D>& shared, const Params& p) {
  Ring<kSlots>::Cursor cursor;
  const auto load = [&](int slot, const CUtensorMap& map, Corner at) {
    start_load(shared.slots[slot], map, at, shared.ring.full[slot]);
  };
  Corner values{.token = -1};  // the tile of V that is still owed
  const auto load_values = [&] {
    if (values.token >= 0) load(shared.ring.next_empty(cursor), p.v, values);
  };
  for (uint32_t index = blockIdx.x;; index = p.schedule.claim()) {
    const Task task = p.schedule.task(index, p.mask);
    const int slot = shared.ring.next_empty(cursor);
    shared.tasks[slot] = task;
    if (task.key_tiles == 0) {
      shared.ring.full[slot].arrive();
      return load_values();
    }
    load(slot, p.q, task.queries);
    Corner keys{.batch = task.queries.batch, .head = static_cast<int>(task.queries.head / p.group)};
#pragma unroll 1
    for (; keys.token < task.key_tiles * kTileRows; keys.token += kTileRows) {
      load(shared.ring.next_empty(cursor), p.k, keys);
      load_values();
      values = keys;
    }
  }
}

// One warp's registers, and the moves of its warpgroup.
template <class T, int D>
struct Consumer {
  Shared<D>& shared;
  const Params& p;
  const int first_row;  // of the warp, in a task
  Ring<kSlots>::Cursor cursor;
  Task task;
  int clear_end;  // every row of the warp sees the keys before this one
  Softmax softmax;
  Operand<D> q;
  Scores s;
  Operand<kTileRows> weights;
  Sums<D> o;

  // False if none is left.
  ATTNCHECK_DEVICE bool begin_task() {
    const int slot = shared.ring.next_full(cursor);
    task = shared.tasks[slot];
    task.key_tiles = uniform(task.key_tiles);
    if (task.key_tiles == 0) return false;
#pragma unroll
    for (int n = 0; n < Operand<D>::kSteps; ++n) {
      q.step[n] = ldmatrix(shared.slots[slot].lane_chunk(first_row, n));
#pragma unroll
      for (int m = 0; m < 4; ++m) q.step[n].pair[m] = p.scale.with_sign(q.step[n].pair[m]);
    }
    shared.ring.release_own(slot);
    clear_end = uniform(static_cast<int>(p.mask.key_end(task.queries.token + first_row)));
    softmax = {};
    return true;
  }

  ATTNCHECK_DEVICE void weigh(int tile) {
    if ((tile + 1) * kTileRows > clear_end) {
      hide_keys(s, p.mask, task.queries.token + first_row + lane_index() / 4, tile * kTileRows);
    }
    softmax.weigh(s, p.scale);
  }

  // Scores the keys of `tile`, and adds the values of the tile before.
  template <bool Keys, bool Values>
  ATTNCHECK_DEVICE void step(int tile) {
    const int keys = Keys ? shared.ring.next_full(cursor) : 0;
    const int values = Values ? shared.ring.next_full(cursor) : 0;
    if constexpr (Keys) start_transposed_product<T>(s, q, shared.slots[keys]);
    if constexpr (Values) start_added_product<T>(o, weights, shared.slots[values]);
    if constexpr (Keys) {
      finish_product<Values ? 1 : 0>(s);
      shared.ring.release(keys);
      weigh(tile);
      // This loop is early on purpose: without it, ptxas moves the wait for O before the softmax.
      shared.ring.wait_until_full(cursor);
    }
    if constexpr (Values) {
      finish_product<0>(o);
      shared.ring.release(values);
    }
    if constexpr (Keys) {
      s.pin();
      weights = rounded<T>(s);
    }
  }

  // A row that sees no key gets o = 0 and lse = -inf.
  ATTNCHECK_DEVICE void store(Corner at, const Softmax& rows) {
    at.token += first_row;
    float inverse_sum[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_across<4>(rows.sum[half]);
      inverse_sum[half] = sum == 0 ? 0 : __fdividef(1, sum);
      const int token = at.token + lane_index() / 4 + 8 * half;
      if (p.lse.present() && lane_index() % 4 == 0 && token < p.mask.tq) {
        *p.lse.address<float>({at.batch, token, at.head}) =
            multiply_add(rows.max[half], p.scale.size, natural_log(sum));
      }
    }
    o.scale_rows(inverse_sum);
    const Operand<D> result = rounded<T>(o);
    wait_for_stores();
#pragma unroll
    for (int n = 0; n < Operand<D>::kSteps; ++n) {
      stmatrix(shared.output.lane_chunk(first_row, n), result.step[n]);
    }
    start_store(shared.output, first_row, p.o, at);
  }

  ATTNCHECK_DEVICE void run() {
    begin_task();  // There are no more blocks than tasks.
    step<true, false>(0);
    for (bool more = true; more;) {
      o.clear();
#pragma unroll 1
      for (int tile = 1; tile < task.key_tiles; ++tile) {
        step<true, true>(tile);
        o.scale_rows(softmax.correction);
      }
      const Corner queries = task.queries;
      const Softmax rows = softmax;
      more = begin_task();
      if (more) {
        step<true, true>(0);
      } else {
        step<false, true>(0);
      }
      store(queries, rows);
    }
    wait_for_stores();
  }
};

template <class T, int D>
__global__ void __launch_bounds__(kThreads, 1) forward_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char swizzled_shared[];
  auto& shared = *reinterpret_cast<Shared<D>*>(swizzled_shared);
  if (thread_index() == 0) shared.ring.start(kConsumerWarps);
  block_barrier();
  const int warp = uniform_warp_index();
  if (warp >= kConsumerWarps) {
    shrink_registers<24>();
    if (thread_index() == kConsumerWarps * kWarpSize) produce(shared, p);
  } else {
    grow_registers<240>();
    Consumer<T, D>{shared, p, warp * kWarpRows}.run();
  }
}

}  // namespace attncheck::hopper
