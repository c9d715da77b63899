// Has a GPU compute the tiles of prepared slices, and holds it to the CPU.
#pragma once

#include <span>

#include "reference/softmax/gpu/gpu.hpp"
#include "reference/softmax/tiling/slice.hpp"

namespace attncheck::softmax {

// All the lines of a slice, as one tile each way. It has no dbias.
struct WholeSlice {
  QueryTile queries;
  KeyTile keys;  // empty unless they were wanted
};

// Whether there is a GPU, it knows these roundings, and that many slices of up to that many pairs
// are worth sending to it.
bool suits_gpu(const Settings& settings, const Numerics& numerics, int64_t slices, int64_t pairs);

// The slices belong to one case, and get their states. Returns nothing if they do not fit into the
// GPU's memory. Throws GpuFault.
std::vector<WholeSlice> offload(Gpu& gpu, std::span<Slice* const> slices, bool wants_keys);

// Whether every bound is finite and nothing can overflow. Anything else would switch a check off,
// so only the CPU may say it.
bool is_bounded(const WholeSlice& x);

// Computes one tile each way on the CPU too. Throws GpuFault if the GPU's differs.
void cross_check(Slice& slice, const WholeSlice& found, uint64_t choice);

}  // namespace attncheck::softmax
