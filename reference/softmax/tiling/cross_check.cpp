// Decides on the CPU whether to believe what the GPU found.
#include <fmt/core.h>

#include "reference/softmax/tiling/offload.hpp"

namespace attncheck::softmax {
namespace {

// The two sides work in fp64, and differ only in the order of their sums and in the last bits of
// exp. All but the last are shares of an element's bound.
constexpr double kOfValue = 1e-4;
constexpr double kOfBound = 1e-2;
constexpr double kOfBoundByChance = 1;
constexpr double kOfCoherence = 0.05;

class Differences {
 public:
  void compare(const char* name, const Scalar& cpu, const Scalar& gpu) {
    const double of_bound = kReach * abs(sqrt(cpu.variance) - sqrt(gpu.variance)) +
                            abs(cpu.systematic - gpu.systematic);
    const bool same_value =
        cpu.value == gpu.value || abs(cpu.value - gpu.value) <= kOfValue * reach(cpu);
    if (same_value && of_bound <= kOfBound * reach(cpu)) return;
    other_bound_ = fmt::format(
        "an element of {} is {:.9g} ± {:.4g} on the GPU, and {:.9g} ± {:.4g} on the CPU", name,
        gpu.value, reach(gpu), cpu.value, reach(cpu));
    if (!same_value || of_bound > kOfBoundByChance * reach(cpu)) throw GpuFault(other_bound_);
  }

  // `cpu` holds those lines of `gpu`.
  void compare(const char* name, const Sums& cpu, const Sums& gpu, Range lines) {
    for (int64_t i = 0; i < lines.size(); ++i) {
      for (int64_t c = 0; c < cpu.value.columns(); ++c) {
        compare(name, cpu.at(i, c), gpu.at(lines.begin + i, c));
      }
      if (cpu.overflows ||
          !(abs(cpu.coherence[i] - gpu.coherence[lines.begin + i]) <= kOfCoherence)) {
        other_bound_ = fmt::format("the GPU and the CPU bound a row of {} differently", name);
      }
    }
  }

  void require_none() const {
    if (!other_bound_.empty()) throw OtherBound(other_bound_);
  }

 private:
  std::string other_bound_;
};

bool has_bounds(const Sums& sums) {
  for (int64_t i = 0; i < sums.value.rows(); ++i) {
    // The LSE of a row without keys is −∞.
    if (!(sums.value.row(i) < kInfinity).all() || !sums.variance.row(i).allFinite() ||
        !sums.systematic.row(i).allFinite() || !std::isfinite(sums.coherence[i]))
      return false;
  }
  return !sums.overflows;
}

}  // namespace

bool is_bounded(const WholeSlice& x) {
  const auto finite = [](const Scalar& term) { return std::isfinite(size_of(term)); };
  return !x.queries.delta_overflows && std::ranges::all_of(x.queries.dsinks, finite) &&
         std::ranges::all_of(
             std::array{&x.queries.o, &x.queries.lse, &x.queries.dq, &x.keys.dk, &x.keys.dv},
             [](const Sums* sums) { return has_bounds(*sums); });
}

void cross_check(Slice& slice, const WholeSlice& found, uint64_t choice) {
  const auto choose = [&](const std::vector<Range>& tiles) { return tiles[choice % tiles.size()]; };
  Differences differences;
  const Range rows = choose(query_tiles(slice));
  const QueryTile queries = query_tile(slice, rows);
  differences.compare("o", queries.o, found.queries.o, rows);
  differences.compare("lse", queries.lse, found.queries.lse, rows);
  if (slice.d_o.value) differences.compare("dq", queries.dq, found.queries.dq, rows);
  for (int64_t i = 0; i < rows.size() && std::ssize(queries.dsinks) == rows.size(); ++i) {
    differences.compare("dsinks", queries.dsinks[i], found.queries.dsinks[rows.begin + i]);
  }
  if (found.keys.dk.value.rows() > 0) {
    const Range keys = choose(key_tiles(slice));
    const KeyTile tile = key_tile(slice, keys);
    differences.compare("dk", tile.dk, found.keys.dk, keys);
    differences.compare("dv", tile.dv, found.keys.dv, keys);
  }
  differences.require_none();
}

}  // namespace attncheck::softmax
