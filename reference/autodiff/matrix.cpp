// Shares blocks of rows out among threads.
#include "reference/autodiff/matrix.hpp"

#include <algorithm>
#include <utility>

#include "fixtures/parallel.hpp"

namespace attncheck::autodiff {
namespace {

constexpr int64_t kBlocksPerThread = 8;  // fewer are not worth a thread

thread_local int loop_threads = 1;

}  // namespace

LoopThreads::LoopThreads(int threads) : before_(std::exchange(loop_threads, threads)) {}
LoopThreads::~LoopThreads() { loop_threads = before_; }
int LoopThreads::count() { return loop_threads; }

Matrix zeros(int64_t rows, int64_t columns) {
  Matrix x(rows, columns);
  for_blocks(rows, columns, [&](Range block) { flat(x, block) = 0; });
  return x;
}

// Each thread takes one stretch of blocks, which its core can prefetch.
void for_many_blocks(int64_t rows, int64_t columns, const std::function<void(Range)>& body) {
  const int64_t height = std::max<int64_t>(kBlockElements / columns, 1);
  const int64_t blocks = ceil_div(rows, height);
  const int64_t threads = std::clamp<int64_t>(blocks / kBlocksPerThread, 1, loop_threads);
  parallel_for(threads, int(threads), [&](int64_t thread) {
    for (int64_t i = blocks * thread / threads; i < blocks * (thread + 1) / threads; ++i) {
      body({i * height, std::min((i + 1) * height, rows)});
    }
  });
}

}  // namespace attncheck::autodiff
