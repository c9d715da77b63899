// The one recurrence, S = D * S + b (a^T S) + k v^T with o = S^T q, and its forward kernel.
//
// Columns of S never meet, so a thread owns one, in shared memory, and needs no barrier. A block
// holds a tile of neighbouring columns of one head of one sequence.
#pragma once

#include "kernels/device/launch.hpp"
#include "kernels/recurrent/sequences.hpp"
#include "kernels/recurrent/vectors.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

inline constexpr int kMaxKeys = 576;  // A warp's columns must fit in shared memory.
inline constexpr int kMaxWidth = 256;
inline constexpr int kAhead = 4;  // strips whose loads are under way together

// D[i][j] is decay[i]; or, with `steps`, exp(step[j]); or, with a rate too, exp(step[j]
// rate[j][i]).
struct Shape {
  int64_t heads;
  int keys;
  int values;
  bool low_rank = false;   // it has a and b
  bool reads_old = false;  // o is read before the step
  bool steps = false;
};

struct Scan : Shape {
  Sequences sequences;
  Variable initial_state, final_state;  // [sequence, head, key, value]
  View rate;                            // [1, 1, value, key]
  Vectors q, k, decay, a, b;            // along the keys
  Vectors v, step, o;                   // along the values
  Vectors dq, dk, dg, da, db;           // dg is the gradient of log(decay)
  Vectors dv, dstep, d_o;
  Vectors drate;  // [sequence, crew, value]

  int width;  // columns in a tile
  int pitch;  // between a column's strips; odd, so that a warp may walk either way without
              // conflicts
  int64_t tiles;

  // For the backward pass. A stretch is `interval` tokens, about the square root of the longest.
  int64_t interval;
  int64_t stretches;
  int64_t crew;        // the blocks that share out a head's stretches
  int64_t share;       // the neighbouring stretches that each of them takes
  Strip* checkpoints;  // [sequence, head, tile, stretch]: the state before it; or NULL
  Strip* handovers;    // [sequence, head, tile, crew - 1]: the gradient of the state after a share
  Strip* history;      // [sequence, head, crew, interval]: the states within one stretch

  ATTNCHECK_ANYWHERE int64_t tokens() const { return sequences.batches * sequences.tokens * heads; }
  ATTNCHECK_ANYWHERE int64_t tile_strips() const { return int64_t{k.strips} * pitch; }
};

// `like` is any of the call's [b, t, ...] tensors. The states and the rate are left to the caller.
inline Scan plan_scan(const attncheck_call* call, const View& like, const Shape& shape,
                      Arena& arena) {
  Scan s{shape, read_sequences(call, like)};
  const bool backward = attncheck_find_tensor(call, "do") != nullptr;
  const auto take = [&](Vectors& x, Vectors& gradient, int size) {
    x = take_vectors(arena, s.tokens(), size);
    gradient = take_vectors(arena, s.tokens(), backward ? size : 0);
  };
  take(s.q, s.dq, s.keys);
  take(s.k, s.dk, s.keys);
  take(s.decay, s.dg, s.steps ? 0 : s.keys);
  take(s.a, s.da, s.low_rank ? s.keys : 0);
  take(s.b, s.db, s.low_rank ? s.keys : 0);
  take(s.v, s.dv, s.values);
  take(s.step, s.dstep, s.steps ? s.values : 0);
  take(s.o, s.d_o, s.values);

  const int fits = static_cast<int>(kMaxSharedBytes / sizeof(Strip)) / (s.k.strips + 1) - 1;
  s.width = smaller(s.values, smaller(kMaxWidth, larger(fits / kWarpSize, 1) * kWarpSize));
  s.pitch = s.width | 1;
  s.tiles = ceil_div(s.values, s.width);
  s.interval = 1 + static_cast<int64_t>(__builtin_sqrt(double(s.sequences.longest)));
  s.stretches = ceil_div(s.sequences.longest, s.interval);
  const int64_t strips = s.sequences.count * s.heads * s.tile_strips();
  const int64_t history = strips * smaller(s.interval, s.sequences.longest);
  // Further blocks speed up a small call. Each needs a history, so they must fit in this room.
  constexpr int64_t kMostStrips = (16 << 20) / sizeof(Strip);
  const int64_t room = smaller(kMostStrips, 16 * s.tokens() * (s.k.strips + s.v.strips));
  const int64_t affordable = larger<int64_t>(1, room / larger<int64_t>(1, history));
  s.share = larger<int64_t>(1, ceil_div(s.stretches, affordable));
  s.crew = larger<int64_t>(1, ceil_div(s.stretches, s.share));
  if (backward) {
    s.checkpoints = arena.take<Strip>(strips * s.tiles * s.stretches);
    s.handovers = arena.take<Strip>(strips * s.tiles * (s.crew - 1));
    s.history = arena.take<Strip>(history * s.crew);
  }
  return s;
}

