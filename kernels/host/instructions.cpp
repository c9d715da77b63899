// The host bodies of the shared-memory and warp-wide instructions.
#include <bit>
#include <cstring>

#include "kernels/host/executor.hpp"
#include "kernels/host/machine.hpp"

namespace attncheck::host {
namespace {

int running_lane(const Machine& machine) {
  return static_cast<unsigned>(machine.running->index) % kWarpSize;
}

[[noreturn, gnu::cold]] void fail_access(Machine& machine, const char* instruction,
                                         const char* problem) {
  fail(machine, std::string(instruction) + ": " + problem);
}

// An access of `bytes`, which must be aligned to its size.
inline void check_shared(Machine& machine, const char* instruction, const void* address,
                         size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(machine.shared.begin());
  if (offset >= machine.shape.shared_bytes || offset + bytes > machine.shape.shared_bytes) {
    fail_access(machine, instruction, "address outside shared memory");
  }
  if (offset % bytes != 0) fail_access(machine, instruction, "misaligned shared address");
}

void execute_shuffle(const Exchange& exchange) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int source = (lane ^ exchange.mask[lane]) & (kWarpSize - 1);
    *static_cast<float*>(exchange.result[lane]) = exchange.value[source];
  }
}

template <bool Transposed>
void execute_ldmatrix(const Exchange& exchange) {
  for (int m = 0; m < 4; ++m) {
    uint16_t matrix[8][8];
    for (int r = 0; r < 8; ++r) std::memcpy(matrix[r], exchange.row[8 * m + r], 16);
    for (int g = 0; g < 8; ++g) {
      for (int t = 0; t < 8; t += 2) {
        const uint32_t low = Transposed ? matrix[t][g] : matrix[g][t];
        const uint32_t high = Transposed ? matrix[t + 1][g] : matrix[g][t + 1];
        static_cast<Fragment*>(exchange.result[4 * g + t / 2])->pair[m] = low | (high << 16);
      }
    }
  }
}

// The same register of all lanes is an 8x8 matrix in row-major order.
template <class T, int Matrices>
void widen_matrices(const uint32_t (&registers)[Matrices][kWarpSize], double* wide) {
  uint16_t bits[Matrices * 64];
  std::memcpy(bits, registers, sizeof bits);
  for (int i = 0; i < Matrices * 64; ++i) wide[i] = widen(T{bits[i]});
}

// Drops the 29 fraction bits that a double has beyond a float.
float round_toward_zero(double x) {
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(x) & (~0ULL << 29)));
}

// Products are exact, and each instruction's sum is truncated to fp32.
template <class T>
void execute_mma(const Exchange& exchange) {
  alignas(64) double a[4 * 64];    // [k / 8][row][k % 8]
  alignas(64) double b_t[2 * 64];  // [k / 8][column][k % 8]
  alignas(64) double b[16][8];
  widen_matrices<T>(exchange.a, a);
  widen_matrices<T>(exchange.b, b_t);
  for (int k = 0; k < 16; ++k) {
    for (int column = 0; column < 8; ++column) b[k][column] = b_t[k / 8 * 64 + column * 8 + k % 8];
  }

  alignas(64) float c[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto* held = static_cast<const float*>(exchange.result[lane]);
    std::memcpy(&c[lane / 4][lane % 4 * 2], held, 8);
    std::memcpy(&c[lane / 4 + 8][lane % 4 * 2], held + 2, 8);
  }
  for (int row = 0; row < 16; ++row) {
#pragma GCC unroll 1  // Leaves this loop whole for the vectoriser.
    for (int column = 0; column < 8; ++column) {
      double sum = c[row][column];
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) sum += a[k / 8 * 128 + row * 8 + k % 8] * b[k][column];
      c[row][column] = round_toward_zero(sum);
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    auto* held = static_cast<float*>(exchange.result[lane]);
    std::memcpy(held, &c[lane / 4][lane % 4 * 2], 8);
    std::memcpy(held + 2, &c[lane / 4 + 8][lane % 4 * 2], 8);
  }
}

