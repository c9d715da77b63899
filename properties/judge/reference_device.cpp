// Turns to the CPU for a case in doubt, and ends the run when the GPU proves wrong.
#include "properties/judge/reference_device.hpp"

#include <spdlog/spdlog.h>

#include <cstdlib>

#include "fixtures/errors.hpp"

namespace attncheck::inline properties {
namespace {

// Now and then a bound depends on the last bits of fp64, as where dS cancels to nothing and its
// ties are a matter of chance. Both sides are right then. More often than this, it is a fault.
constexpr int64_t kChanceCases = 2;
constexpr int64_t kOneCaseIn = 20;

bool is_from_gpu(const Expectations& all) {
  return std::ranges::any_of(all, [](const auto& entry) { return entry.second.from_gpu; });
}

// Earlier passes rest on this GPU, so the run must not go on to a verdict.
[[noreturn]] void distrust(const Case& c, const std::string& cause) {
  throw EnvironmentError(
      fmt::format("a fault of attncheck, not of the kernel, at '{}':\n{}\nRun again without "
                  "ATTNCHECK_REFERENCE=gpu.",
                  c.line(), cause));
}

}  // namespace

ReferenceDevice& ReferenceDevice::chosen() {
  static ReferenceDevice device([]() -> std::unique_ptr<Gpu> {
    const char* value = std::getenv("ATTNCHECK_REFERENCE");
    const std::string_view name = value == nullptr ? "" : value;
    if (name == "gpu") return open_gpu();
    if (name.empty() || name == "cpu") return nullptr;
    throw unknown_name("value of ATTNCHECK_REFERENCE", name, {"cpu", "gpu"});
  }());
  return device;
}

Expectations ReferenceDevice::evaluate(const Operator& op, const Case& c, const Arrays& inputs,
                                       Numerics numerics, int threads) {
  try {
    numerics.gpu = gpu_.get();
    Expectations all = op.evaluate(c, inputs, numerics, threads);
    if (is_from_gpu(all)) {
      ++agreed_;
      spdlog::debug("the reference ran on the GPU for: {}", c.line());
    }
    return all;
  } catch (const OtherBound& fault) {
    if (++other_bounds_ > kChanceCases + agreed_ / kOneCaseIn) distrust(c, fault.what());
  } catch (const GpuFault& fault) {
    distrust(c, fault.what());
  }
  numerics.gpu = nullptr;
  return op.evaluate(c, inputs, numerics, threads);
}

Judgement judge_confirmed(const Case& c, const Arrays& inputs, const Outputs& outputs,
                          std::shared_ptr<const Expectations>& expected, const Numerics& numerics,
                          int threads) {
  Judgement judgement = judge(c, outputs, *expected, numerics, threads);
  if (judgement.findings.empty() || !is_from_gpu(*expected)) return judgement;
  expected = std::make_shared<Expectations>(operator_of(c).evaluate(c, inputs, numerics, threads));
  judgement = judge(c, outputs, *expected, numerics, threads);
  if (judgement.findings.empty()) distrust(c, "the GPU's reference fails what the CPU's passes");
  return judgement;
}

}  // namespace attncheck::inline properties
