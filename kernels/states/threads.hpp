// Launches one thread for each of a number of independent items.
#pragma once

#include "kernels/attncheck_kernel.h"
#include "kernels/device/arithmetic.hpp"
#include "kernels/device/launch.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace states {

inline constexpr int kThreads = 64;

// It may lie past the last.
ATTNCHECK_DEVICE int64_t assigned_item() { return block_index().x * kThreads + thread_index(); }

// NULL, or the error.
template <class Params>
const char* launch_items(const attncheck_call* call, void (*kernel)(Params), int64_t items,
                         const Params& params) {
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  if (items > 0) {
    launch(queue, kernel, {.grid = {ceil_div(items, kThreads)}, .threads = kThreads}, params);
  }
  return queue.error;
}

}  // namespace states
}  // namespace attncheck::inline ATTNCHECK_TARGET
