// What "hopper" refuses, and its launch. This file is compiled for sm_90a alone.
#include "kernels/hopper/forward.hpp"
#include "kernels/hopper/hopper.hpp"

namespace attncheck::hopper {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 30;

// Of the current GPU; 0 without one.
int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  if (cudaGetDevice(&device) == cudaSuccess) cudaDeviceGetAttribute(&value, which, device);
  return value;
}

template <class T, int D>
cudaError_t launch_forward(Params& params, cudaStream_t stream) {
  const void* kernel = reinterpret_cast<const void*>(forward_kernel<T, D>);
  cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<D>));
  if (status != cudaSuccess) return status;
  status = cudaMemsetAsync(params.schedule.claimed, 0, sizeof(uint32_t), stream);
  if (status != cudaSuccess) return status;
  const auto blocks =
      smaller<uint32_t>(params.schedule.tasks, attribute(cudaDevAttrMultiProcessorCount));
  void* arguments[] = {&params};
  return cudaLaunchKernel(kernel, blocks, kThreads, arguments, sizeof(Shared<D>), stream);
}

template <class T>
auto narrowest_fit(const Problem& p) {
  return larger(p.head_dim, p.value_dim) <= 64 ? launch_forward<T, 64> : launch_forward<T, 128>;
}

}  // namespace

const char* obstacle() {
  const bool hopper = attribute(cudaDevAttrComputeCapabilityMajor) == 9 &&
                      attribute(cudaDevAttrComputeCapabilityMinor) == 0;
  return hopper ? nullptr : "it needs a GPU of compute capability 9.0, such as an H100 or H200";
}

const char* supports(const attncheck_call* call) {
  if (const char* reason = obstacle()) return reason;
  const Problem p = read_problem(call);
  if (const char* reason = common_refusal(p)) return reason;
  if (larger(p.head_dim, p.value_dim) > 128) return "head dims end at 128";
  if (p.head_dim % 8 != 0 || p.value_dim % 8 != 0) return "head dims are multiples of 8";
  for (const View* view : {&p.q, &p.k, &p.v, &p.o}) {
    if (view->element != p.q.element || view->element == Element::kFloat) {
      return "q, k, v and o are all fp16 or all bf16";
    }
    if (!is_mappable(*view)) {
      return "TMA needs rows that are contiguous and 16-byte aligned, at strides below 2^40 bytes";
    }
  }
  if (p.lse.present() && p.lse.element != Element::kFloat) return "the LSE is fp32";
  if (__builtin_isinf(split_scale(p.scale).to_exponent)) {
    return "scale x log2(e) is beyond the range of fp32";
  }
  if (larger(larger(p.mask.tq, p.mask.tk), task_count(p)) > kMostTokens) {
    return "lengths, and sequences x heads x tiles of 128 queries, end at 2^30";
  }
  return nullptr;
}

const char* forward(const attncheck_call* call) {
  if (const char* reason = supports(call)) return reason;
  const Problem p = read_problem(call);
  if (task_count(p) == 0) return nullptr;
  Params params{.lse = p.lse,
                .mask = p.mask,
                .scale = split_scale(p.scale),
                .schedule = plan_schedule(p, call->workspace),
                .group = static_cast<uint32_t>(p.group)};
  // An empty tensor has no map. Without keys Q stands in, and the mask hides all of it.
  const bool keys = p.mask.tk > 0;
  if (!encode_map(params.q, p.q, kTileRows) || !encode_map(params.k, keys ? p.k : p.q, kTileRows) ||
      !encode_map(params.v, keys ? p.v : p.q, kTileRows) || !encode_map(params.o, p.o, kWarpRows)) {
    return "the driver did not encode a tensor map";
  }
  const auto launch =
      p.q.element == Element::kHalf ? narrowest_fit<Half>(p) : narrowest_fit<Bfloat16>(p);
  const cudaError_t status = launch(params, static_cast<cudaStream_t>(call->stream));
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace attncheck::hopper
