// With the reference on a GPU, here the host executor, the CPU keeps the last word.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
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
  }

  std::unique_ptr<Gpu> real = open_gpu();
  void (*change)(Batch&);
};

struct Device : testing::Test {
  const Case c = parse_case("softmax_attention tq=9 d=8 dtype=fp32");
  const Arrays inputs = make_inputs(c);
  const Numerics numerics = numerics_for(c, "default");

  // How many cases get the CPU's result before the run is ended. At most 5 are tried.
  int cases_with(void (*change)(Batch&)) {
    ReferenceDevice device(std::make_unique<Faulty>(change));
    for (int i = 0; i < 5; ++i) try {
        EXPECT_FALSE(device.evaluate(operator_of(c), c, inputs, numerics, 1).at("dk").from_gpu);
      } catch (const EnvironmentError& error) {
        EXPECT_THAT(error.what(), HasSubstr("a fault of attncheck"));
        return i;
      }
    return 5;
  }
};

TEST_F(Device, EndsTheRunAtAWrongValueOrAFarWiderBound) {
  EXPECT_EQ(cases_with([](Batch& x) { x.rules.scale *= 1.001; }), 0);
  EXPECT_EQ(cases_with([](Batch& x) { x.rules.weights.digits = 8; }), 0);
  EXPECT_EQ(cases_with([](Batch& x) { x.rules.score_gradients.digits -= 16 * !x.along_query; }), 0);
}

TEST_F(Device, EndsTheRunWhenBoundsKeepDifferingALittle) {
  EXPECT_EQ(cases_with([](Batch& x) { x.rules.numerics.step *= 1.2; }), 2);
}

TEST_F(Device, LetsOnlyTheCpuSwitchACheckOff) {
  EXPECT_EQ(cases_with([](Batch& x) { x.rules.stored.max = 0; }), 5);
  EXPECT_EQ(cases_with([](Batch& x) { x.rules.truncation = NAN; }), 5);
}

TEST_F(Device, ReportsOnlyWhatFailsOnTheCpuToo) {
  ReferenceDevice device(open_gpu());
  const auto findings = [&](double error_of_kernel, double error_of_gpu) {
    Expectations found = device.evaluate(operator_of(c), c, inputs, numerics, 1);
    EXPECT_TRUE(found.at("o").from_gpu);
    Outputs outputs{.values = {{"o", found.at("o").value}}, .dtypes = {{"o", DType::fp32}}};
    outputs.values.at("o").values[5] += error_of_kernel;
    found.at("o").value.values[5] += error_of_gpu;
    auto expected = std::make_shared<const Expectations>(found);
    return judge_confirmed(c, inputs, outputs, expected, numerics, 1).findings.size();
  };
  EXPECT_EQ(findings(0, 0), 0);
  EXPECT_EQ(findings(1, 0), 1);
  EXPECT_THROW(findings(0, 1), EnvironmentError);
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
  }
  EXPECT_THAT(repro("", "plain").err, Not(HasSubstr(used)));
  const Ran misspelt = repro("cuda", "plain");
  EXPECT_EQ(misspelt.status, 2) << misspelt;
  EXPECT_THAT(misspelt.err, HasSubstr("ATTNCHECK_REFERENCE"));
}

}  // namespace
}  // namespace attncheck::test
