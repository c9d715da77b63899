// Cuts the state into tiles, and shares them out among threads.
#include "reference/linear/scan/tile.hpp"

#include <algorithm>
#include <cmath>

#include "fixtures/parallel.hpp"

namespace attncheck::linear {
namespace {

constexpr int64_t kTileElements = 16384;  // with their variances, half of a small second cache
constexpr int64_t kChannelGroup = 16;     // tiles are whole groups, so that loops vectorise alike
constexpr int64_t kLead = 32;             // tokens, by which a tile follows the one before
constexpr int64_t kWorkPerThread = 1 << 21;  // elements times tokens

struct alignas(64) Progress {
  std::atomic<int64_t> tokens = 0;
  double peak = 0;
};

void announce(std::atomic<int64_t>& done, int64_t tokens) {
  done = tokens;
  done.notify_one();
}

void await(const std::atomic<int64_t>& done, int64_t tokens) {
  for (int64_t seen = done; seen < tokens; seen = done) done.wait(seen);
}

}  // namespace

// parallel_for starts its calls in order, so the tile that one waits for is under way.
void Tile::for_each(State& state, const std::function<void(Tile&)>& sweep) {
  const Matrix& now = state.now.value;
  const int64_t threads = std::clamp<int64_t>(now.size() * state.growth.tokens() / kWorkPerThread,
                                              1, LoopThreads::count());
  const int64_t groups = ceil_div(now.rows(), kChannelGroup);
  const int64_t tiles = std::min(groups, std::max(threads, ceil_div(now.size(), kTileElements)));
  const auto start = [&](int64_t n) {
    return std::min(groups * n / tiles * kChannelGroup, now.rows());
  };
  std::vector<Progress> progress(tiles);
  parallel_for(tiles, int(threads), [&](int64_t n) {
    try {
      Tile tile(state, {start(n), start(n + 1)}, n > 0 ? &progress[n - 1].tokens : nullptr,
                progress[n].tokens);
      sweep(tile);
      progress[n].peak = tile.peak.maxCoeff();
    } catch (...) {
      announce(progress[n].tokens, INT64_MAX);
      throw;
    }
  });
  state.largest = now.abs().maxCoeff();
  for (const Progress& x : progress) state.largest = std::max(state.largest, std::sqrt(x.peak));
}

void Tile::for_tokens(const std::function<void(int64_t)>& body) {
  Estimate& now = state.now;
  const auto for_cells = [&](auto each) {
    Cell* cell = cells_.data();
    for (int64_t i = 0; i < now.value.cols(); i += kLanes) {
      for (int64_t j = channels.begin; j < channels.end; ++j) each(*cell++, j, i);
    }
  };
  cells_.resize(ceil_div(now.value.cols(), kLanes) * channels.size());
  for_cells([&](Cell& cell, int64_t j, int64_t i) {
    cell = load_pack(now, j, i);
    cell.variance += state.precision.operand * cell.value * cell.value;
  });
  for (int64_t done = 1, tokens = state.growth.tokens(); done <= tokens; ++done) {
    if (ahead_ != nullptr) await(*ahead_, done);
    body(state.growth.token_at(done - 1));
    if (done % kLead == 0 || done == tokens) announce(done_, done);
  }
  for_cells([&](const Cell& cell, int64_t j, int64_t i) {
    store_pack(now.value, j, i, cell.value);
    store_pack(now.variance, j, i, cell.variance);
  });
}

}  // namespace attncheck::linear
