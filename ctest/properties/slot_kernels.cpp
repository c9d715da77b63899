// Kernels for the operator of added_operator_test.cpp: a right one, and three wrong ones.
#include <array>

#include "kernels/attncheck_kernel.h"

namespace {

enum class Fault { none, ignores_indices, keeps_cache, clears_neighbour };

float& element(const DLTensor* x, int64_t b, int64_t t, int64_t h, int64_t d) {
  const int64_t* s = x->strides;
  return static_cast<float*>(x->data)[b * s[0] + t * s[1] + h * s[2] + d * s[3]];
}

template <Fault fault>
const char* swap_slots(const attncheck_call* call) {
  const DLTensor* v = attncheck_find_tensor(call, "v");
  const DLTensor* slot = attncheck_find_tensor(call, "slot");
  const DLTensor* cache = attncheck_find_tensor(call, "cache");
  const DLTensor* o = attncheck_find_tensor(call, "o");
  if (attncheck_find_tensor(call, "new_cache") != nullptr) return "the update has its own tensor";
  const int64_t slots = cache->shape[1];
  const auto* indices = static_cast<const int32_t*>(slot->data);
  for (int64_t b = 0; b < v->shape[0]; ++b) {
    for (int64_t t = 0; t < v->shape[1]; ++t) {
      const int64_t at = fault == Fault::ignores_indices
                             ? 0
                             : indices[b * slot->strides[0] + t * slot->strides[1]];
      for (int64_t i = 0; i < v->shape[2] * v->shape[3]; ++i) {
        const int64_t h = i / v->shape[3], d = i % v->shape[3];
        element(o, b, t, h, d) = element(cache, b, at, h, d);
        if (fault != Fault::keeps_cache) element(cache, b, at, h, d) = element(v, b, t, h, d);
        if (fault == Fault::clears_neighbour && t + 1 == v->shape[1])
          element(cache, b, (at + 1) % slots, h, d) = 0;
      }
    }
  }
  return nullptr;
}

template <Fault fault>
constexpr attncheck_kernel kernel(const char* name) {
  return {.version = ATTNCHECK_INTERFACE_VERSION,
          .name = name,
          .op = "swap_slots",
          .device = "host",
          .domain = "dtype=fp32 mixed=0",
          .forward = swap_slots<fault>};
}

}  // namespace

const attncheck_kernel* const* attncheck_kernels() {
  static constexpr auto kRight = kernel<Fault::none>("right");
  static constexpr auto kIgnores = kernel<Fault::ignores_indices>("ignores_indices");
  static constexpr auto kKeeps = kernel<Fault::keeps_cache>("keeps_cache");
  static constexpr auto kClears = kernel<Fault::clears_neighbour>("clears_neighbour");
  static constexpr std::array<const attncheck_kernel*, 5> kAll{&kRight, &kIgnores, &kKeeps,
                                                               &kClears};
  return kAll.data();
}
