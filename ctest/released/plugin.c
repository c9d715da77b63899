/* A plugin built against the copy of release 0.1.0's header in this folder. It uses every field of
 * the interface that a host kernel can. With WRONG set, it doubles the third row of the output. */
#include <math.h>
#include <stdlib.h>

#include "attncheck_kernel.h"

/* The row of token t, in the one sequence and head that the domain allows. */
static float* row(const attncheck_call* call, const char* name, int64_t t) {
  const DLTensor* x = attncheck_find_tensor(call, name);
  return x ? (float*)x->data + t * x->strides[2] : NULL;
}

static int64_t size(const attncheck_call* call, const char* name) {
  return strtoll(attncheck_find_option(call, name)->text, NULL, 10);
}

static double dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += (double)a[i] * b[i];
  return sum;
}

static const char* supports(const attncheck_call* call) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    if (strcmp(call->tensors[i].dtype, "fp32") != 0) return "only fp32";
  }
  if (size(call, "b") != 1 || size(call, "hq") != 1) return "one sequence and one head only";
  if (size(call, "tq") < 1 || size(call, "tk") < 1) return "an empty sequence";
  if (size(call, "dv") != size(call, "d")) return "dv is not d";
  return size(call, "tk") > 8 ? "more than 8 keys" : NULL;
}

/* The attention weights, which the backward pass turns into the gradients of the scores. */
static size_t workspace_bytes(const attncheck_call* call) {
  return size(call, "tq") * size(call, "tk") * sizeof(double);
}

/* out[i] = factor * sum over j of weights[i, j] * in[j], or of weights[j, i] if transposed. */
static void multiply(const attncheck_call* call, const char* out, const char* in, int transposed,
                     double factor) {
  const double* weights = call->workspace;
  const int64_t tq = size(call, "tq"), tk = size(call, "tk"), d = size(call, "d");
  for (int64_t i = 0; row(call, out, 0) && i < (transposed ? tk : tq); ++i) {
    for (int64_t c = 0; c < d; ++c) {
      double sum = 0;
      for (int64_t j = 0; j < (transposed ? tq : tk); ++j)
        sum += weights[transposed ? j * tk + i : i * tk + j] * row(call, in, j)[c];
      row(call, out, i)[c] = (float)(factor * sum);
    }
  }
}

static const char* forward(const attncheck_call* call) {
  if (call->stream || call->workspace_bytes < workspace_bytes(call)) return "a misread call";
  const int64_t tq = size(call, "tq"), tk = size(call, "tk"), d = size(call, "d");
  const double scale = attncheck_find_option(call, "scale")->number;
  for (int64_t i = 0; i < tq; ++i) {
    double *p = (double*)call->workspace + i * tk, top = -INFINITY, total = 0;
    for (int64_t j = 0; j < tk; ++j)
      top = fmax(top, p[j] = scale * dot(row(call, "q", i), row(call, "k", j), d));
    for (int64_t j = 0; j < tk; ++j) total += p[j] = exp(p[j] - top);
    for (int64_t j = 0; j < tk; ++j) p[j] /= total;
    *row(call, "lse", i) = (float)(top / log(2) + log2(total));
  }
  multiply(call, "o", "v", 0, 1);
  for (int64_t c = 0; getenv("WRONG") && tq > 2 && c < d; ++c) row(call, "o", 2)[c] *= 2;
  return NULL;
}

static const char* backward(const attncheck_call* call) {
  const int64_t tq = size(call, "tq"), tk = size(call, "tk"), d = size(call, "d");
  const double scale = attncheck_find_option(call, "scale")->number;
  multiply(call, "dv", "do", 1, 1);
  for (int64_t i = 0; i < tq; ++i) {
    double *p = (double*)call->workspace + i * tk, mean = 0;
    for (int64_t j = 0; j < tk; ++j) mean += p[j] * dot(row(call, "do", i), row(call, "v", j), d);
    for (int64_t j = 0; j < tk; ++j) p[j] *= dot(row(call, "do", i), row(call, "v", j), d) - mean;
  }
  multiply(call, "dq", "k", 0, scale);
  multiply(call, "dk", "q", 1, scale);
  return NULL;
}

const attncheck_kernel* const* attncheck_kernels(void) {
  static const attncheck_kernel kernel = {
      .version = ATTNCHECK_INTERFACE_VERSION,
      .name = "released",
      .summary = "one head of softmax attention",
      .op = "softmax_attention",
      .device = "host",
      .profile = "fp32",
      .domain =
          "dtype=fp32 mixed=0 unit_stride=1 causal=none b=1 hq=1 hkv=1 tq>=1 tq<=8 tk>=1 tk<=8 "
          "d<=16 dv=d",
      .options = "",
      .layout = "bhtd",
      .conventions = "lse_base=2",
      .deterministic = "all",
      .batch_invariant = "o",
      .bit_equal = "",
      .supports = supports,
      .workspace_bytes = workspace_bytes,
      .forward = forward,
      .backward = backward};
  static const attncheck_kernel* const list[] = {&kernel, NULL};
  return list;
}
