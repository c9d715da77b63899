/* Softmax attention in plain C, forward only, as a plugin that runs without a GPU. */
#include <attncheck_kernel.h>
#include <math.h>

/* The first element of token t and head h of batch entry b. */
static float* row(const DLTensor* x, int64_t b, int64_t t, int64_t h) {
  return (float*)x->data + b * x->strides[0] + t * x->strides[1] + h * x->strides[2];
}

static double dot(const float* q, const float* k, int64_t head_dim) {
  double sum = 0;
  for (int64_t c = 0; c < head_dim; ++c) sum += (double)q[c] * k[c];
  return sum;
}

enum { kMaxHeadDim = 128 };

static void attend(const attncheck_call* call, int64_t b, int64_t i, int64_t h) {
  const DLTensor* q = attncheck_find_tensor(call, "q");
  const DLTensor* k = attncheck_find_tensor(call, "k");
  const DLTensor* v = attncheck_find_tensor(call, "v");
  const double scale = attncheck_find_option(call, "scale")->number;
  const char* causal = attncheck_find_option(call, "causal")->text;
  const int64_t kv_head = h / (q->shape[2] / k->shape[2]);
  const int64_t keys = k->shape[1];
  const int64_t last = strcmp(causal, "none") == 0       ? keys
                       : strcmp(causal, "top_left") == 0 ? i
                                                         : i + keys - q->shape[1];

  /* Online softmax: the sums so far are rescaled whenever the maximum rises. */
  double max = -INFINITY, sum = 0, out[kMaxHeadDim] = {0};
  for (int64_t j = 0; j <= last && j < keys; ++j) {
    const double score = scale * dot(row(q, b, i, h), row(k, b, j, kv_head), q->shape[3]);
    const double rescale = exp(max - fmax(max, score));
    max = fmax(max, score);
    const double weight = exp(score - max);
    const float* value = row(v, b, j, kv_head);
    sum = sum * rescale + weight;
    for (int64_t c = 0; c < v->shape[3]; ++c) out[c] = out[c] * rescale + weight * value[c];
  }
  float* o = row(attncheck_find_tensor(call, "o"), b, i, h);
  for (int64_t c = 0; c < v->shape[3]; ++c) o[c] = sum > 0 ? (float)(out[c] / sum) : 0;
}

static const char* supports(const attncheck_call* call) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    const DLTensor* x = &call->tensors[i].tensor;
    if (x->dtype.bits != 32) return "every tensor must be fp32";
    if (x->shape[3] > kMaxHeadDim) return "head dims go up to 128";
    if (x->strides[3] != 1) return "channels must be contiguous";
  }
  return NULL;
}

static const char* forward(const attncheck_call* call) {
  const int64_t* shape = attncheck_find_tensor(call, "q")->shape;
  for (int64_t b = 0; b < shape[0]; ++b) {
    for (int64_t i = 0; i < shape[1]; ++i) {
      for (int64_t h = 0; h < shape[2]; ++h) attend(call, b, i, h);
    }
  }
  return NULL;
}

static const attncheck_kernel kKernel = {
    .version = ATTNCHECK_INTERFACE_VERSION,
    .name = "host_attention",
    .op = "softmax_attention",
    .device = "host",
    .profile = "fp32",
    .domain = "dtype=fp32 d<=128 dv<=128",
    .conventions = "lse=none",
    .deterministic = "o",
    .batch_invariant = "o",
    .supports = supports,
    .forward = forward,
};

const attncheck_kernel* const* attncheck_kernels(void) {
  static const attncheck_kernel* const all[] = {&kKernel, NULL};
  return all;
}
