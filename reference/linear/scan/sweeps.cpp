// The order of a token's steps in each of the three sweeps.
#include "reference/linear/scan/sweeps.hpp"

#include "reference/linear/scan/low_rank.hpp"
#include "reference/linear/scan/steps.hpp"

namespace attncheck::linear {
namespace {

// `read_a` is the readout of the low-rank term, and solve(t) finishes it before it is written back.
// `watch` are the steps that see the state before each decay.
void forward_steps(Tile& tile, auto read_q, auto& read_a, const LowRank& y, auto solve,
                   auto... watch) {
  const State& state = tile.state;
  const Scan& s = state.s;
  Decay decay{{tile}};
  Write write{{tile}, state.writes.front()};
  Write write_back{{tile}, state.writes.back()};
  WriteBackError write_error{{tile}, state.writes.back().k->value, y.inherited};
  tile.for_tokens([&](int64_t t) {
    const auto end_with = [&](auto&... steps) {
      s.reads_before ? tile.apply(t, steps...) : tile.apply(t, steps..., read_q);
    };
    if (s.reads_before) tile.apply(t, read_q);
    if (!s.a) {
      end_with(watch..., decay, write);
    } else if (s.is_delta()) {
      tile.apply(t, watch..., decay, read_a);
      solve(t);
      end_with(write, write_error);
    } else {
      tile.apply(t, read_a, watch..., decay, write);
      solve(t);
      end_with(write_back, write_error);
    }
  });
}

void forward_steps_for(Tile& tile, Readout& q, auto&&... rest) {
  if (q.side == Side::key) return forward_steps(tile, ReadAlongKeys{{tile}, q}, rest...);
  forward_steps(tile, ReadAlongValues{{tile}, q}, rest...);
}

}  // namespace

void sweep_forward(State& state, Readout& o, LowRank& y) {
  Tile::for_each(state, [&](Tile& tile) {
    ReadAlongKeys read_a{{tile}, y.readout};
    forward_steps_for(tile, o, read_a, y,
                      [&](int64_t t) { y.solve(state, t, tile.channels, read_a.fresh); });
  });
}

void sweep_backward(State& state, Readout& dk, Readout& dv, Readout& db, LowRank& dy) {
  const Scan& s = state.s;
  state.mean_squares = unset(state.growth.tokens(), state.now.value.cols());
  Tile::for_each(state, [&](Tile& tile) {
    Write write_do{{tile}, state.writes.front()};
    Write write_back{{tile}, state.writes.back()};
    WriteBackError write_error{{tile}, state.writes.back().k->value, dy.inherited};
    ReadAlongValues read_dk{{tile}, dk};
    ReadAlongValues read_db{{tile}, db};
    ReadAlongKeys read_dv{{tile}, dv};
    ReadAlongKeys read_dy{{tile}, dy.readout};
    FindMeanSquares watch{{tile}};
    Decay decay{{tile}};
    tile.for_tokens([&](int64_t t) {
      const auto start_with = [&](auto&... steps) {
        s.reads_before ? tile.apply(t, steps...) : tile.apply(t, write_do, steps...);
      };
      if (!s.a) {
        start_with(read_dv, read_dk, watch, decay);
      } else {
        start_with(read_db, read_dy);
        dy.solve(state, t, tile.channels, read_dy.fresh);
        if (s.is_delta()) {
          tile.apply(t, write_back, write_error, watch, decay);
        } else {
          tile.apply(t, read_dv, read_dk, watch);
          tile.apply(t, decay, write_back, write_error);
        }
      }
      if (s.reads_before) tile.apply(t, write_do);
    });
  });
}

void sweep_again(State& state, Readout& dq, Readout& da, const LowRank& y) {
  state.mean_squares = unset(state.growth.tokens(), state.now.value.cols());
  Tile::for_each(state, [&](Tile& tile) {
    ReadAlongValues read_da{{tile}, da};
    forward_steps_for(tile, dq, read_da, y, [](int64_t /*t*/) {}, FindMeanSquares{{tile}});
  });
}

}  // namespace attncheck::linear
