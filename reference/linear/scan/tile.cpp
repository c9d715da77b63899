// Cuts a sweep into panels, and shares it out among threads.
#include "reference/linear/scan/tile.hpp"

#include <algorithm>
#include <cmath>

#include "fixtures/parallel.hpp"

namespace attncheck::linear {
namespace {

constexpr int64_t kPanelElements = 2048;
constexpr int64_t kLead = 32;                // tokens, by which a thread follows the one before
constexpr int64_t kWorkPerThread = 1 << 21;  // elements times tokens

int64_t packs_of(const State& state) { return parts_in(state.now.value.cols(), kLanes); }

int64_t panel_width(const State& state, int64_t block) {
  return std::clamp(kPanelElements / state.now.value.cols() / block * block, block, kWidestPanel);
}

void announce(std::atomic<int64_t>& done, int64_t tokens) {
  done = tokens;
  done.notify_one();
}

void await(const std::atomic<int64_t>& done, int64_t tokens) {
  for (int64_t seen = done; seen < tokens; seen = done) done.wait(seen);
}

struct alignas(64) Progress {
  std::atomic<int64_t> tokens = 0;
  double peak = 0;
};

}  // namespace

Step::Step(Walk& walk) : state_(walk.state_), packs_(walk.packs_) { walk.steps_.push_back(this); }

Walk::Walk(State& state, Range columns, const std::atomic<int64_t>* ahead,
           std::atomic<int64_t>& done)
    : state_(state),
      columns_(columns),
      packs_(packs_of(state)),
      ahead_(ahead),
      done_(done),
      cells_(new Pack[2 * columns.size() * packs_]) {}

int64_t Walk::position(int64_t j, int64_t i) const {
  const int64_t own = j - columns_.begin;
  if (own >= columns_.size() / kBlock * kBlock) return 2 * (own * packs_ + i);
  return 2 * ((own / kBlock * packs_ + i) * kBlock + own % kBlock);
}

// parallel_for starts its calls in order, so the one that a thread waits for is under way.
void Walk::share_out(State& state, const std::function<void(Walk&)>& program) {
  const int64_t dv = state.now.value.rows();
  const int64_t width = panel_width(state, kBlock);
  const int64_t panels = parts_in(dv, width);
  const int64_t threads =
      std::clamp<int64_t>(state.now.value.size() * state.pace.tokens() / kWorkPerThread, 1,
                          std::min<int64_t>(panels, LoopThreads::count()));
  std::vector<Progress> progress(threads);
  parallel_for(threads, int(threads), [&](int64_t i) {
    const Range columns{panels * i / threads * width,
                        std::min(panels * (i + 1) / threads * width, dv)};
    try {
      Walk walk(state, columns, i > 0 ? &progress[i - 1].tokens : nullptr, progress[i].tokens);
      program(walk);
      progress[i].peak = simd::max_of(walk.peaks);
    } catch (...) {
      announce(progress[i].tokens, INT64_MAX);
      throw;
    }
  });
  state.largest = std::max(state.largest, state.now.value.abs().maxCoeff());
  for (const Progress& x : progress) state.largest = std::max(state.largest, std::sqrt(x.peak));
}

void Walk::run(const std::function<void(const Place&)>& token) {
  Estimate& now = state_.now;
  const Pace& pace = state_.pace;
  for (int64_t j = columns_.begin; j < columns_.end; ++j) {
    for (int64_t i = 0; i < packs_; ++i) {
      Pack* cell = &cells_[position(j, i)];
      cell[0] = row_pack(now.value, j, i);
      cell[1] = row_pack(now.variance, j, i) + state_.precision.operand * cell[0] * cell[0];
    }
  }
  const int64_t width = panel_width(state_, kBlock);
  for (int64_t done = 1; done <= pace.tokens(); ++done) {
    const int64_t t = pace.token_at(done - 1);
    if (ahead_ != nullptr) await(*ahead_, done);
    for (Step* step : steps_) step->open(t);
    for (int64_t j = columns_.begin; j < columns_.end; j += width) {
      token({t, {j, std::min(j + width, columns_.end)}});
    }
    for (Step* step : steps_) step->close(t);
    if (done % kLead == 0 || done == pace.tokens()) announce(done_, done);
  }
  for (int64_t j = columns_.begin; j < columns_.end; ++j) {
    for (int64_t i = 0; i < packs_; ++i) {
      const Pack* cell = &cells_[position(j, i)];
      store(row_of(now.value, j), i, now.value.cols(), cell[0]);
      store(row_of(now.variance, j), i, now.value.cols(), cell[1]);
    }
  }
}

}  // namespace attncheck::linear
