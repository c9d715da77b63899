// The order in which a persistent grid takes its tasks, each of which is 128 queries of one head.
#pragma once

#include "kernels/hopper/tma.hpp"
#include "kernels/softmax/problem.hpp"

namespace attncheck::hopper {

inline constexpr int64_t kSectionBytes = 16 << 20;  // of K and V: they stay in the L2 cache

struct alignas(16) Task {
  Corner queries;
  int key_tiles;  // 0: no task is left
};

// Heads come in sections. Within one, the last queries come first, since under a causal mask they
// take longest, and so the grid ends on short tasks.
struct Schedule {
  uint32_t* claimed;  // how many tasks were taken after each block's first
  uint32_t tasks;
  uint32_t heads;  // of all sequences
  uint32_t hq;
  uint32_t query_tiles;
  uint32_t section_heads;

  ATTNCHECK_DEVICE uint32_t claim() const { return gridDim.x + atomicAdd(claimed, 1); }

  ATTNCHECK_DEVICE Task task(uint32_t index, const Mask& mask) const {
    if (index >= tasks) return {};
    const uint32_t first_head = index / (section_heads * query_tiles) * section_heads;
    const uint32_t width = smaller(section_heads, heads - first_head);
    const uint32_t within = index - first_head * query_tiles;
    const uint32_t head = first_head + within % width;
    const auto token = static_cast<int>(query_tiles - 1 - within / width) * kTileRows;
    const auto keys = static_cast<int>(mask.key_end(token + kTileRows - 1));
    // Queries that see no key get one tile, all of it hidden.
    return {.queries = {static_cast<int>(head / hq), token, static_cast<int>(head % hq)},
            .key_tiles = larger(1, (keys + kTileRows - 1) / kTileRows)};
  }
};

inline int64_t task_count(const Problem& p) {
  return p.batch * p.hq * ceil_div(p.mask.tq, kTileRows);
}

inline Schedule plan_schedule(const Problem& p, void* workspace) {
  const int64_t head_bytes = 2 * larger<int64_t>(1, p.mask.tk) * (p.head_dim + p.value_dim);
  const int64_t section_heads = larger<int64_t>(1, kSectionBytes / head_bytes) * p.group;
  return {.claimed = static_cast<uint32_t*>(workspace),
          .tasks = static_cast<uint32_t>(task_count(p)),
          .heads = static_cast<uint32_t>(p.batch * p.hq),
          .hq = static_cast<uint32_t>(p.hq),
          .query_tiles = static_cast<uint32_t>(ceil_div(p.mask.tq, kTileRows)),
          .section_heads = static_cast<uint32_t>(smaller(section_heads, p.batch * p.hq))};
}

}  // namespace attncheck::hopper
