// A tile of the state, and the loop that takes each of its elements through a token's steps.
//
// The state's value channels evolve independently, so a tile is a range of them, with all their
// key channels. Each tile follows the one before it by some tokens, and goes on with that tile's
// sums over the value channels. So those sums keep one order on any number of threads.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "reference/linear/scan/pack.hpp"
#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

// A pack of key channels in one value channel of the state.
using Cell = Uncertain<Pack>;

class Tile {
 public:
  // Cuts the state into tiles, calls `sweep` on each, and then sets the state's `largest`.
  static void for_each(State& state, const std::function<void(Tile&)>& sweep);

  // Calls body(t) for each token, in the direction of the sweep.
  void for_tokens(const std::function<void(int64_t)>& body);

  // Applies those steps of steps.hpp to each cell in turn, while it is in registers.
  template <class... Steps>
  [[gnu::noinline, gnu::flatten]] void apply(int64_t t, Steps&... steps) {
    (steps.before(t), ...);
    Cell* cells = cells_.data();
    for (int64_t i = 0; i < state.now.value.cols(); i += kLanes, cells += channels.size()) {
      visit(cells, steps.visitor(t, i)...);
    }
    (steps.after(t), ...);
  }

  State& state;
  const Range channels;      // its value channels
  Pack peak = Pack::Zero();  // the largest S² so far

 private:
  Tile(State& whole, Range own, const std::atomic<int64_t>* ahead, std::atomic<int64_t>& done)
      : state(whole), channels(own), ahead_(ahead), done_(done) {}

  template <class... Visitors>
  void visit(Cell* cells, Visitors... visitors) {
    for (int64_t j = 0, width = channels.size(); j < width; ++j) {
      Cell x = cells[j];
      (visitors(j, x), ...);
      cells[j] = x;
    }
    const auto finish = [](auto& visitor) {
      if constexpr (requires { visitor.finish(); }) visitor.finish();
    };
    (finish(visitors), ...);
  }

  const std::atomic<int64_t>* ahead_;  // how many tokens the tile before has finished, if any
  std::atomic<int64_t>& done_;
  std::vector<Cell> cells_;  // [pack of key channels, value channel]
};

}  // namespace attncheck::linear
