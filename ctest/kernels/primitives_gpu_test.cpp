// Holds each primitive's PTX body against its host body, on the same inputs.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <memory>
#include <random>

#include "ctest/kernels/probe.hpp"

#ifdef ATTNCHECK_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

namespace attncheck {
namespace {

using Output = Probe::Output;

void fill_inputs(Probe& probe) {
  std::mt19937 random(1);
  for (Probe::Input& in : probe.in) {
    for (uint32_t& word : in.words) word = random();
    for (float& x : in.any) {
      uint32_t bits = random();
      if (random() % 2 == 0) bits = (bits & 0x807fffff) | ((100 + random() % 45) << 23);  // fp16's
      if (random() % 2 == 0) bits &= ~0U << (12 + random() % 4);
      x = std::bit_cast<float>(bits);
    }
    for (float& x : in.integers) x = static_cast<float>(random() % 33) - 16;
    for (float& x : in.reals) x = static_cast<float>(random()) * 0x1p-31F - 1;
  }
}

#ifdef ATTNCHECK_HAVE_CUDA
bool have_gpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

void run_on_gpu(Probe& probe) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, sizeof probe), cudaSuccess);
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner(memory, cudaFree);
  ASSERT_EQ(cudaMemcpy(memory, &probe, sizeof probe, cudaMemcpyHostToDevice), cudaSuccess);
  ASSERT_STREQ(on_cuda::run_probe(static_cast<Probe*>(memory)), nullptr);
  ASSERT_EQ(cudaMemcpy(&probe, memory, sizeof probe, cudaMemcpyDeviceToHost), cudaSuccess);
}
#else
bool have_gpu() { return false; }
void run_on_gpu(Probe& /*probe*/) { FAIL() << "built without CUDA"; }
#endif

class Primitives : public testing::Test {
 protected:
  void SetUp() override {
    fill_inputs(*host);
    *gpu = *host;
    ASSERT_STREQ(on_host::run_probe(host.get()), nullptr);
    if (!have_gpu()) GTEST_SKIP() << "no GPU";
    run_on_gpu(*gpu);
  }

  // Equal, or both NaN, or within absolute + relative |host|.
  template <class T>
  static bool agree(const T& on_gpu, const T& on_cpu, double absolute, double relative) {
    if constexpr (std::is_array_v<T>) {
      for (size_t i = 0; i < std::extent_v<T>; ++i) {
        if (!agree(on_gpu[i], on_cpu[i], absolute, relative)) return false;
      }
      return true;
    } else {
      const double a = on_gpu;
      const double b = on_cpu;
      return a == b || (std::isnan(a) && std::isnan(b)) ||
             std::abs(a - b) <= absolute + relative * std::abs(b);
    }
  }

  template <class T>
  void expect_agreement(T Output::* field, double absolute = 0, double relative = 0) const {
    for (int i = 0; i < Probe::kSize; ++i) {
      ASSERT_TRUE(agree(gpu->out[i].*field, host->out[i].*field, absolute, relative))
          << "thread " << i << ": GPU " << testing::PrintToString(gpu->out[i].*field) << ", host "
          << testing::PrintToString(host->out[i].*field);
    }
  }

  std::unique_ptr<Probe> host = std::make_unique<Probe>();
  std::unique_ptr<Probe> gpu = std::make_unique<Probe>();
};

TEST_F(Primitives, Indices) { expect_agreement(&Output::indices); }
TEST_F(Primitives, StoreAndBarrier) { expect_agreement(&Output::neighbour); }
TEST_F(Primitives, WarpBarrierAndAnchor) { expect_agreement(&Output::neighbour_in_warp); }
TEST_F(Primitives, Shuffle) { expect_agreement(&Output::shuffled); }
TEST_F(Primitives, Widening) { expect_agreement(&Output::widened); }
TEST_F(Primitives, Rounding) { expect_agreement(&Output::rounded); }
TEST_F(Primitives, FusedAndUnfusedProducts) { expect_agreement(&Output::arithmetic); }
TEST_F(Primitives, PowerOfTwo) { expect_agreement(&Output::power, 0x1p-148, 3 * 0x1p-23); }
TEST_F(Primitives, FlushedPowerOfTwo) { expect_agreement(&Output::flushed_power, 0, 3 * 0x1p-23); }
TEST_F(Primitives, Maximum) { expect_agreement(&Output::maximum); }
TEST_F(Primitives, NaturalLog) { expect_agreement(&Output::log, 0, 2 * 0x1p-23); }
TEST_F(Primitives, CpAsync) { expect_agreement(&Output::copied); }
TEST_F(Primitives, Ldmatrix) { expect_agreement(&Output::matrices); }
TEST_F(Primitives, MmaOfIntegers) { expect_agreement(&Output::exact_mma); }

// A tensor core also truncates each of the 17 addends, which are at most 1 here.
TEST_F(Primitives, MmaOfReals) { expect_agreement(&Output::real_mma, 17 * 0x1p-23, 0x1p-22); }

TEST_F(Primitives, AtomicAdd) {
  EXPECT_EQ(gpu->totals[0], host->totals[0]);
  EXPECT_EQ(gpu->totals[1], host->totals[1]) << "subnormals";
  for (int i = 0; i < 4; ++i) EXPECT_EQ(gpu->four_totals[i], host->four_totals[i]) << i;
}

}  // namespace
}  // namespace attncheck
