// The instructions of the matrix unit, and the loops that stand in for them.
#include "reference/simd/matrix_unit.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <type_traits>

#ifdef __AVX512F__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace attncheck::simd {
namespace {

int32_t number(int8_t x) { return x; }

float number(Bf16 bits) {
  const auto x = std::bit_cast<float>(uint32_t{uint16_t(bits)} << 16);
  return std::abs(x) < FLT_MIN ? 0 : x;
}

template <class T, class Sum>
void add_in_loops(const Left<T>& a, const Right<T>& b, Sum* sums, int64_t stride) {
  for (int64_t k = 0; k < kStepTerms<T>; ++k) {
    std::array<Sum, kSide> row;
    for (int64_t j = 0; j < kSide; ++j) row[j] = number(b.at[k / b.kTogether][j][k % b.kTogether]);
    for (int64_t i = 0; i < kSide; ++i) {
      for (int64_t j = 0; j < kSide; ++j) sums[i * stride + j] += number(a.at[i][k]) * row[j];
    }
  }
}

#ifdef __AVX512F__
// A register has 16 rows of 64 bytes. Registers 0 to 3 hold the quarters of the sums, 4 and 5 the
// halves of a Left, and 6 and 7 those of a Right. GCC 12's intrinsics do not tell the compiler what
// memory they read, hence the assembly.
constexpr int64_t kHalf = kSide / 2;

struct Shapes {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr Shapes kShapes;

template <int Register>
void load(const void* from, int64_t pitch) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(Register) : "memory");
}

template <int Register>
void store(void* to, int64_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(pitch), "i"(Register) : "memory");
}

template <class T, int Sums, int A, int B>
void accumulate() {
  if constexpr (std::is_same_v<T, Bf16>) {  // NOLINT(bugprone-branch-clone): it reads no assembly
    asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(B), "i"(A), "i"(Sums));
  } else {
    asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(B), "i"(A), "i"(Sums));
  }
}

// Adds the steps to the registers' sums, and writes those out.
template <class T, class Sum>
void add_on_unit(const Left<T>* a, const Right<T>* b, int64_t b_stride, int64_t steps, Sum* sums,
                 int64_t stride) {
  for (const Left<T>* end = a + steps; a != end; ++a, b += b_stride) {
    load<4>(a->at[0], sizeof a->at[0]);
    load<6>(b->at[0][0], sizeof b->at[0]);
    accumulate<T, 0, 4, 6>();
    load<7>(b->at[0][kHalf], sizeof b->at[0]);
    accumulate<T, 1, 4, 7>();
    load<5>(a->at[kHalf], sizeof a->at[0]);
    accumulate<T, 2, 5, 6>();
    accumulate<T, 3, 5, 7>();
  }
  const int64_t pitch = stride * int64_t{sizeof(Sum)};
  store<0>(sums, pitch);
  store<1>(sums + kHalf, pitch);
  store<2>(sums + kHalf * stride, pitch);
  store<3>(sums + kHalf * stride + kHalf, pitch);
}
#endif

}  // namespace

bool has_matrix_unit() {
#ifdef __AVX512F__
  static const bool granted = [] {
    constexpr unsigned kBf16TileInt8 = 1U << 22 | 1U << 24 | 1U << 25;
    constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
    constexpr int kTileData = 18;
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & kBf16TileInt8) == kBf16TileInt8 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
#else
  return false;
#endif
}

MatrixUnit::MatrixUnit() {  // NOLINT(modernize-use-equals-default): not with AVX-512
#ifdef __AVX512F__
  if (real_) asm volatile("ldtilecfg %0" : : "m"(kShapes));
#endif
}

MatrixUnit::~MatrixUnit() {  // NOLINT(modernize-use-equals-default): not with AVX-512
#ifdef __AVX512F__
  if (real_) asm volatile("tilerelease");
#endif
}

void MatrixUnit::multiply(const Left<int8_t>* a, const Right<int8_t>* b, int64_t steps,
                          IntegerSums& sums) const {
  if (!real_) {
    sums = {};
    for (int64_t step = 0; step < steps; ++step) add_in_loops(a[step], b[step], sums.at, kSide);
    return;
  }
#ifdef __AVX512F__
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  add_on_unit(a, b, 1, steps, sums.at, kSide);
#endif
}

void MatrixUnit::add_product(const Left<Bf16>* a, const Right<Bf16>* b, int64_t b_stride,
                             int64_t steps, float* sums, int64_t stride) const {
  if (!real_) {
    for (int64_t step = 0; step < steps; ++step)
      add_in_loops(a[step], b[step * b_stride], sums, stride);
    return;
  }
#ifdef __AVX512F__
  const int64_t pitch = stride * int64_t{sizeof(float)};
  load<0>(sums, pitch);
  load<1>(sums + kHalf, pitch);
  load<2>(sums + kHalf * stride, pitch);
  load<3>(sums + kHalf * stride + kHalf, pitch);
  add_on_unit(a, b, b_stride, steps, sums, stride);
#endif
}

}  // namespace attncheck::simd
