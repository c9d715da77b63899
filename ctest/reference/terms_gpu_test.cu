// The error terms of softmax and cosine attention give in device code what they give on the host.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <memory>
#include <random>
#include <vector>

#include "reference/cosine/bounds.hpp"
#include "reference/softmax/bounds/long_sums.hpp"
#include "reference/softmax/bounds/options.hpp"
#include "reference/softmax/bounds/ties.hpp"

namespace attncheck::softmax {
namespace {

constexpr int kSamples = 256;
constexpr int kMostResults = 160;
// The device has its own exp and tanh, and fuses multiply-adds. Some terms subtract close numbers.
constexpr double kTolerance = 1e-9;

// The arguments of all the terms, and their results in the order of the calls.
struct Sample {
  Numerics numerics;
  Scalar x;
  Scalar y;
  Scalar p;  // a weight
  QueryState<double> query;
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

__host__ __device__ void call_dot_products(Sample& s) {
  const Format& work = s.numerics.work;
  s.add(DotProduct(s.count, s.scale, s.numerics.step)(s.x.value, s.positive, s.count));
  s.add(cast_operands(s.x, s.positive, variance_of(work), s.count));
  s.add(half_sums(s.x, s.positive, s.count, work));
  s.add(stored_scores(s.x, s.scale, work));
  s.add(tf32_operands(s.x));
  const QuantisedElement element = q8_query(s.x.value, s.positive / 127, s.scale);
  s.add({element.error, element.tie, element.step_error});
}

__host__ __device__ void call_weights(Sample& s) {
  const Scalar error = ExponentError(s.numerics)(s.x, s.query.top);
  s.add(error);
  s.add(counted_reach(s.x.value, s.query.top, error));
  s.add(linear_weight(s.p.value, error, bend_of(reach(error))));
  s.add(top_weight_error(wide_weight_error(-s.positive, reach(error), 0.5), s.p.value));
  s.add(
      fixed_shift(s.p, underflow_step(s.numerics.work) * underflow_factor(16, s.query.lse.value)));
  const Scalar denominator = denominator_error(s.query, s.x.variance, s.p, s.numerics);
  s.add(denominator);
  s.add(lse_of(s.query, denominator));
  s.add(stalled_denominator(s.query));
}

__host__ __device__ void call_ties_and_long_sums(Sample& s) {
  const Format& work = s.numerics.work;
  s.add(double(bin_of(s.x.value, work)));
  s.add(LineRounding(work, variance_of(work), 100 * s.positive)(s.p, size_of(s.p), s.count));
  s.add(tied_variance(s.x, s.count, variance_of(work), 40.0));
  s.add(systematic_of_term(s.x.value, s.x.systematic, s.count, s.numerics.step));
  s.add(long_sum(s.x, s.positive, s.count, variance_of(work), s.numerics));
  s.add(partials(s.x, s.positive, 0, work));
  s.add(partials(s.x, s.positive, s.count, work));
  s.add(rounded_running_sum(s.x, s.positive, s.p.value, s.count, work));
}

__host__ __device__ void call_backward(Sample& s) {
  s.add(recomputed_weight(s.x, s.query, ExponentError(s.numerics), true));
  DeltaErrors<double> errors;
  errors.add_key(s.p, s.count, s.x);
  errors.add_channel(s.x, s.y, s.count, s.scale);
  s.add(delta_of(s.query, errors, s.count, s.numerics.step));
  s.add(score_gradient(s.p, s.x, s.query.delta, s.scale, true));
  const Format format = score_gradient_format(s.numerics.work, s.scale, 0.25);
  s.add(format.min_normal);
  s.add(format.max);
  s.add(query_gradient(s.x, delta_shift(s.query, s.scale), s.query));
  s.add(key_gradient(s.x, s.query.common_error()));
}

__host__ __device__ void call_options(Sample& s) {
  const Format& work = s.numerics.work;
  const Capped<double> capped = softcap(s.x, 1 + s.positive, s.numerics);
  s.add(capped.score);
  s.add(capped.slope);
  s.add(through_softcap(s.y, capped.slope, s.p.value, s.query.delta, s.scale));
  s.add(alibi(s.x, s.positive, s.count, 7, s.numerics));
  s.add(bias(s.x, s.y.value, variance_of(work), s.numerics));
  s.add(sink(s.y.value, variance_of(work)));
  s.add(Dropout(4.0 / 3, 1.3359375, work)(s.p, s.count > 20 ? 1.0 : 0.0));
  s.add(parameter_gradient(s.p, s.x, s.query, work));
  s.add(parameter_sum_error(s.x, s.count));
}

__host__ __device__ void call_cosine(Sample& s) {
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

__host__ __device__ void call_every_term(Sample& s) {
  call_dot_products(s);
  call_weights(s);
  call_ties_and_long_sums(s);
  call_backward(s);
  call_options(s);
  call_cosine(s);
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
    for (const auto flag : {&Roundings::weights, &Roundings::partials, &Roundings::polynomial_exp,
                            &Roundings::approximate_tanh, &Roundings::rounded_sum,
                            &Roundings::scores, &Roundings::half_sums, &Roundings::tf32_operands}) {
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
    s.query = {.lse = uncertain(3, 4),
               .delta = uncertain(-1, 1),
               .top = 2,
               .log_sum = between(1, 2),
               .bend = between(1, 1.3),
               .wide = double(random() % 2),
               .terms = s.count,
               .sink = uncertain(0, 1)};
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
