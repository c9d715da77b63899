// Registers each bundled kernel × property as a test: host.flash.accuracy, gpu.flash.accuracy.
#include "kernels/bundled.hpp"

#include <gtest/gtest.h>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"
#include "harness/worker/device.hpp"
#include "properties/property.hpp"

namespace attncheck {
namespace {

class KernelTest : public testing::Test {
 public:
  KernelTest(std::string kernel, const Property& property, bool on_gpu)
      : kernel_(std::move(kernel)), property_(property), on_gpu_(on_gpu) {}

  void TestBody() override {
    if (on_gpu_ && !gpu_is_installed()) GTEST_SKIP() << "this machine has no GPU";
    if (const char* why = gpu_obstacle(kernel_)) GTEST_SKIP() << why;
    // The linear family's kernels are many, and share two implementations.
    const bool linear = kernel_.starts_with("recurrent_") || kernel_.starts_with("chunk_") ||
                        kernel_.starts_with("pool_");
    const int weight = property_.name == "graph" ? 1 : property_.weight;
    const int for_linear = std::clamp(5 * weight, 10, 24);
    const int cases = on_gpu_ ? 100 * weight : linear ? for_linear : 12 * weight;
    std::vector<std::string> command{"verify",     kernel_,
                                     "--property", std::string(property_.name),
                                     "--device",   on_gpu_ ? "cuda" : "host",
                                     "--seed",     "1"};
    // `sanitizer` has no weight, and draws its own number of cases.
    if (cases > 0) command.insert(command.end(), {"--cases", std::to_string(cases)});
    const auto ran = test::attncheck(command);
    // It refuses every mix of dtypes, so nothing is checked.
    const bool refuses = kernel_ == "hopper" && property_.name == "mixed_dtype";
    EXPECT_EQ(ran.status, refuses ? 3 : 0) << ran;
  }

 private:
  std::string kernel_;
  const Property& property_;
  bool on_gpu_;
};

bool takes_dropout(const std::string& name) {
  return std::ranges::any_of(bundled_kernels(), [&](const attncheck_kernel* kernel) {
    return kernel->name == name && kernel->options != nullptr &&
           contains(split(kernel->options), "dropout");
  });
}

const Signature& signature_of(const std::string& name) {
  const auto kernels = bundled_kernels();
  return find_operator((*std::ranges::find(kernels, name, &attncheck_kernel::name))->op).signature;
}

void register_tests() {
  for (const auto& kernel : bundled_kernel_names()) {
    for (const Property& property : all_properties()) {
      for (const bool on_gpu : {false, true}) {
        if (!on_gpu && (property.name == "sanitizer" || is_gpu_only(kernel))) continue;
        if (property.name == "dropout" && !takes_dropout(kernel)) continue;
        if (!property.suits(signature_of(kernel))) continue;
        const std::string name = kernel + "." + std::string(property.name);
        testing::RegisterTest(on_gpu ? "gpu" : "host", name.c_str(), nullptr, nullptr, __FILE__,
                              __LINE__,
                              [=, &property] { return new KernelTest(kernel, property, on_gpu); });
      }
    }
  }
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  attncheck::register_tests();
  return RUN_ALL_TESTS();
}
