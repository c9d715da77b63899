// The backward kernels of the recurrence.
//
// With S the state before a token, S' the one after, G the gradient of S', r = S^T a and dr = G^T
// b:
//
//   dq = S' do    dk = G v    dv = G^T k    da = S dr    db = G r    d log D = D * G * S
//
// and D * G + a dr^T goes on to the token before. A decay may be 0, so no step can be undone: each
// stretch's states are recomputed from its checkpoint. G needs no S, so a first kernel carries it
// alone through the sequence, and the second can take shares of the stretches side by side. There a
// block takes a head's tiles in turn, which fixes the order of the sums over columns.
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
  each_strip(
      s, [&](int i) { return Operands{top[i * s.pitch], q[i]}; },
      [&](int i, Operands at) {
        add_product(at.own, at.x, spread(d_o));
        top[i * s.pitch] = at.own;
      });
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
#pragma unroll 4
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

// The gradients of a column's step and of its rates.
ATTNCHECK_DEVICE void sum_step(const Scan& s, int64_t token, int column, const Tiles& tiles,
                               Strip* drate) {
  const Decay decay = Decay::of(s, token, column);
  const Strip* before = tiles.before + thread_index();
  const Strip* gradient = tiles.gradient + thread_index();
  Strip dstep{};
  for (int i = 0; i < s.k.strips; ++i) {
    const Strip earlier = product(gradient[i * s.pitch], decay.at(s, i));
    if (s.rate.present()) {
      const Strip dlog = product(earlier, before[i * s.pitch]);
      add_product(dstep, dlog, rates(s, column, i));
      add_product(drate[i], dlog, spread(decay.step));
    } else {
      add_product(dstep, earlier, before[i * s.pitch]);
    }
  }
  s.dstep[token][column] = dstep.sum();
}

// Turns a column of G into the gradient of the state before the token.
ATTNCHECK_DEVICE void retreat(const Scan& s, int64_t token, int column, const Scalars& mine,
                              Strip* top) {
  const Decay decay = Decay::of(s, token, column);
  const Strip* a = (s.low_rank ? s.a : s.q)[token].strips;
  each_strip(
      s,
      [&](int i) {
        return Operands{.own = top[i * s.pitch], .decay = decay.at(s, i), .low_rank = a[i]};
      },
      [&](int i, const Operands& at) {
        Strip earlier = product(at.own, at.decay);
        if (s.low_rank) add_product(earlier, at.low_rank, spread(mine.dr));
        top[i * s.pitch] = earlier;
      });
  if (s.reads_old) add_output_gradient(s, token, mine.d_o, top);
}

// A column of G at the end of one block's share.
ATTNCHECK_DEVICE void load_gradient(const Scan& s, const Column& column, int64_t member,
                                    Strip* top) {
  if (member == s.crew - 1) {
    column.load(s, s.final_state.gradient, top);
  } else if (column.index < s.values) {
    copy_column(s, column.handover(s, member) + thread_index(), top);
  }
}

static ATTNCHECK_KERNEL void carry_kernel(const Scan s) {
  const Column column = Column::of(s, block_index().x / s.tiles, block_index().x % s.tiles);
  if (column.index >= s.values) return;
  Strip* top = &shared_memory<Strip>() + thread_index();
  load_gradient(s, column, s.crew - 1, top);
  int64_t t = column.length - 1;
  for (int64_t member = s.crew - 1; member > 0; --member) {
    for (; t >= member * s.share * s.interval; --t) {
      const int64_t token = column.token(s, t);
      Scalars mine{.d_o = s.d_o[token][column.index]};
      if (!s.reads_old) add_output_gradient(s, token, mine.d_o, top);
      if (s.low_rank) mine.dr = read(s, top, s.b[token]);
      retreat(s, token, column.index, mine, top);
    }
    copy_column(s, top, column.handover(s, member - 1) + thread_index());
  }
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
    if (!owns) continue;
    if (s.steps) sum_step(s, token, column.index, tiles, drate);
    retreat(s, token, column.index, tiles.scalars[thread_index()], gradient + thread_index());
  }
}

static ATTNCHECK_KERNEL void adjoint_kernel(const Scan s) {
  Strip* gradient = &shared_memory<Strip>();
  const int64_t member = block_index().x % s.crew;
  for (int64_t tile = 0; tile < s.tiles; ++tile) {
    const Column column = Column::of(s, block_index().x / s.crew, tile);
    const int64_t owner = column.sequence * s.crew + member;
    const Vector drate = s.drate[owner * s.values + smaller(column.index, s.values)];
    if (column.index < s.values) drate.set([](int) { return 0.0F; });
    load_gradient(s, column, member, gradient + thread_index());
    const int64_t end = smaller((member + 1) * s.share, ceil_div(column.length, s.interval));
    for (int64_t stretch = end - 1; stretch >= member * s.share; --stretch) {
      reverse_stretch(s, column, stretch, gradient, drate.strips);
    }
    if (member > 0) continue;
    column.store(s, s.initial_state.gradient, gradient + thread_index());
  }
}

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
