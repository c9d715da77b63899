// The steps of a token in each sweep. Those in one pass share their loads and stores.
#include "reference/linear/scan/sweeps.hpp"

#include "reference/linear/scan/low_rank.hpp"
#include "reference/linear/scan/readouts.hpp"

namespace attncheck::linear {
namespace {

// `watch` sees the state before each decay. `fed` reads what the low-rank term writes back, and
// `solve` finishes that.
template <class Out, class Fed, class Watch, class Solve>
void walk_forward(Walk& walk, const State& state, Watch& watch, Reading& output, Reading& feed,
                  const Matrix& carried, Solve solve) {
  const Scan& s = state.s;
  Out out(walk, output);
  Decay decay(walk);
  Write write(walk, state.pairs[0]);
  const auto run = [&](auto step) {
    walk.run([&](const Place& at) {
      if (s.reads_before) walk.pass(at, out);
      step(at);
    });
  };
  const auto last_pass = [&](const Place& at, auto&... steps) {
    s.reads_before ? walk.pass(at, steps...) : walk.pass(at, steps..., out);
  };
  if (!s.a) return run([&](const Place& at) { last_pass(at, watch, decay, write); });

  Fed fed(walk, feed);
  Leak leak(walk, state.pairs.back().k->value, carried);
  if (s.is_delta()) {
    return run([&](const Place& at) {
      walk.pass(at, watch, decay, fed);
      solve(at, fed);
      last_pass(at, write, leak);
    });
  }
  Write write_back(walk, state.pairs[1]);
  run([&](const Place& at) {
    walk.pass(at, fed);
    solve(at, fed);
    walk.pass(at, watch, decay, write);
    last_pass(at, write_back, leak);
  });
}

template <class Fed, class... Arguments>
void walk_forward_on(Side output, Arguments&&... arguments) {
  if (output == Side::key) return walk_forward<KeyRead, Fed>(arguments...);
  walk_forward<ValueRead, Fed>(arguments...);
}

void walk_backward(Walk& walk, State& state, Reading& dk, Reading& dv, Reading& db, Feedback& dy) {
  const Scan& s = state.s;
  Write arrive(walk, state.pairs[0]);
  FindPeak peak(walk);
  FindEnergies energies(walk, state.energies);
  Decay decay(walk);
  const auto run = [&](auto step) {
    walk.run([&](const Place& at) {
      step(at);
      if (s.reads_before) walk.pass(at, arrive);
    });
  };
  const auto first_pass = [&](const Place& at, auto&... steps) {
    s.reads_before ? walk.pass(at, steps...) : walk.pass(at, arrive, steps...);
  };
  if (!s.a) {
    ValueRead read_k(walk, dk);
    KeyRead read_v(walk, dv);
    return run([&](const Place& at) { first_pass(at, read_v, read_k, peak, energies, decay); });
  }

  ValueRead read_b(walk, db);
  KeyRead read_y(walk, dy.reading);
  Write write_back(walk, state.pairs[1]);
  Leak leak(walk, s.a->value, dy.carried);
  const auto feed = [&](const Place& at) {
    first_pass(at, read_b, read_y);
    dy.solve(state, at.t, at.panel, read_y.fresh());
  };
  if (s.is_delta()) {
    return run([&](const Place& at) {
      feed(at);
      walk.pass(at, write_back, leak, peak, energies, decay);
    });
  }
  ValueRead read_k(walk, dk);
  KeyRead read_v(walk, dv);
  run([&](const Place& at) {
    feed(at);
    walk.pass(at, read_v);
    walk.pass(at, read_k, peak, energies, decay);
    walk.pass(at, write_back, leak);
  });
}

void make_room_for_energies(State& state) {
  const int64_t d = state.now.value.cols();
  state.energies = {Matrix(state.pace.tokens(), d), Matrix(state.pace.tokens(), d)};
}

}  // namespace

void sweep_forward(State& state, Reading& o, Feedback& y) {
  Walk::share_out(state, [&](Walk& walk) {
    FindPeak peak(walk);
    walk_forward_on<KeyRead>(
        o.side, walk, state, peak, o, y.reading, y.carried,
        [&](const Place& at, const KeyRead& fed) { y.solve(state, at.t, at.panel, fed.fresh()); });
  });
}

void sweep_backward(State& state, Reading& dk, Reading& dv, Reading& db, Feedback& dy) {
  make_room_for_energies(state);
  Walk::share_out(state, [&](Walk& walk) { walk_backward(walk, state, dk, dv, db, dy); });
}

void sweep_again(State& state, Reading& dq, Reading& da, const Feedback& y) {
  make_room_for_energies(state);
  Walk::share_out(state, [&](Walk& walk) {
    FindEnergies energies(walk, state.energies);
    walk_forward_on<ValueRead>(dq.side, walk, state, energies, dq, da, y.carried,
                               [](const Place& /*at*/, const ValueRead& /*fed*/) {});
  });
}

}  // namespace attncheck::linear
