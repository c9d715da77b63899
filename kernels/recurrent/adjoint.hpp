// The backward kernel of the recurrence.
//
// With S the state before a token, S' the one after, G the gradient of S', r = S^T a and dr = G^T
// b:
//
//   dq = S' do    dk = G v    dv = G^T k    da = S dr    db = G r    d log D = D * G * S
//
// and D * G + a dr^T goes on to the token before. A decay may be 0, so no step can be undone: each
// stretch's states are recomputed from its checkpoint. A block takes a head's tiles in turn, which
// fixes the order of the sums over columns.
#pragma once

#include "kernels/recurrent/scan.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

// What a column tells the threads that sum along rows.
struct Scalars {
  float v;
  float d_o;
  float r;
  float dr;
};
static_assert(sizeof(Scalars) == sizeof(Strip));

// The tiles of one token.
struct Tiles {
  const Strip* before;
  const Strip* after;
  Strip* gradient;
  Scalars* scalars;
};

// G += q do^T
ATTNCHECK_DEVICE void add_output_gradient(const Scan& s, int64_t token, float d_o, Strip* top) {
  const Strip* q = s.q[token].strips;
  for (int i = 0; i < s.k.strips; ++i) add_product(top[i * s.pitch], q[i], spread(d_o));
}

ATTNCHECK_DEVICE void sum_column(const Scan& s, int64_t token, int column, const Tiles& tiles) {
  Strip* gradient = tiles.gradient + thread_index();
  Scalars mine{.v = s.v[token][column], .d_o = s.d_o[token][column]};
  if (!s.reads_old) add_output_gradient(s, token, mine.d_o, gradient);
  s.dv[token][column] = read(s, gradient, s.k[token]);
  if (s.low_rank) {
    mine.r = read(s, tiles.before + thread_index(), s.a[token]);
    mine.dr = read(s, gradient, s.b[token]);
  }
  tiles.scalars[thread_index()] = mine;
}

// Adds one tile's share of strip i of the gradients that lie along the keys.
ATTNCHECK_DEVICE void sum_rows(const Scan& s, int64_t token, int64_t tile, int i,
                               const Tiles& tiles) {
  const auto so_far = [&](const Vectors& sum) {
    return tile > 0 && sum.present() ? sum[token].strips[i] : Strip{};
  };
  Strip dq = so_far(s.dq), dk = so_far(s.dk), dg = so_far(s.dg);
  Strip da = so_far(s.da), db = so_far(s.db);
  const Strip decay = s.steps ? Strip{} : s.decay[token].strips[i];
  const Strip* before = tiles.before + i * s.pitch;
  const Strip* seen = s.reads_old ? before : tiles.after + i * s.pitch;
  const Strip* gradient = tiles.gradient + i * s.pitch;
  const int columns = count_below(s.values, tile * s.width, s.width);
  for (int j = 0; j < columns; ++j) {
    const Scalars column = tiles.scalars[j];
    add_product(dq, seen[j], spread(column.d_o));
    add_product(dk, gradient[j], spread(column.v));
    add_product(dg, product(decay, gradient[j]), before[j]);
    if (!s.low_rank) continue;
    add_product(da, before[j], spread(column.dr));
    add_product(db, gradient[j], spread(column.r));
  }
  s.dq[token].strips[i] = dq;
  s.dk[token].strips[i] = dk;
  if (!s.steps) s.dg[token].strips[i] = dg;
  if (!s.low_rank) return;
  s.da[token].strips[i] = da;
  s.db[token].strips[i] = db;
}

// Turns a column of G into the gradient of the state before the token.
ATTNCHECK_DEVICE void retreat(const Scan& s, int64_t token, int column, const Tiles& tiles,
                              Strip* drate) {
  const Decay decay = Decay::of(s, token, column);
  const Scalars mine = tiles.scalars[thread_index()];
  const Strip* before = tiles.before + thread_index();
  const Strip* a = s.a[token].strips;
  Strip* gradient = tiles.gradient + thread_index();
  Strip dstep{};
  for (int i = 0; i < s.k.strips; ++i) {
    Strip earlier = product(gradient[i * s.pitch], decay.at(s, i));
    if (s.rate.present()) {
      const Strip dlog = product(earlier, before[i * s.pitch]);
      add_product(dstep, dlog, rates(s, column, i));
      add_product(drate[i], dlog, spread(decay.step));
    } else if (s.steps) {
      add_product(dstep, earlier, before[i * s.pitch]);
    }
    if (s.low_rank) add_product(earlier, a[i], spread(mine.dr));
    gradient[i * s.pitch] = earlier;
  }
  if (s.steps) s.dstep[token][column] = dstep.sum();
  if (s.reads_old) add_output_gradient(s, token, mine.d_o, gradient);
}

// Takes `gradient` from the end of a stretch to its start. Every thread of the block must call it.
ATTNCHECK_DEVICE void reverse_stretch(const Scan& s, const Column& column, int64_t stretch,
                                      Strip* gradient, Strip* drate) {
  const bool owns = column.index < s.values;
  const int64_t start = stretch * s.interval;
  const int count = count_below(column.length, start, static_cast<int>(s.interval));
  Strip* checkpoint = column.checkpoint(s, stretch);
  Strip* history =
      s.history + block_index().x * smaller(s.interval, s.sequences.longest) * s.tile_strips();
  const auto after = [&](int n) { return n < 0 ? checkpoint : history + n * s.tile_strips(); };

  for (int n = 0; owns && n < count; ++n) {
    advance(s, column.token(s, start + n), column.index, after(n - 1) + thread_index(),
            after(n) + thread_index());
  }
  for (int n = count - 1; n >= 0; --n) {
    const int64_t token = column.token(s, start + n);
    const Tiles tiles{.before = after(n - 1),
                      .after = after(n),
                      .gradient = gradient,
                      .scalars = reinterpret_cast<Scalars*>(gradient + s.tile_strips())};
    if (owns) sum_column(s, token, column.index, tiles);
    block_barrier();  // All columns are written.
    for (int i = thread_index(); i < s.k.strips; i += s.width) {
      sum_rows(s, token, column.tile, i, tiles);
    }
    block_barrier();  // All columns are read.
    if (owns) retreat(s, token, column.index, tiles, drate);
  }
}

static ATTNCHECK_KERNEL void adjoint_kernel(const Scan s) {
  Strip* gradient = &shared_memory<Strip>();
  for (int64_t tile = 0; tile < s.tiles; ++tile) {
    const Column column = Column::of(s, block_index().x, tile);
    const Vector drate = s.drate[column.sequence * s.values + smaller(column.index, s.values)];
    if (column.index < s.values) drate.set([](int) { return 0.0F; });
    column.load(s, s.final_state.gradient, gradient + thread_index());
    for (int64_t stretch = ceil_div(column.length, s.interval) - 1; stretch >= 0; --stretch) {
      reverse_stretch(s, column, stretch, gradient, drate.strips);
    }
    column.store(s, s.initial_state.gradient, gradient + thread_index());
  }
}

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
