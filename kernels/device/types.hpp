// What kernels and the host executor both speak of: launch shapes and matrix fragments.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attncheck {

inline constexpr int kWarpSize = 32;
inline constexpr size_t kMaxSharedBytes = 99 * 1024;  // An RTX 3090's, the least since sm_80.

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
};

struct LaunchShape {
  Grid grid;
  int threads = kWarpSize;
  size_t shared_bytes = 0;
};

// NULL when an RTX 3090 takes this launch, else the limit that it breaks.
inline const char* broken_limit(const LaunchShape& shape) {
  const Grid& grid = shape.grid;
  if (grid.x < 1 || grid.y < 1 || grid.z < 1) return "invalid launch: the grid is empty";
  if (grid.x > INT32_MAX) return "invalid launch: grid x is above 2^31 - 1";
  if (grid.y > 65535 || grid.z > 65535) return "invalid launch: grid y or z is above 65535";
  if (shape.threads < 1 || shape.threads > 1024) {
    return "invalid launch: a block has 1 to 1024 threads";
  }
  if (shape.shared_bytes > kMaxSharedBytes) {
    return "invalid launch: more than 99 KB of shared memory";
  }
  return nullptr;
}

// One lane's share of four 8x8 matrices of 16-bit elements. Of matrix m, lane l holds row l / 4,
// columns 2 (l % 4) and 2 (l % 4) + 1, in the low and the high half of pair[m].
struct Fragment {
  uint32_t pair[4];
};

}  // namespace attncheck