// A thread's column. Wherever a tile of S lies, strip i of the column is at [i pitch] from its top.
struct Column {
  int64_t sequence;
  int64_t head;
  int64_t tile;
  int index;  // past the values in a thread that has no column
  int64_t length;
  int64_t first;  // the number of its first token's vectors

  // `unit` counts the heads of all sequences.
  ATTNCHECK_DEVICE static Column of(const Scan& s, int64_t unit, int64_t tile) {
    const Sequence span = s.sequences[unit / s.heads];
    const int64_t head = unit % s.heads;
    return {.sequence = unit / s.heads,
            .head = head,
            .tile = tile,
            .index = static_cast<int>(tile * s.width + thread_index()),
            .length = span.length,
            .first = (span.batch * s.sequences.tokens + span.first) * s.heads + head};
  }

  ATTNCHECK_DEVICE int64_t token(const Scan& s, int64_t t) const { return first + t * s.heads; }

  // Tile n of the `count` that `all` holds for this one; not the column's top.
  ATTNCHECK_DEVICE Strip* saved(const Scan& s, Strip* all, int64_t count, int64_t n) const {
    const int64_t owner = (sequence * s.heads + head) * s.tiles + tile;
    return all + (owner * count + n) * s.tile_strips();
  }

  ATTNCHECK_DEVICE Strip* checkpoint(const Scan& s, int64_t stretch) const {
    return saved(s, s.checkpoints, s.stretches, stretch);
  }

  ATTNCHECK_DEVICE Strip* handover(const Scan& s, int64_t member) const {
    return saved(s, s.handovers, s.crew - 1, member);
  }

  // What `from` lacks is 0.
  ATTNCHECK_DEVICE void load(const Scan& s, const View& from, Strip* top) const {
#pragma unroll 1
    for (int i = 0; i < s.k.strips * kStrip; ++i) {
      const bool given = i < s.keys && index < from.columns();
      top[i / kStrip * s.pitch].x[i % kStrip] = given ? from.load({sequence, head, i}, index) : 0;
    }
  }

  ATTNCHECK_DEVICE void store(const Scan& s, const View& to, const Strip* top) const {
    if (index >= to.columns()) return;
#pragma unroll 1
    for (int i = 0; i < s.keys; ++i) {
      to.store({sequence, head, i}, index, top[i / kStrip * s.pitch].x[i % kStrip]);
    }
  }
};

// Strip i of a column's rates.
ATTNCHECK_DEVICE Strip rates(const Scan& s, int column, int i) {
  const auto rate = [&](int key) { return key < s.keys ? s.rate.load({.head = column}, key) : 0; };
  return {rate(i * kStrip), rate(i * kStrip + 1), rate(i * kStrip + 2), rate(i * kStrip + 3)};
}

// One column of a token's D, a strip at a time.
struct Decay {
  int column;
  const Strip* by_key;
  float step;
  float by_value;

  ATTNCHECK_DEVICE static Decay of(const Scan& s, int64_t token, int column) {
    if (!s.steps) return {.column = column, .by_key = s.decay[token].strips};
    const float step = s.step[token][column];
    return {.column = column, .step = step, .by_value = s.rate.present() ? 0 : exponential(step)};
  }

