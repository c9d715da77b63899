// Holds the GPU's softmax reference to the CPU's, in every value and every bound. For a longer
// search, set RC_PARAMS="seed=2 max_success=2000".
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>

#include "ctest/reference/softmax_cases.hpp"
#include "fixtures/errors.hpp"
#include "reference/softmax/gpu/gpu.hpp"

namespace attncheck {
namespace {

// Of an element's bound. The CPU forms the products of the bounds in fp32.
constexpr double kOfValue = 1e-6;
constexpr double kOfBound = 1e-4;

std::string describe(const std::string& name, const Expected& cpu, const Expected& gpu, int64_t i) {
  return fmt::format("{}[{}] is {} σ {} β {} on the GPU, and {} σ {} β {} on the CPU", name, i,
                     gpu.value.values[i], gpu.sigma.values[i], gpu.systematic.values[i],
                     cpu.value.values[i], cpu.sigma.values[i], cpu.systematic.values[i]);
}

// A value must agree. Returns the first other difference, or nothing.
std::string difference(const std::string& name, const Expected& cpu, const Expected& gpu) {
  std::string found =
      cpu.may_overflow == gpu.may_overflow ? "" : name + " may overflow on one side";
  for (int64_t i = 0; i < cpu.value.size(); ++i) {
    const auto agree = [&](Array Expected::* part, double share) {
      const double want = (cpu.*part).values[i], got = (gpu.*part).values[i];
      return got == want || (std::isnan(got) && std::isnan(want)) ||
             std::abs(got - want) <= share * (8 * cpu.sigma.values[i] + cpu.systematic.values[i]);
    };
    if (!agree(&Expected::value, kOfValue)) throw GpuFault(describe(name, cpu, gpu, i));
    if (found.empty() &&
        !(agree(&Expected::sigma, kOfBound) && agree(&Expected::systematic, kOfBound))) {
      found = describe(name, cpu, gpu, i);
    }
  }
  for (size_t row = 0; row < cpu.coherence.size() && found.empty(); ++row) {
    if (std::abs(cpu.coherence[row] - gpu.coherence[row]) <= kOfBound) continue;
    found = fmt::format("row {} of {} has a coherence of {} on the GPU, and {} on the CPU", row,
                        name, gpu.coherence[row], cpu.coherence[row]);
  }
  return found;
}

class GpuReference : public testing::Test {
 protected:
  void SetUp() override {
    try {
      gpu = open_gpu();
    } catch (const EnvironmentError& error) {
      GTEST_SKIP() << error.what();
    }
    gpu->least_pairs = gpu->least_pairs_of_head = 0;
  }

  static Expectations evaluate(const Case& c, const std::string& profile, Gpu* on) {
    Numerics numerics = numerics_for(c, profile);
    numerics.gpu = on;
    return operator_of(c).evaluate(c, inputs_with_dropout(c), numerics, 1);
  }

  // Empty if the two agree. Throws if a value differs.
  std::string difference_on(const Case& c, const std::string& profile = "default") try {
    const Expectations on_cpu = evaluate(c, profile, nullptr);
    const Expectations on_gpu = evaluate(c, profile, gpu.get());
    // The CPU takes over where anything may overflow.
    offloaded += int(on_gpu.at("o").from_gpu || std::ranges::any_of(on_cpu, [](const auto& x) {
                       return x.second.may_overflow;
                     }));
    std::string found;
    for (const auto& [name, expected] : on_cpu)
      found += difference(name, expected, on_gpu.at(name));
    return found;
  } catch (const OtherBound& fault) {
    return fault.what();
  }

