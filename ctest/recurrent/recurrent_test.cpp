// What small drawn cases seldom reach in the recurrent kernels: several tiles, and their limits.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "ctest/support/command.hpp"
#include "kernels/bundled.hpp"

namespace attncheck {
namespace {

test::Ran repro(const std::string& line) {
  const std::string kernel = "recurrent_" + line.substr(0, line.find(' '));
  return test::attncheck({"repro", line, "--kernel", kernel, "--device", "host"});
}

// Each has a last tile that is not full, and an empty sequence.
TEST(Recurrent, SumsOverTilesWithEveryOption) {
  const std::string states =
      " b=3 t=7 varlen=packed lengths=7/0/4 initial_state=given final_state=yes";
  for (const std::string line : {
           "kda hv=2 d=255 dv=97 l2norm=yes beta_sigmoid=yes gate_in_kernel=yes",
           "rwkv6 d=576 dv=33 transposed_state=yes",
           "linear_attention d=5 dv=256 normalize=yes",
           "gsa d=5 dv=99 m=257",
           "hgrn d=600",
           "selective_scan d=300 n=5 D=yes z=yes delta_bias=yes delta_softplus=yes",
       }) {
    const auto ran = repro(line + states + " dtype=fp32");
    EXPECT_EQ(ran.status, 0) << ran;
  }
}

// The pass rule lets these overflow, and fails only a finite, wrong value. The demand closes that
// gap.
TEST(Recurrent, NormalisesRowsWhoseSquaresOverflow) {
  const test::Scratch scratch;
  const std::string file = scratch.write("squares.toml", R"(format = 1
cases = [
  "kda t=9 d=128 dv=8 dtype=fp32 l2norm=yes q.gain=1e20",
  "kda t=9 d=128 dv=8 dtype=fp32 l2norm=yes k.gain=1e20",
  "kda t=9 d=128 dv=8 dtype=fp32 l2norm=yes q.gain=1e38 k.gain=1e38",
]
[demands]
finite = ["o", "dq", "dk"]
)");
  const auto ran =
      test::attncheck({"regress", file, "--kernel", "recurrent_kda", "--device", "host"});
  EXPECT_EQ(ran.status, 0) << ran;
}

TEST(Recurrent, RefusesAStateWithTooManyRows) {
  for (const char* line :
       {"delta_rule t=2 d=577 dv=4", "gsa t=2 d=4 m=577", "selective_scan t=2 d=4 n=577"}) {
    const auto ran = repro(line);
    EXPECT_EQ(ran.status, 3) << ran;
    EXPECT_THAT(ran.out + ran.err, testing::HasSubstr("576"));
  }
}

// In fp32 copies of one [t, 128] tensor, of which a state for every token would be 128.
double workspace_of_gla(int64_t tokens) {
  std::array<int64_t, 4> shape{1, tokens, 1, 128};
  std::array<int64_t, 4> strides{0, 128, 0, 1};
  std::vector<attncheck_tensor> tensors;
  for (const char* name : {"q", "k", "v", "g", "o", "do", "dq", "dk", "dv", "dg"}) {
    tensors.push_back({.name = name,
                       .tensor = {.device = {kDLCPU, 0},
                                  .ndim = 4,
                                  .dtype = {kDLFloat, 32, 1},
                                  .shape = shape.data(),
                                  .strides = strides.data()}});
  }
  const attncheck_call call{.tensors = tensors.data(), .tensor_count = tensors.size()};
  const auto kernels = bundled_kernels();
  const auto gla = std::ranges::find(kernels, std::string_view("recurrent_gla"),
                                     [](const attncheck_kernel* kernel) { return kernel->name; });
  return double((*gla)->workspace_bytes(&call)) / double(tokens * 128 * sizeof(float));
}

TEST(Recurrent, KeepsNoStateForEveryToken) {
  EXPECT_THAT(workspace_of_gla(32768), testing::AllOf(testing::Gt(1), testing::Lt(12)));
}

}  // namespace
}  // namespace attncheck
