// The order in which a sweep visits the state's elements.
//
// The state's value channels evolve independently. They are cut into panels that stay in the first
// cache over a token's passes. Threads take neighbouring panels, and each follows the one before by
// some tokens, so that sums over the value channels keep one order.
#pragma once

#include <atomic>
#include <memory>

#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

inline constexpr int64_t kWidestPanel = 64;

struct Place {
  int64_t t;
  Range panel;  // of value channels
};

// One pack of key channels in each of N value channels.
template <size_t N>
struct Cells {
  std::array<Pack, N> s;
  std::array<Pack, N> w;
};

class Walk;

// What a token does to the state. Its `visitor<N>(place, j)` is called with each pack of N value
// channels from j on, and then told to `finish`.
class Step {
 public:
  explicit Step(Walk& walk);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  // Before and after all the panels.
  virtual void open(int64_t /*t*/) {}
  virtual void close(int64_t /*t*/) {}
  // Before each.
  void enter(const Place& /*place*/) {}

 protected:
  ~Step() = default;

  State& state_;
  int64_t packs_;  // of key channels
};

// One thread's share of a sweep.
class Walk {
 public:
  // Calls `program` on each thread, which makes its steps and calls `run`.
  static void share_out(State& state, const std::function<void(Walk&)>& program);

  void run(const std::function<void(const Place&)>& token);

  // One pass over a panel, with the steps in this order.
  template <class... Steps>
  [[gnu::noinline, gnu::flatten]] void pass(const Place& place, Steps&... steps) {
    constexpr bool kWrites = (Steps::kWrites || ...);
    (steps.enter(place), ...);
    int64_t j = place.panel.begin;
    for (; j + kBlock <= place.panel.end; j += kBlock) {
      visit<kBlock, kWrites>(j, steps.template visitor<kBlock>(place, j)...);
    }
    for (; j < place.panel.end; ++j) visit<1, kWrites>(j, steps.template visitor<1>(place, j)...);
  }

  [[nodiscard]] bool is_first() const { return columns_.begin == 0; }

  Pack peaks{};  // the largest squares that its steps saw

 private:
  friend Step;
  static constexpr int64_t kBlock = 4;  // of value channels, which share their loads

  Walk(State& state, Range columns, const std::atomic<int64_t>* ahead, std::atomic<int64_t>& done);

  template <size_t N, bool Writes, class... Visitors>
  void visit(int64_t j, Visitors... visitors) {
    Pack* at = &cells_[2 * (j - columns_.begin) * packs_];
    for (int64_t i = 0, packs = packs_; i < packs; ++i, at += 2 * N) {
      Cells<N> x;
      unrolled<N>([&](size_t n) {
        x.s[n] = at[2 * n];
        x.w[n] = at[2 * n + 1];
      });
      (visitors(i, x), ...);
      unrolled<Writes ? N : 0>([&](size_t n) {
        at[2 * n] = x.s[n];
        at[2 * n + 1] = x.w[n];
      });
    }
    (visitors.finish(), ...);
  }

  // Where `visit` finds an element's value. Its variance is the next pack.
  [[nodiscard]] int64_t position(int64_t j, int64_t i) const;

  State& state_;
  Range columns_;
  int64_t packs_;
  const std::atomic<int64_t>* ahead_;  // the tokens that the thread before is done with
  std::atomic<int64_t>& done_;
  std::unique_ptr<Pack[]> cells_;
  std::vector<Step*> steps_;
};

}  // namespace attncheck::linear