  ATTNCHECK_DEVICE Strip at(const Scan& s, int i) const {
    if (!s.steps) return by_key[i];
    if (!s.rate.present()) return spread(by_value);
    const Strip g = product(rates(s, column, i), spread(step));
    return {exponential(g.x[0]), exponential(g.x[1]), exponential(g.x[2]), exponential(g.x[3])};
  }
};

// Calls use(i, load(i)) for each strip of a column. A thread would otherwise wait for each load in
// turn, as the compiler moves none above a store.
template <class Load, class Use>
ATTNCHECK_DEVICE void each_strip(const Scan& s, const Load& load, const Use& use) {
#pragma unroll 1
  for (int first = 0; first < s.k.strips; first += kAhead) {
    decltype(load(0)) loaded[kAhead];
#pragma unroll
    for (int n = 0; n < kAhead; ++n) loaded[n] = load(smaller(first + n, s.k.strips - 1));
#pragma unroll
    for (int n = 0; n < kAhead; ++n) {
      if (first + n < s.k.strips) use(first + n, loaded[n]);
    }
  }
}

// One strip of a column, and of the vectors that act on it.
struct Operands {
  Strip own;
  Strip x;
  Strip decay;
  Strip low_rank;
};

ATTNCHECK_DEVICE void copy_column(const Scan& s, const Strip* from, Strip* to) {
  each_strip(
      s, [&](int i) { return from[i * s.pitch]; },
      [&](int i, const Strip& strip) { to[i * s.pitch] = strip; });
}

// The column's element of S^T x.
ATTNCHECK_DEVICE float read(const Scan& s, const Strip* top, const Vector& x) {
  Strip sum{};
  each_strip(
      s, [&](int i) { return Operands{top[i * s.pitch], x.strips[i]}; },
      [&](int, const Operands& at) { add_product(sum, at.own, at.x); });
  return sum.sum();
}

// One token's step of a column. The two tops may be the same.
ATTNCHECK_DEVICE void advance(const Scan& s, int64_t token, int column, const Strip* before,
                              Strip* after) {
  const Decay decay = Decay::of(s, token, column);
  const Strip v = spread(s.v[token][column]);
  const Strip recalled = spread(s.low_rank ? read(s, before, s.a[token]) : 0);
  const Strip* k = s.k[token].strips;
  const Strip* b = s.low_rank ? s.b[token].strips : k;
  each_strip(
      s, [&](int i) { return Operands{before[i * s.pitch], k[i], decay.at(s, i), b[i]}; },
      [&](int i, const Operands& at) {
        Strip state = product(at.own, at.decay);
        if (s.low_rank) add_product(state, at.low_rank, recalled);
        add_product(state, at.x, v);
        after[i * s.pitch] = state;
      });
}

static ATTNCHECK_KERNEL void scan_kernel(const Scan s) {
  const Column column = Column::of(s, block_index().x / s.tiles, block_index().x % s.tiles);
  if (column.index >= s.values) return;
  Strip* state = &shared_memory<Strip>() + thread_index();
  column.load(s, s.initial_state, state);

  for (int64_t start = 0; start < column.length; start += s.interval) {
    if (s.checkpoints != nullptr) {
      copy_column(s, state, column.checkpoint(s, start / s.interval) + thread_index());
    }
    for (int64_t t = start; t < smaller(start + s.interval, column.length); ++t) {
      const int64_t token = column.token(s, t);
      if (s.reads_old) s.o[token][column.index] = read(s, state, s.q[token]);
      advance(s, token, column.index, state, state);
      if (!s.reads_old) s.o[token][column.index] = read(s, state, s.q[token]);
    }
  }
  column.store(s, s.final_state, state);
}

// Shared memory holds a tile, and one more strip for each column.
inline void launch_scan(Queue& queue, void (*kernel)(Scan), int64_t blocks_per_head,
                        const Scan& s) {
  const int64_t blocks = s.sequences.count * s.heads * blocks_per_head;
  if (blocks == 0) return;
  const size_t bytes = (s.tile_strips() + s.pitch) * sizeof(Strip);
  launch(queue, kernel, {.grid = {blocks}, .threads = s.width, .shared_bytes = bytes}, s);
}

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
