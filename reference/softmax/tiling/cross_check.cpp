// Compares a tile of the GPU with the CPU's.
#include <fmt/core.h>

#include "reference/softmax/tiling/offload.hpp"

namespace attncheck::softmax {
namespace {

// Both are shares of an element's bound. The two sides work in fp64, and differ only in the order
// of their sums and in the last bits of exp.
constexpr double kOfValue = 1e-4;
constexpr double kOfBound = 1e-2;

bool is_near(double a, double b, double allowed) {
  return a == b || abs(a - b) <= allowed || (std::isnan(a) && std::isnan(b));
}

void compare(const char* name, const Sums& cpu, const Sums& gpu, const std::vector<bool>& overflows,
             Range lines) {
  for (int64_t i = 0; i < lines.size(); ++i) {
    for (int64_t c = 0; c < cpu.value.columns(); ++c) {
      const Scalar want = cpu.at(i, c), got = gpu.at(lines.begin + i, c);
      const auto words = [&] {
        return fmt::format(
            "an element of {} is {:.9g} ± {:.4g} on the GPU, and {:.9g} ± {:.4g} on the CPU", name,
            got.value, reach(got), want.value, reach(want));
      };
      if (!is_near(want.value, got.value, kOfValue * reach(want))) throw GpuFault(words());
      if (!is_near(reach(want), reach(got), kOfBound * reach(want))) throw OtherBound(words());
    }
  }
  const auto first = overflows.begin() + lines.begin;
  if (cpu.overflows != (std::count(first, first + lines.size(), true) > 0)) {
    throw OtherBound(fmt::format("the GPU and the CPU disagree on whether {} can overflow", name));
  }
}

}  // namespace

void cross_check(Slice& slice, const WholeSlice& found, uint64_t choice) {
  const auto choose = [&](const std::vector<Range>& tiles) { return tiles[choice % tiles.size()]; };
  const Range rows = choose(query_tiles(slice));
  const QueryTile queries = query_tile(slice, rows);
  compare("o", queries.o, found.queries.o, found.o_overflows, rows);
  compare("lse", queries.lse, found.queries.lse, found.lse_overflows, rows);
  if (slice.d_o.value) compare("dq", queries.dq, found.queries.dq, found.dq_overflows, rows);
  if (found.keys.dk.value.rows() == 0) return;
  const Range keys = choose(key_tiles(slice));
  const KeyTile tile = key_tile(slice, keys);
  compare("dk", tile.dk, found.keys.dk, found.dk_overflows, keys);
  compare("dv", tile.dv, found.keys.dv, found.dv_overflows, keys);
}

}  // namespace attncheck::softmax
