// A kernel that records what each primitive gives each thread, on either target.
#pragma once

#include <cstdint>

namespace attncheck {

struct Probe {
  static constexpr int kThreads = 64;
  static constexpr int kBlocks = 2 * 3 * 4;
  static constexpr int kSize = kBlocks * kThreads;

  struct Input {
    alignas(16) uint32_t words[4];  // any bits
    float any[2];                   // any bits, with many ties
    float integers[16];             // small, so that sums of products are exact
    float reals[16];                // in [-1, 1]
  };

  struct Output {
    int indices[7];
    float neighbour;
    float neighbour_in_warp;
    float shuffled[5];
    float widened[2];
    uint32_t rounded[4];
    float arithmetic[2];
    float maximum;
    float power;
    float flushed_power;
    float log;
    uint32_t copied[4];
    uint32_t matrices[8];
    float exact_mma[2][4];
    float real_mma[2][4];
  };

  Input in[kSize];
  Output out[kSize];
  float totals[2];
  alignas(16) float four_totals[4];
};

// Each returns NULL or an error. On CUDA, `probe` is device memory and the caller synchronises.
inline namespace on_host {
const char* run_probe(Probe* probe);
}
inline namespace on_cuda {
const char* run_probe(Probe* probe);
}

}  // namespace attncheck
