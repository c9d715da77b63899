/* A small fp32 kernel that the environment changes, as a commit would change a real one:
 *   WRONG    the last row is doubled when there are more than 16 queries
 *   REFUSE   it refuses more than 16 queries, and gives the variable's text as the reason
 *   ERROR    it fails with the variable's text
 *   SLOPPY   each output is off by up to this many fp32 epsilons, differently under each schedule
 *   MOODY    under half of the schedules, it is four times as sloppy
 *   RENAMED  its plugin holds two kernels, and this is the name of the second
 *   MARK     it makes this file after 20 calls, and then waits, so that a test can kill the run
 *   WORN     a call makes this file, and once it is there the plugin crashes as it is loaded */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/attncheck_kernel.h"

static float* row_of(const DLTensor* x, int64_t b, int64_t t, int64_t h) {
  return (float*)x->data + b * x->strides[0] + t * x->strides[1] + h * x->strides[2];
}

/* Between -1 and 1. */
static double noise(uint64_t* state) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (double)(*state >> 11) * 0x1p-52 - 1;
}

static const char* supports(const attncheck_call* call) {
  const int64_t* q = attncheck_find_tensor(call, "q")->shape;
  const int64_t* v = attncheck_find_tensor(call, "v")->shape;
  if (v[1] < 1 || v[1] > 64 || v[2] != q[2] || v[3] != q[3]) return "outside its domain";
  return q[1] > 16 ? getenv("REFUSE") : NULL;
}

static void touch(const char* path) {
  FILE* file = path ? fopen(path, "w") : NULL;
  if (file) fclose(file);
}

static void wait_to_be_killed(void) {
  static int calls = 0;
  const char* mark = getenv("MARK");
  if (!mark || ++calls < 20) return;
  touch(mark);
  sleep(5);
}

static const char* forward(const attncheck_call* call) {
  const DLTensor* q = attncheck_find_tensor(call, "q");
  const DLTensor* k = attncheck_find_tensor(call, "k");
  const DLTensor* v = attncheck_find_tensor(call, "v");
  const DLTensor* o = attncheck_find_tensor(call, "o");
  const double scale = attncheck_find_option(call, "scale")->number;
  const int64_t queries = q->shape[1], heads = q->shape[2], d = q->shape[3], keys = k->shape[1];
  const char* sloppy = getenv("SLOPPY");
  uint64_t state = call->schedule;
  double slop = sloppy ? strtod(sloppy, NULL) * 0x1p-23 : 0;
  if (getenv("MOODY") && sin(1e6 * noise(&state)) > 0) slop *= 4;
  touch(getenv("WORN"));
  wait_to_be_killed();
  for (int64_t row = 0; row < q->shape[0] * queries * heads; ++row) {
    const int64_t b = row / heads / queries, t = row / heads % queries, h = row % heads;
    double scores[64], top = -INFINITY, total = 0;
    for (int64_t j = 0; j < keys; ++j) {
      scores[j] = 0;
      for (int64_t i = 0; i < d; ++i)
        scores[j] += scale * row_of(q, b, t, h)[i] * row_of(k, b, j, h)[i];
      top = fmax(top, scores[j]);
    }
    for (int64_t j = 0; j < keys; ++j) total += scores[j] = exp(scores[j] - top);
    const int wrong = getenv("WRONG") && queries > 16 && t == queries - 1;
    for (int64_t i = 0; i < d; ++i) {
      double sum = 0;
      for (int64_t j = 0; j < keys; ++j) sum += scores[j] * row_of(v, b, j, h)[i];
      row_of(o, b, t, h)[i] = (float)(sum / total * (1 + wrong + slop * noise(&state)));
    }
  }
  return getenv("ERROR");
}

const attncheck_kernel* const* attncheck_kernels(void) {
  static const attncheck_kernel first = {
      .version = ATTNCHECK_INTERFACE_VERSION,
      .name = "first",
      .op = "softmax_attention",
      .device = "host",
      .profile = "fp32",
      .domain =
          "dtype=fp32 mixed=0 unit_stride=1 causal=none b<=2 hq<=2 hkv=hq tq<=40 tk>=2 "
          "tk<=64 d<=32 dv=d",
      .layout = "bthd", /* with nothing left to learn, it is called only for its cases */
      .conventions = "lse=none",
      .supports = supports,
      .forward = forward};
  static attncheck_kernel second;
  static const attncheck_kernel* list[] = {&first, NULL, NULL};
  const char* worn = getenv("WORN");
  if (worn && access(worn, F_OK) == 0) abort();
  second = first;
  second.name = getenv("RENAMED");
  if (second.name) list[1] = &second;
  return list;
}
