// The host executor: runs a kernel's grid on the calling CPU thread, one fibre for each GPU thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/device/numbers.hpp"
#include "kernels/device/types.hpp"

namespace attncheck::host {

// Runs `body` in every thread of every block, in an order that `schedule` fixes. Returns NULL, or
// the first error, whose text lasts until the calling thread's next error.
const char* run_grid(const LaunchShape& shape, uint64_t schedule,
                     const std::function<void()>& body);

// Each holds its own copy of a launch's arguments, and returns as run_grid does.
using Launches = std::vector<std::function<const char*()>>;

// Until it is called with NULL, run_grid runs nothing and appends to `launches`, as a CUDA stream
// does while it is captured. A worker finds a plugin's own executor by this symbol.
extern "C" [[gnu::visibility("default")]] void attncheck_record_launches(Launches* launches);

// The host bodies of device/primitives.hpp, for use inside `body`.
int thread_index();
Grid block_index();
void* shared_memory(size_t bytes);
void block_barrier();
float shuffle_xor(float value, int mask);
void store_pair(void* shared, uint32_t pair);
void ldmatrix(Fragment& result, const void* row);
void ldmatrix_trans(Fragment& result, const void* row);
template <class T>
void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1);
void cp_async(void* shared, const void* global, int bytes);
void cp_async_commit();
void cp_async_wait(int pending);

}  // namespace attncheck::host
