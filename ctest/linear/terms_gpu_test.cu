// Calls every error term of the linear family in device code, and holds it to the same on the host.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <random>

#include "reference/linear/bounds/gate_gradient.hpp"
#include "reference/linear/bounds/solve.hpp"
#include "reference/linear/bounds/state.hpp"

namespace attncheck::linear {
namespace {

constexpr int kSamples = 256;

struct Sample {
  Scalar x;
  Scalar y;
  double share;  // between 0 and 1
  double count;  // between 1 and 64
  Precision precision;
};

struct Terms {
  double each[28];
};

ATTNCHECK_HOST_DEVICE Terms every_term(const Sample& sample) {
  const auto [x, y, share, count, p] = sample;
  const Scalar x2{square(x.value), x.variance};
  const Scalar y2{square(y.value), y.variance};
  return {{add(x, y).variance,
           multiply(x, y).value,
           multiply(x, y).variance,
           multiply_by_value(x, y).variance,
           rounded_variance(x, p.operand, p.format.min_normal),
           summed_variance(x.variance, count, x.value, y2.value),
           additions_variance(count, x.value, y2.value),
           function_variance(x, y.value, share, 1),
           score_reach(x),
           highest_log_weight(x2.value, share, y.variance),
           double(can_exceed(x, count)),
           times(decay_factor(share, x.variance, share), y).value,
           times(decay_factor(share, x.variance, share), y).variance,
           times(write_factor(x, count, p), y).variance,
           times(read_factor(x, x2.value, count, p), y).variance,
           written_back_variance(x.variance, y.variance, x.value, share),
           cumulative_gate_noise(count),
           step_error(x.value),
           remembered_noise(x, count),
           retained_in_chunks(share, count),
           chunk_underflows(x2.value, count, 1, y2.value, share, count),
           solve_variance(x.variance, x2.value, y2.value, p),
           corrected_value(x, y, p).value,
           corrected_value(x, y, p).variance,
           solve_overlap(count, 64 * share),
           within_chunk_variance(x.variance, x.value, y2.value, count),
           between_chunks_variance(x2, y2, share, x.variance, {p.operand, p.underflow, count}),
           recurrent_share(count, p)}};
}

struct Batch {
  Sample samples[kSamples];
  Terms terms[kSamples];
};

__global__ void compute(Batch* batch) {
  batch->terms[threadIdx.x] = every_term(batch->samples[threadIdx.x]);
}

void draw_samples(Batch& batch) {
  std::mt19937 random(1);
  const auto unit = [&] { return std::uniform_real_distribution<double>()(random); };
  const auto scalar = [&] {
    const double size = std::exp2(16 * unit() - 8);
    return Scalar{size * (2 * unit() - 1), square(size * unit() / 256)};
  };
  for (Sample& sample : batch.samples) {
    const Precision precision{1e-13, 1e-6 * unit(), 1e-16, 1e-14, 1e-3, kFp16};
    sample = {scalar(), scalar(), unit(), 1 + 63 * unit(), precision};
  }
}

TEST(LinearErrorTerms, AreTheSameOnTheGpuAsOnTheHost) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) GTEST_SKIP() << "no GPU";
  const auto batch = std::make_unique<Batch>();
  draw_samples(*batch);
  Batch* on_gpu = nullptr;
  ASSERT_EQ(cudaMalloc(&on_gpu, sizeof(Batch)), cudaSuccess);
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner(on_gpu, cudaFree);
  ASSERT_EQ(cudaMemcpy(on_gpu, batch.get(), sizeof(Batch), cudaMemcpyHostToDevice), cudaSuccess);
  compute<<<1, kSamples>>>(on_gpu);
  ASSERT_EQ(cudaGetLastError(), cudaSuccess);
  ASSERT_EQ(cudaMemcpy(batch.get(), on_gpu, sizeof(Batch), cudaMemcpyDeviceToHost), cudaSuccess);
  for (int i = 0; i < kSamples; ++i) {
    const Terms want = every_term(batch->samples[i]);
    for (size_t n = 0; n < std::size(want.each); ++n) {
      // The two compilers fuse different multiplications and additions.
      EXPECT_NEAR(batch->terms[i].each[n], want.each[n], 1e-12 * std::abs(want.each[n]))
          << "sample " << i << ", term " << n;
    }
  }
}

}  // namespace
}  // namespace attncheck::linear
