// The host executor's schedules expose races and repeat, and it refuses what a GPU would.
#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "ctest/kernels/run_on_host.hpp"

namespace attncheck {
namespace {

constexpr uint64_t kSeeds = 32;

// What warp 1 reads of a value that warp 0 writes, after a first barrier.
float handed_over(bool with_barrier, uint64_t schedule) {
  float seen = 0;
  const auto kernel = [&] {
    auto& slot = shared_memory<float>();
    block_barrier();
    if (thread_index() == 0) slot = 7;
    if (with_barrier) block_barrier();
    if (thread_index() == kWarpSize) seen = slot;
  };
  EXPECT_EQ(run_on_host({.threads = 64, .shared_bytes = 4}, kernel, schedule), "");
  return seen;
}

TEST(HostScheduler, MissingBarrierShowsUnderSomeSeedsAndRepeats) {
  uint64_t shown = 0;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    EXPECT_EQ(handed_over(true, seed), 7);
    const bool raced = std::isnan(handed_over(false, seed));
    EXPECT_EQ(std::isnan(handed_over(false, seed)), raced);
    shown += raced;
  }
  EXPECT_GT(shown, 0);
  EXPECT_LT(shown, kSeeds);
}

TEST(HostScheduler, WarpOrderIsRedrawnAtEachBarrier) {
  std::vector<int> order;
  const auto kernel = [&] {
    for (int phase = 0; phase < 32; ++phase) {
      if (lane_index() == 0) order.push_back(warp_index());
      block_barrier();
    }
  };
  ASSERT_EQ(run_on_host({.threads = 128}, kernel), "");
  std::set<int> leaders;
  for (size_t i = 0; i < order.size(); i += 4) leaders.insert(order[i]);
  EXPECT_EQ(leaders.size(), 4);
}

TEST(HostScheduler, OrderOfAtomicsAcrossBlocksFollowsTheSeed) {
  const auto total = [](uint64_t schedule) {
    const float terms[] = {1e9F, 1, -1e9F};
    float sum = 0;
    const auto kernel = [&] { atomic_add(&sum, terms[block_index().x]); };
    EXPECT_EQ(run_on_host({.grid = {3}, .threads = 1}, kernel, schedule), "");
    return sum;
  };
  std::set<float> totals;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    EXPECT_EQ(total(seed), total(seed));
    totals.insert(total(seed));
  }
  EXPECT_EQ(totals, (std::set<float>{0, 1}));
}

TEST(HostScheduler, EveryThreadOfEveryBlockRunsOnce) {
  std::vector<int> visits(4 * 3 * 2 * 70);
  const auto kernel = [&] {
    const auto [x, y, z] = block_index();
    ++visits.at(((x * 3 + y) * 2 + z) * 70 + thread_index());
  };
  ASSERT_EQ(run_on_host({.grid = {4, 3, 2}, .threads = 70}, kernel), "");
  EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), std::ssize(visits));
}

TEST(HostScheduler, SharedMemoryStartsAsNanInEveryBlock) {
  int nans = 0;
  const auto kernel = [&] {
    float& slot = shared_memory<float[32]>()[thread_index()];
    const auto low = static_cast<uint16_t>(host::bits_of(slot));
    nans +=
        std::isnan(slot) && std::isnan(to_float(Half{low})) && std::isnan(to_float(Bfloat16{low}));
    slot = 0;
  };
  ASSERT_EQ(run_on_host({.grid = {3}, .shared_bytes = 128}, kernel), "");
  EXPECT_EQ(nans, 3 * 32);
}

TEST(HostScheduler, BarrierThatAWarpSkipsIsAnError) {
  const auto kernel = [] {
    if (warp_index() == 0) block_barrier();
  };
  EXPECT_EQ(run_on_host({.threads = 64}, kernel),
            "divergent barrier: thread 0 reached a block barrier but thread 32 reached the end of "
            "the kernel (block 0, 0, 0)");
}

TEST(HostScheduler, BarrierOrShuffleThatALaneSkipsIsAnError) {
  for (int absent : {0, 13, 31}) {
    const auto barrier = [&] {
      if (lane_index() != absent) block_barrier();
    };
    const auto shuffle = [&] {
      if (lane_index() != absent) shuffle_xor(0, 1);
    };
    EXPECT_TRUE(mentions(run_on_host({}, barrier), "divergent warp"));
    EXPECT_TRUE(mentions(run_on_host({}, shuffle), "divergent warp"));
  }
  EXPECT_TRUE(mentions(run_on_host({.threads = 40}, [] { shuffle_xor(0, 1); }), "partial warp"));
}

TEST(HostScheduler, LaunchAfterAnErrorStartsAfresh) {
  int past_the_barrier = 0;
  const auto broken = [&] {
    if (warp_index() == 0) return;
    block_barrier();
    ++past_the_barrier;
  };
  ASSERT_NE(run_on_host({.threads = 64}, broken), "");
  EXPECT_EQ(handed_over(true, 0), 7);
  EXPECT_EQ(past_the_barrier, 0);
}

TEST(HostScheduler, LaunchLimitsAreThoseOfAnRtx3090) {
  const auto error = [](const LaunchShape& shape) { return run_on_host(shape, [] {}); };
  EXPECT_EQ(error({.threads = 1024, .shared_bytes = 99 * 1024}), "");
  EXPECT_EQ(error({.grid = {65536, 1, 1}, .threads = 1}), "");
  EXPECT_EQ(error({.grid = {1, 65535, 1}, .threads = 1}), "");
  EXPECT_TRUE(mentions(error({.shared_bytes = 99 * 1024 + 1}), "99 KB"));
  EXPECT_TRUE(mentions(error({.threads = 1025}), "1024 threads"));
  EXPECT_TRUE(mentions(error({.threads = 0}), "1024 threads"));
  EXPECT_TRUE(mentions(error({.grid = {int64_t{1} << 31}}), "2^31"));
  EXPECT_TRUE(mentions(error({.grid = {1, 65536, 1}}), "65535"));
  EXPECT_TRUE(mentions(error({.grid = {1, 1, 65536}}), "65535"));
  EXPECT_TRUE(mentions(error({.grid = {0}}), "empty"));
}

TEST(HostScheduler, QueueKeepsItsFirstError) {
  int runs = 0;
  const auto kernel = +[](int* count) { ++*count; };
  Queue queue;
  launch(queue, kernel, {.grid = {0}}, &runs);
  launch(queue, kernel, {}, &runs);
  EXPECT_NE(queue.error, nullptr);
  EXPECT_EQ(runs, 0);
}

}  // namespace
}  // namespace attncheck
