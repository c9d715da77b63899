// The error terms that the GPU reference does not use, those of cosine attention and of a quantised
// query, give in device code what they give on the host.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <memory>
#include <random>
#include <vector>

#include "reference/cosine/bounds.hpp"
#include "reference/softmax/bounds/dot_products.hpp"

namespace attncheck::softmax {
namespace {

constexpr int kSamples = 256;
constexpr int kMostResults = 32;
// The device has its own exp and tanh, and fuses multiply-adds. Some terms subtract close numbers.
constexpr double kTolerance = 1e-9;

// The arguments of all the terms, and their results in the order of the calls.
struct Sample {
  Numerics numerics;
  Scalar x;
  Scalar y;
  Scalar p;  // a weight
  double positive;
  double scale;
  double count;

  int size;
  double results[kMostResults];

  __host__ __device__ void add(double result) {
    if (size < kMostResults) results[size] = result;
    ++size;
  }
  __host__ __device__ void add(const Scalar& result) {
    add(result.value);
    add(result.variance);
    add(result.systematic);
  }
};

__host__ __device__ void call_every_term(Sample& s) {
  const QuantisedElement element = q8_query(s.x.value, s.positive / 127, s.scale);
  s.add({element.error, element.tie, element.step_error});

  const double cast = cosine::unit_variance(s.count, s.numerics);
  cosine::Shares shares;
  shares.add_class(3, s.p.value / 2);
  shares.add_class(int(s.count), s.p.value / 2);
  const Scalar length = cosine::length_error(shares, s.count, cast, s.numerics);
  s.add(length);
  s.add(cosine::stretched_score(s.x, s.y.value, length, length));

  const double y = s.p.value;
  cosine::RadialErrors<double> radial;
  radial.add_partner(s.x, s.count, y, cast, length.systematic);
  radial.add_channel(y, s.y.variance, s.y.systematic);
  radial.add_row(s.y.value, cast, s.x.systematic);
  s.add(cosine::tangent_variance(s.x.variance, s.y.variance, s.p.variance, y, radial));
  cosine::Projection projection(s.y.value, radial, s.count, s.numerics);
  projection.measure(s.x, y);
  s.add(projection(s.x, y));
  s.add(double(projection.overflows()));
  s.add(
      double(cosine::has_no_direction(cosine::kLeastNorm * s.positive, s.count, s.numerics.work)));
  s.add(cosine::division_error(s.x.value, s.positive, s.count, s.numerics));
}

__global__ void call_on_device(Sample* samples) { call_every_term(samples[blockIdx.x]); }

std::vector<Sample> draw_samples() {
  std::mt19937 random(1);
  const auto between = [&](double least, double most) {
    return std::uniform_real_distribution<double>(least, most)(random);
  };
  const auto uncertain = [&](double least, double most) {
    return Scalar{between(least, most), between(1e-6, 1e-4), between(1e-3, 1e-2)};
  };
  std::vector<Sample> samples(kSamples);
  for (Sample& s : samples) {
    for (const auto flag : {&Roundings::weights, &Roundings::partials, &Roundings::scores}) {
      s.numerics.*flag = random() % 2 == 0;
    }
    s.numerics.work = std::array{kFp32, kFp16, kBf16}[random() % 3];
    s.numerics.step = 2 * kEpsilon;
    s.x = uncertain(-2, 2);
    s.y = uncertain(-2, 2);
    s.p = uncertain(0, 1);
    s.positive = between(0.1, 3);
    s.scale = between(-2, 2);
    s.count = double(1 + random() % 100);
  }
  return samples;
}

TEST(SoftmaxTerms, GiveOnTheDeviceWhatTheyGiveOnTheHost) {
  const std::vector<Sample> drawn = draw_samples();
  std::vector<Sample> host = drawn;
  for (Sample& s : host) {
    call_every_term(s);
    ASSERT_LE(s.size, kMostResults);
    for (int n = 0; n < s.size; ++n) ASSERT_TRUE(std::isfinite(s.results[n])) << "result " << n;
  }
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) GTEST_SKIP() << "no GPU";

  constexpr size_t kBytes = kSamples * sizeof(Sample);
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, kBytes), cudaSuccess);
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner(memory, cudaFree);
  ASSERT_EQ(cudaMemcpy(memory, drawn.data(), kBytes, cudaMemcpyHostToDevice), cudaSuccess);
  call_on_device<<<kSamples, 1>>>(static_cast<Sample*>(memory));
  ASSERT_EQ(cudaGetLastError(), cudaSuccess);
  std::vector<Sample> device(kSamples);
  ASSERT_EQ(cudaMemcpy(device.data(), memory, kBytes, cudaMemcpyDeviceToHost), cudaSuccess);

  for (int i = 0; i < kSamples; ++i) {
    ASSERT_EQ(device[i].size, host[i].size);
    for (int n = 0; n < host[i].size; ++n) {
      const double want = host[i].results[n];
      ASSERT_NEAR(device[i].results[n], want, kTolerance * std::abs(want))
          << "result " << n << " of sample " << i;
    }
  }
}

}  // namespace
}  // namespace attncheck::softmax
