// The list of bundled kernels.
#include "kernels/bundled.hpp"

#include "kernels/hopper/hopper.hpp"

namespace attncheck {

// Each compilation of a family defines its own target's function.
#define ATTNCHECK_FAMILY(name)                           \
  inline namespace on_host {                             \
  std::vector<const attncheck_kernel*> name##_kernels(); \
  }                                                      \
  inline namespace on_cuda {                             \
  std::vector<const attncheck_kernel*> name##_kernels(); \
  }
#include "families.inc"
#undef ATTNCHECK_FAMILY

std::vector<const attncheck_kernel*> bundled_kernels() {
  std::vector<const attncheck_kernel*> all;
  const auto add = [&](const auto& family) { all.insert(all.end(), family.begin(), family.end()); };
#ifdef ATTNCHECK_HAVE_CUDA
#define ATTNCHECK_FAMILY(name)    \
  add(on_host::name##_kernels()); \
  add(on_cuda::name##_kernels());
#else
#define ATTNCHECK_FAMILY(name) add(on_host::name##_kernels());
#endif
#include "families.inc"
  all.push_back(&hopper::kKernel);
  return all;
}

bool is_gpu_only(std::string_view name) { return name == hopper::kKernel.name; }

const char* gpu_obstacle(std::string_view name) {
  return is_gpu_only(name) ? hopper::obstacle() : nullptr;
}

}  // namespace attncheck
