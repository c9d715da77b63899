// Attention over one key, which first does what $TROUBLE names: compile, spin or throw.
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "kernels/attncheck_kernel.h"

extern "C" void compile_for(double seconds);

namespace {

const char* forward(const attncheck_call* call) {
  const std::string_view trouble = std::getenv("TROUBLE");
  if (trouble == "throw") throw std::out_of_range("no plan for this shape");
  compile_for(trouble == "compile" ? 4 : 0.3);
  for (volatile bool spinning = trouble == "spin"; spinning;) continue;
  const DLTensor* v = attncheck_find_tensor(call, "v");
  std::memcpy(attncheck_find_tensor(call, "o")->data, v->data, v->shape[3] * sizeof(float));
  return nullptr;
}

}  // namespace

const attncheck_kernel* const* attncheck_kernels() {
  static const attncheck_kernel kernel{
      .version = ATTNCHECK_INTERFACE_VERSION,
      .name = "troubled",
      .op = "softmax_attention",
      .device = "host",
      .domain = "b=1 hq=1 tq=1 tk=1 dtype=fp32 mixed=0 contiguous=1",
      .conventions = "lse=none",
      .forward = forward};
  static const attncheck_kernel* const all[] = {&kernel, nullptr};
  return all;
}