  std::unique_ptr<Gpu> gpu;
  int offloaded = 0;
};

std::string draw_profile() {
  const auto profiles = named_profiles();
  std::string profile(profiles[draw(0, std::ssize(profiles) - 1)].name);
  for (const NamedRounding& rounding : named_roundings()) {
    if (draw(0, 7) == 7) profile.append("+").append(rounding.name);
  }
  return profile;
}

TEST_F(GpuReference, AgreesWithTheCpuOnDrawnCases) {
  setenv("RC_PARAMS", "seed=1 max_success=40", /*overwrite=*/0);
  const Signature& signature = find_operator("softmax_attention").signature;
  auto uncommon = signature.options;
  std::erase_if(uncommon, [](const Option& x) { return !x.uncommon; });
  int cases = 0;
  int other_bounds = 0;
  ASSERT_TRUE(rc::check([&] {
    Case c = draw(0, 3) < 3
                 ? draw_case(signature)
                 : draw_uncommon_case(signature, uncommon[draw(0, std::ssize(uncommon) - 1)]);
    if (c.text("grad") == "all" && c.meets({"bias"})) c = c.with("grad", "q+k+v");
    const std::string profile = draw_profile();
    RC_LOG() << c.line() << "\nunder " << profile;
    ++cases;
    const std::string found = difference_on(c, profile);
    if (found.empty()) return;
    ++other_bounds;
    fmt::print("{}\n  under {}\n  {}\n", c.line(), profile, found);
  }));
  // A few bounds depend on the last bits of fp64: see properties/judge/reference_device.cpp.
  EXPECT_LE(other_bounds, cases / 50);
  EXPECT_GT(offloaded, cases * 2 / 3);
}

TEST_F(GpuReference, AgreesWithTheCpuUnderEachRounding) {
  for (const char* keys :
       {"dtype=fp16 q.dtype=fp32 softcap=15 sinks=yes hq=2 hkv=1", "dtype=fp32 inputs=huge",
        "fp8_query=yes k.dtype=fp8 v.dtype=fp8 grad=none"}) {
    const Case c = parse_case(std::string("softmax_attention tq=5 tk=19 d=64 dv=8 ") + keys);
    for (const NamedRounding& rounding : named_roundings()) {
      EXPECT_EQ(difference_on(c, std::string(rounding.name)), "") << keys << ": " << rounding.name;
    }
  }
  EXPECT_EQ(offloaded, 3 * named_roundings().size());
}

TEST_F(GpuReference, AgreesWithTheCpuOnShapesThatAreNotDrawn) {
  const std::vector<std::string> cases{
      "tq=3 tk=0 d=2", "tq=9 tk=3 d=2 causal=bottom_right", "tq=3 tk=70 d=2 causal=top_left",
      // The heads of one token share their tiles.
      "b=2 hq=70 hkv=1 tq=1 tk=9 d=130 dv=200 alibi=standard",
      // Several stretches, and in fp32 many windows of bins.
      "tq=3 tk=2100 d=8 dtype=fp32 grad=q", "hq=2 hkv=1 tq=1100 tk=3 d=8 dtype=fp16"};
  for (const std::string& keys : cases) {
    EXPECT_EQ(difference_on(parse_case("softmax_attention " + keys)), "") << keys;
  }
  EXPECT_EQ(offloaded, cases.size());
}

// Passes everything on, with only that much of the memory.
struct Small : Gpu {
  Small(Gpu& real, size_t bytes) : real(real), bytes(bytes) {
    least_pairs = least_pairs_of_head = 0;
  }
  [[nodiscard]] std::span<std::byte> memory() const override { return real.memory().first(bytes); }
  void copy(void* to, const void* from, size_t count) override { real.copy(to, from, count); }
  void start(const softmax::gpu::Batch& batch) override { real.start(batch); }

  Gpu& real;
  size_t bytes;
};

TEST_F(GpuReference, LeavesToTheCpuWhatDoesNotFit) {
  const Case c = parse_case("softmax_attention tq=70 d=8");
  const Expectations want = evaluate(c, "default", nullptr);
  for (const size_t bytes :
       {1 << 10, 1 << 17, 1 << 20}) {  // too few for the inputs, and for a tile
    Small small(*gpu, bytes);
    for (const auto& [name, got] : evaluate(c, "default", &small)) {
      EXPECT_EQ(got.from_gpu, bytes == 1 << 20) << bytes;
      EXPECT_EQ(difference(name, want.at(name), got), "") << bytes;
    }
  }
}

}  // namespace
}  // namespace attncheck
