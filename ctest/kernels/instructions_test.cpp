// The host bodies of cp.async, ldmatrix and mma: their results, and the accesses that they refuse.
#include <cmath>

#include "ctest/kernels/run_on_host.hpp"

namespace attncheck {
namespace {

alignas(16) constexpr float kSource[8] = {1, 2, 3, 4, 5, 6, 7, 8};

TEST(HostCpAsync, HoldsNanUntilItsGroupIsWaitedFor) {
  const auto kernel = [] {
    auto& shared = shared_memory<float[12]>();
    for (float& x : shared) x = -1;
    cp_async(shared, kSource, 16);
    cp_async_commit();
    cp_async(shared + 4, kSource + 4, 16);
    cp_async_commit();
    cp_async(shared + 8, kSource, 16);
    block_barrier();
    EXPECT_TRUE(std::isnan(shared[0]));
    cp_async_wait<1>();
    EXPECT_EQ(shared[3], 4);
    EXPECT_TRUE(std::isnan(shared[4]));
    cp_async_wait<0>();
    EXPECT_EQ(shared[7], 8);
    EXPECT_TRUE(std::isnan(shared[8])) << "it was never committed";
  };
  EXPECT_EQ(run_on_host({.threads = 1, .shared_bytes = 48}, kernel), "");
}

TEST(HostCpAsync, FillsWithZerosPastTheSourceSize) {
  const auto kernel = [] {
    auto& shared = shared_memory<float[8]>();
    cp_async(shared, kSource, 8);
    cp_async(shared + 4, kSource, 0);
    cp_async_commit();
    cp_async_wait<0>();
    for (int i = 0; i < 8; ++i) EXPECT_EQ(shared[i], i < 2 ? kSource[i] : 0);
  };
  EXPECT_EQ(run_on_host({.threads = 1, .shared_bytes = 32}, kernel), "");
}

TEST(HostAccess, MisalignedOrOutOfRangeIsAnError) {
  const auto error = [](void (*access)(char*)) {
    return run_on_host({.shared_bytes = 64}, [&] { access(shared_memory<char[64]>()); });
  };
  EXPECT_EQ(error([](char* s) { cp_async(s + 48, kSource, 16); }), "");
  EXPECT_TRUE(mentions(error([](char* s) { cp_async(s + 64, kSource, 16); }), "outside shared"));
  EXPECT_TRUE(mentions(error([](char* s) { cp_async(s + 8, kSource, 16); }), "misaligned shared"));
  EXPECT_TRUE(mentions(error([](char* s) { cp_async(s, kSource + 1, 16); }), "misaligned global"));
  EXPECT_TRUE(mentions(error([](char* s) { cp_async(s, kSource, 17); }), "source size"));
  EXPECT_TRUE(mentions(error([](char* s) { ldmatrix(s + 8); }), "ldmatrix: misaligned"));
  EXPECT_TRUE(mentions(error([](char* s) { ldmatrix_trans(s + 64); }), "outside shared"));
  EXPECT_TRUE(mentions(error([](char*) { ldmatrix(kSource); }), "outside shared"));
  EXPECT_TRUE(mentions(error([](char* s) { store_pair(s + 2, 0); }), "misaligned"));
  EXPECT_TRUE(mentions(error([](char*) { shared_memory<char[65]>(); }), "larger than"));
}

template <class T>
class HostMma : public testing::Test {};
using SixteenBitTypes = testing::Types<Half, Bfloat16>;
TYPED_TEST_SUITE(HostMma, SixteenBitTypes);

TYPED_TEST(HostMma, MultipliesWhatLdmatrixLoads) {
  using T = TypeParam;
  const auto a = [](int row, int k) { return static_cast<float>((row * 7 + k * k) % 23 - 11); };
  const auto b = [](int k, int column) { return static_cast<float>((k * 5 + column * 3) % 19); };
  struct Tiles {
    T a[16][16];
    T b[16][16];
  };
  const auto kernel = [&] {
    auto& tiles = shared_memory<Tiles>();
    const int lane = lane_index();
    for (int i = lane; i < 256; i += kWarpSize) {
      tiles.a[i / 16][i % 16] = round_to<T>(a(i / 16, i % 16));
      tiles.b[i / 16][i % 16] = round_to<T>(b(i / 16, i % 16));
    }
    block_barrier();
    const Fragment left = ldmatrix(&tiles.a[lane % 16][lane / 16 * 8]);
    const Fragment right = ldmatrix_trans(&tiles.b[lane % 16][lane / 16 * 8]);
    float c[4] = {0, 1, 2, 3};
    mma<T>(c, left, right.pair[2], right.pair[3]);
    for (int i = 0; i < 4; ++i) {
      auto want = static_cast<float>(i);
      for (int k = 0; k < 16; ++k) {
        want += a(lane / 4 + i / 2 * 8, k) * b(k, 8 + lane % 4 * 2 + i % 2);
      }
      EXPECT_EQ(c[i], want) << "lane " << lane << ", element " << i;
    }
  };
  EXPECT_EQ(run_on_host({.shared_bytes = sizeof(Tiles)}, kernel), "");
}

TYPED_TEST(HostMma, TruncatesItsSum) {
  using T = TypeParam;
  const auto kernel = [] {
    // Each element gains 16 * 7/64 = 1.75, where floats are 2 apart.
    const uint32_t ones = round_to_pair<T>(1, 1);
    const uint32_t small = round_to_pair<T>(7.0F / 64, 7.0F / 64);
    float c[4] = {0x1p24F, -0x1p25F, 0, 0};
    mma<T>(c, {{ones, ones, ones, ones}}, small, small);
    EXPECT_EQ(c[0], 0x1p24F);
    mma<T>(c, {{ones, ones, ones, ones}}, round_to_pair<T>(0x1p-6F, 0), 0);
    EXPECT_EQ(c[1], -0x1p25F + 4);
  };
  EXPECT_EQ(run_on_host({}, kernel), "");
}

}  // namespace
}  // namespace attncheck
