// With the reference on a GPU, here the host executor, the CPU keeps the last word.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/inputs.hpp"
#include "properties/judge/reference_device.hpp"
#include "reference/softmax/gpu/batch.hpp"

namespace attncheck::test {
namespace {

using softmax::gpu::Batch;
using testing::HasSubstr;
using testing::Not;

// Changes each batch on its way.
struct Faulty : Gpu {
  explicit Faulty(void (*change)(Batch&)) : change(change) {
    least_pairs = least_pairs_of_head = 0;
  }
  [[nodiscard]] std::span<std::byte> memory() const override { return real->memory(); }
  void copy(void* to, const void* from, size_t count) override { real->copy(to, from, count); }
  void start(const Batch& batch) override {
    Batch changed = batch;
    change(changed);
    real->start(changed);
    ++batches;
  }

  std::unique_ptr<Gpu> real = open_gpu();
  void (*change)(Batch&);
  int batches = 0;
};

struct Device : testing::Test {
  const Case c = parse_case("softmax_attention tq=9 d=8 dtype=fp32");
  const Arrays inputs = make_inputs(c);
  const Numerics numerics = numerics_for(c, "default");
  const Expectations right = operator_of(c).evaluate(c, inputs, numerics, 1);

  // In how many of ten cases the GPU is tried. None may get a result from it.
  int tries_with(void (*change)(Batch&)) {
    auto gpu = std::make_unique<Faulty>(change);
    const int& batches = gpu->batches;
    ReferenceDevice device(std::move(gpu));
    for (int i = 0; i < 10; ++i) {
      const Expectations got = device.evaluate(c, inputs, numerics, 1);
      EXPECT_FALSE(got.at("dk").from_gpu);
      EXPECT_EQ(got.at("dk").sigma.values, right.at("dk").sigma.values);
    }
    return batches / 2;  // along the queries and along the keys
  }
};

TEST_F(Device, GivesUpAGpuAtItsFirstWrongValue) {
  EXPECT_EQ(tries_with([](Batch& x) { x.rules.scale *= 1.001; }), 1);
}

TEST_F(Device, GivesUpAGpuWhoseBoundsKeepDiffering) {
  EXPECT_EQ(tries_with([](Batch& x) { x.rules.weights.digits = 12; }), 3);
  EXPECT_EQ(tries_with([](Batch& x) { x.rules.stored.max = 0; }), 3);
  EXPECT_EQ(tries_with([](Batch& x) { x.rules.score_gradients.digits -= 12 * !x.along_query; }), 3);
}

TEST_F(Device, ReportsOnlyWhatFailsOnTheCpuToo) {
  ReferenceDevice device(open_gpu());
  const auto findings = [&](double error_of_kernel, double error_of_gpu) {
    Outputs outputs{.values = {{"o", right.at("o").value}}, .dtypes = {{"o", DType::fp32}}};
    outputs.values.at("o").values[5] += error_of_kernel;
    Expectations found = device.evaluate(c, inputs, numerics, 1);
    EXPECT_TRUE(found.at("o").from_gpu);
    found.at("o").value.values[5] += error_of_gpu;
    auto expected = std::make_shared<const Expectations>(found);
    return device.judge(c, inputs, outputs, expected, numerics, 1).findings.size();
  };
  EXPECT_EQ(findings(0, 0), 0);
  EXPECT_EQ(findings(1, 0), 1);
  EXPECT_EQ(findings(0, 1), 0);
  EXPECT_FALSE(device.evaluate(c, inputs, numerics, 1).at("o").from_gpu);
}

Ran repro(const std::string& reference, const std::string& kernel) {
  return shell("ATTNCHECK_REFERENCE=" + reference +
               " '" WITH_HOST_GPU "' repro --verbose --kernel '" + kernel +
               "' --device host 'softmax_attention tq=9 d=32'");
}

TEST(ChosenDevice, IsTheGpuOnlyWhereItIsAskedFor) {
  const std::string used = "the reference ran on the GPU";
  for (const auto& [kernel, status] :
       {std::pair{"plain", 0}, {BROKEN_KERNELS ":drops_last_key", 1}}) {
    const Ran ran = repro("gpu", kernel);
    EXPECT_EQ(ran.status, status) << ran;
    EXPECT_THAT(ran.err, HasSubstr(used));
    EXPECT_THAT(ran.err, Not(HasSubstr("a fault of attncheck")));
  }
  EXPECT_THAT(repro("", "plain").err, Not(HasSubstr(used)));
  const Ran misspelt = repro("cuda", "plain");
  EXPECT_EQ(misspelt.status, 2) << misspelt;
  EXPECT_THAT(misspelt.err, HasSubstr("ATTNCHECK_REFERENCE"));
}

}  // namespace
}  // namespace attncheck::test
