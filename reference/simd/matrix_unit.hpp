// Products of 32 by 32 blocks on Intel's matrix unit, AMX. A processor without one gets the same
// from plain loops, which serve to test what is built on it.
#pragma once

#include <cstdint>

namespace attncheck::simd {

// Whether this build and this processor have one. The first call asks Linux for its registers.
bool has_matrix_unit();

inline constexpr int64_t kSide = 32;

// How many blocks cover that many lines or columns.
constexpr int64_t sides_for(int64_t count) { return (count + kSide - 1) / kSide; }

enum class Bf16 : uint16_t {};

// A step adds 64 bytes of terms to each sum.
template <class T>
inline constexpr int64_t kStepTerms = 64 / sizeof(T);

// One step's part of the left factor, and of the right, where each four bytes belong to one sum.
template <class T>
struct alignas(64) Left {
  T at[kSide][kStepTerms<T>];
};

template <class T>
struct alignas(64) Right {
  static constexpr int64_t kTogether = 4 / sizeof(T);
  T at[kStepTerms<T> / kTogether][kSide][kTogether];
};

struct alignas(64) IntegerSums {
  int32_t at[kSide * kSide];
};

// Holds the thread's unit. A thread has one at a time.
class MatrixUnit {
 public:
  MatrixUnit();
  ~MatrixUnit();
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

  // sums = Σ a[step] · b[step], exactly.
  void multiply(const Left<int8_t>* a, const Right<int8_t>* b, int64_t steps,
                IntegerSums& sums) const;
  // sums += Σ a[step] · b[step · b_stride] in fp32, rounded to nearest. What is subnormal may count
  // as 0.
  void add_product(const Left<Bf16>* a, const Right<Bf16>* b, int64_t b_stride, int64_t steps,
                   float* sums, int64_t stride) const;

 private:
  const bool real_ = has_matrix_unit();
};

}  // namespace attncheck::simd
