// Falls back on the CPU, for one case or for good, when the GPU disagrees with it.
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

void ReferenceDevice::give_up(const Case& c, const std::string& cause) {
  if (given_up_.exchange(true)) return;
  spdlog::warn(
      "a fault of attncheck, not of the kernel: {}, in: {}\nThe reference now runs on the CPU.",
      cause, c.line());
}

Expectations ReferenceDevice::evaluate(const Case& c, const Arrays& inputs, Numerics numerics,
                                       int threads) {
  try {
    numerics.gpu = given_up_ ? nullptr : gpu_.get();
    Expectations all = operator_of(c).evaluate(c, inputs, numerics, threads);
    if (is_from_gpu(all)) {
      ++agreed_;
      spdlog::debug("the reference ran on the GPU for: {}", c.line());
    }
    return all;
  } catch (const OtherBound& fault) {
    if (++other_bounds_ > kChanceCases + agreed_ / kOneCaseIn) give_up(c, fault.what());
  } catch (const GpuFault& fault) {
    give_up(c, fault.what());
  }
  numerics.gpu = nullptr;
  return operator_of(c).evaluate(c, inputs, numerics, threads);
}

Judgement ReferenceDevice::judge(const Case& c, const Arrays& inputs, const Outputs& outputs,
                                 std::shared_ptr<const Expectations>& expected,
                                 const Numerics& numerics, int threads) {
  Judgement judgement = properties::judge(c, outputs, *expected, numerics, threads);
  // A reference may have been computed before the GPU proved faulty.
  if (!is_from_gpu(*expected) || (judgement.findings.empty() && !given_up_)) return judgement;
  expected = std::make_shared<Expectations>(operator_of(c).evaluate(c, inputs, numerics, threads));
  judgement = properties::judge(c, outputs, *expected, numerics, threads);
  if (judgement.findings.empty()) give_up(c, "the GPU's reference fails what the CPU's passes");
  return judgement;
}

}  // namespace attncheck::inline properties
