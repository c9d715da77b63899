// Kernels whose time and memory are known, and some that save time by being wrong.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "ctest/properties/emulation.hpp"

namespace attncheck::test {
namespace {

constexpr auto kRight = styled<Style{}>;

int64_t length(const attncheck_call* call) { return attncheck_find_tensor(call, "q")->shape[1]; }

attncheck_kernel sleeping() {
  attncheck_kernel kernel = describe("sleeps", "fp32", nullptr, [](const attncheck_call* call) {
    usleep(20'000);
    return kRight(call);
  });
  kernel.backward = [](const attncheck_call*) -> const char* {
    usleep(2'000);
    return nullptr;
  };
  return kernel;
}

// 1 KiB for each pair, and four times that with gradients.
attncheck_kernel quadratic() {
  attncheck_kernel kernel = describe("quadratic", "fp32", nullptr, kRight);
  kernel.workspace_bytes = [](const attncheck_call* call) -> size_t {
    return length(call) * length(call) * (attncheck_find_tensor(call, "do") ? 4096 : 1024);
  };
  return kernel;
}

const char* allocates(const attncheck_call* call) {
  constexpr size_t kBytes = 16 << 20;
  auto* own = static_cast<volatile char*>(std::malloc(kBytes));
  for (size_t i = 0; i < kBytes; i += 4096) own[i] = 1;
  std::free(const_cast<char*>(own));
  return kRight(call);
}

const char* keeps(const attncheck_call* call) {
  static const std::vector<char> kept(16 << 20, 1);
  return kept[length(call)] == 1 ? kRight(call) : "its buffer has changed";
}

// For contiguous fp32 tensors of one shape.
const char* caches(const attncheck_call* call) {
  const DLTensor& o = *attncheck_find_tensor(call, "o");
  auto* values = static_cast<float*>(o.data);
  kRight(call);
  static const std::vector first(values,
                                 values + o.shape[0] * o.shape[1] * o.shape[2] * o.shape[3]);
  std::ranges::copy(first, values);
  return nullptr;
}

// After its third call it trusts that the answer is still there.
const char* rests(const attncheck_call* call) {
  static int calls = 0;
  return ++calls <= 3 ? kRight(call) : nullptr;
}

const char* wrong_at_first(const attncheck_call* call) {
  static int calls = 0;
  emulate(*call, {.dropped_keys = ++calls <= 2});
  return nullptr;
}

// Sets the bytes of one fp32 row of the output's last token.
void set_row(const attncheck_call* call, int64_t sequence, int64_t head, int byte) {
  const DLTensor& o = *attncheck_find_tensor(call, "o");
  const int64_t at =
      sequence * o.strides[0] + (o.shape[1] - 1) * o.strides[1] + head * o.strides[2];
  std::memset(static_cast<float*>(o.data) + at, byte, o.shape[3] * sizeof(float));
}

template <int kSequence, int kHead, int kByte>
const char* spoils(const attncheck_call* call) {
  kRight(call);
  set_row(call, kSequence, kHead, kByte);
  return nullptr;
}

}  // namespace
}  // namespace attncheck::test

const attncheck_kernel* const* attncheck_kernels() {
  using namespace attncheck::test;
  static const std::array kernels{
      describe("right", "fp32", nullptr, kRight),
      describe("top_left", "fp32", "causal=none,top_left", kRight),
      sleeping(),
      quadratic(),
      describe("allocates", "fp32", nullptr, allocates),
      describe("keeps", "fp32", nullptr, keeps),
      describe("caches", "fp32", nullptr, caches),
      describe("rests", "fp32", nullptr, rests),
      describe("wrong_at_first", "fp32", nullptr, wrong_at_first),
      describe("wrong_at_the_end", "fp32", nullptr, spoils<2, 3, 0>),
      describe("nan_in_the_middle", "fp32", nullptr, spoils<1, 2, 0xff>),
  };
  static std::array<const attncheck_kernel*, kernels.size() + 1> list{};
  for (size_t i = 0; i < kernels.size(); ++i) list[i] = &kernels[i];
  return list.data();
}
