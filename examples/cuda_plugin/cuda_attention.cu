// Softmax attention in fp16 with fp32 sums, forward only: one warp for each query.
#include <attncheck_kernel.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <initializer_list>

namespace {

constexpr int kLanes = 32;
constexpr int kWarps = 4;
constexpr int kMaxHeadDim = 256;
constexpr int kPerLane = kMaxHeadDim / kLanes;  // lane l holds the channels l, l + 32, …

template <class T>
struct View {
  T* data;
  int64_t batch_stride, token_stride, head_stride;

  __device__ T* row(int64_t b, int64_t t, int64_t h) const {
    return data + b * batch_stride + t * token_stride + h * head_stride;
  }
};

struct Params {
  View<half> q, k, v, o;
  View<float> lse;
  int64_t rows, queries, keys, heads, group, head_dim, value_dim;
  int64_t diagonal;  // query i sees the keys up to i + diagonal
  float scale;
};

__device__ float warp_sum(float x) {
  for (int step = kLanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(~0U, x, step);
  return x;
}

__global__ void attention(Params p) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kLanes;
  if (row >= p.rows) return;
  const int lane = threadIdx.x % kLanes;
  const int64_t h = row % p.heads, i = row / p.heads % p.queries, b = row / p.heads / p.queries;

  float query[kPerLane], out[kPerLane] = {};
  for (int n = 0, c = lane; n < kPerLane; ++n, c += kLanes) {
    query[n] = c < p.head_dim ? __half2float(p.q.row(b, i, h)[c]) : 0;
  }

  // Online softmax: the sums so far are rescaled whenever the maximum rises.
  float max = -INFINITY, sum = 0;
  for (int64_t j = 0; j <= i + p.diagonal && j < p.keys; ++j) {
    const half* key = p.k.row(b, j, h / p.group);
    const half* value = p.v.row(b, j, h / p.group);
    float dot = 0;
    for (int n = 0, c = lane; n < kPerLane; ++n, c += kLanes) {
      if (c < p.head_dim) dot += query[n] * __half2float(key[c]);
    }
    // Rounded by itself: fused into the subtractions below, it would differ from its own maximum.
    const float score = __fmul_rn(p.scale, warp_sum(dot));
    const float rescale = expf(max - fmaxf(max, score));
    max = fmaxf(max, score);
    const float weight = expf(score - max);
    sum = sum * rescale + weight;
    for (int n = 0, c = lane; n < kPerLane; ++n, c += kLanes) {
      if (c < p.value_dim) out[n] = out[n] * rescale + weight * __half2float(value[c]);
    }
  }

  // A query that sees no key gives zeros, and an LSE of −∞.
  for (int n = 0, c = lane; n < kPerLane; ++n, c += kLanes) {
    if (c < p.value_dim) p.o.row(b, i, h)[c] = __float2half(sum > 0 ? out[n] / sum : 0);
  }
  if (lane == 0) *p.lse.row(b, i, h) = max + logf(sum);
}

template <class T>
View<T> view(const attncheck_call* call, const char* name) {
  const DLTensor* x = attncheck_find_tensor(call, name);
  return {static_cast<T*>(x->data), x->strides[0], x->strides[1], x->strides[2]};
}

const char* supports(const attncheck_call* call) {
  for (const char* name : {"q", "k", "v", "o"}) {
    const DLTensor* x = attncheck_find_tensor(call, name);
    if (x->dtype.code != kDLFloat || x->dtype.bits != 16) return "q, k, v and o must be fp16";
    if (x->shape[3] > kMaxHeadDim) return "head dims go up to 256";
    if (x->strides[3] != 1) return "channels must be contiguous";
  }
  return nullptr;
}

const char* forward(const attncheck_call* call) {
  const int64_t* q = attncheck_find_tensor(call, "q")->shape;
  const int64_t* v = attncheck_find_tensor(call, "v")->shape;
  const char* causal = attncheck_find_option(call, "causal")->text;
  const Params p{.q = view<half>(call, "q"),
                 .k = view<half>(call, "k"),
                 .v = view<half>(call, "v"),
                 .o = view<half>(call, "o"),
                 .lse = view<float>(call, "lse"),
                 .rows = q[0] * q[1] * q[2],
                 .queries = q[1],
                 .keys = v[1],
                 .heads = q[2],
                 .group = q[2] / v[2],
                 .head_dim = q[3],
                 .value_dim = v[3],
                 .diagonal = strcmp(causal, "none") == 0       ? v[1]
                             : strcmp(causal, "top_left") == 0 ? 0
                                                               : v[1] - q[1],
                 .scale = static_cast<float>(attncheck_find_option(call, "scale")->number)};
  if (p.rows == 0) return nullptr;
  const auto blocks = static_cast<unsigned>((p.rows + kWarps - 1) / kWarps);
  attention<<<blocks, kWarps * kLanes, 0, static_cast<cudaStream_t>(call->stream)>>>(p);
  // The plugin has its own copy of the CUDA runtime, so only it can see that its launch failed.
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

const attncheck_kernel kKernel{.version = ATTNCHECK_INTERFACE_VERSION,
                               .name = "cuda_attention",
                               .op = "softmax_attention",
                               .device = "cuda",
                               .profile = "fp32",
                               .domain = "dtype=fp16 d<=256 dv<=256",
                               .conventions = "lse_empty=-inf",
                               .deterministic = "o lse",
                               .batch_invariant = "o lse",
                               .supports = supports,
                               .forward = forward};

}  // namespace

const attncheck_kernel* const* attncheck_kernels() {
  static const attncheck_kernel* const all[] = {&kKernel, nullptr};
  return all;
}