constexpr Stop kShuffle{.name = "a shuffle", .execute = execute_shuffle};
constexpr Stop kLdmatrix{.name = "ldmatrix", .execute = execute_ldmatrix<false>};
constexpr Stop kLdmatrixTrans{.name = "ldmatrix.trans", .execute = execute_ldmatrix<true>};
template <class T>
constexpr Stop kMma{.name = "mma", .execute = execute_mma<T>};

[[gnu::always_inline]] inline void load_matrices(const Stop& stop, Fragment& result,
                                                 const void* row) {
  Machine& machine = *current_machine;
  check_shared(machine, stop.name, row, 16);
  const int lane = running_lane(machine);
  machine.exchange.row[lane] = row;
  machine.exchange.result[lane] = &result;
  arrive(machine, stop);
}

}  // namespace

void* shared_memory(size_t bytes) {
  Machine& machine = *current_machine;
  if (bytes > machine.shape.shared_bytes) {
    fail_access(machine, "shared memory", "the layout is larger than the launch asked for");
  }
  return machine.shared.begin();
}

float shuffle_xor(float value, int mask) {
  Machine& machine = *current_machine;
  const int lane = running_lane(machine);
  float result = 0;
  machine.exchange.value[lane] = value;
  machine.exchange.mask[lane] = mask;
  machine.exchange.result[lane] = &result;
  arrive(machine, kShuffle);
  return result;
}

void store_pair(void* shared, uint32_t pair) {
  check_shared(*current_machine, "st.shared", shared, sizeof pair);
  std::memcpy(shared, &pair, sizeof pair);
}

void ldmatrix(Fragment& result, const void* row) { load_matrices(kLdmatrix, result, row); }

void ldmatrix_trans(Fragment& result, const void* row) {
  load_matrices(kLdmatrixTrans, result, row);
}

template <class T>
void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
  Machine& machine = *current_machine;
  const int lane = running_lane(machine);
  for (int m = 0; m < 4; ++m) machine.exchange.a[m][lane] = a.pair[m];
  machine.exchange.b[0][lane] = b0;
  machine.exchange.b[1][lane] = b1;
  machine.exchange.result[lane] = c;
  arrive(machine, kMma<T>);
}

template void mma<Half>(float (&)[4], const Fragment&, uint32_t, uint32_t);
template void mma<Bfloat16>(float (&)[4], const Fragment&, uint32_t, uint32_t);

// From issue to wait the destination holds NaN, so that a reader on either side of it is seen.
void cp_async(void* shared, const void* global, int bytes) {
  Machine& machine = *current_machine;
  check_shared(machine, "cp.async", shared, 16);
  if (reinterpret_cast<uintptr_t>(global) % 16 != 0) {
    fail_access(machine, "cp.async", "misaligned global address");
  }
  if (bytes < 0 || bytes > 16) fail_access(machine, "cp.async", "source size outside 0 to 16");
  std::memset(shared, 0xff, 16);
  Thread& self = *machine.running;
  self.copies.push_back(
      {.shared = shared, .global = global, .bytes = bytes, .group = self.committed_groups});
}

void cp_async_commit() { ++current_machine->running->committed_groups; }

void cp_async_wait(int pending) {
  Thread& self = *current_machine->running;
  auto copy = self.copies.begin();
  for (; copy != self.copies.end() && copy->group < self.committed_groups - pending; ++copy) {
    if (copy->bytes == 16) {
      std::memcpy(copy->shared, copy->global, 16);
    } else {
      std::memset(copy->shared, 0, 16);
      if (copy->bytes > 0) std::memcpy(copy->shared, copy->global, copy->bytes);
    }
  }
  self.copies.erase(self.copies.begin(), copy);
}

}  // namespace attncheck::host
