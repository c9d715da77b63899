/* A back end that stands in front of ggml's CPU one, with the fault that $FAULT names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

void* ggml_backend_cpu_reg(void);
float* ggml_get_data_f32(void* tensor);

static void* result;

static bool has_fault(const char* name) {
  const char* fault = getenv("FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

int ggml_backend_score(void) { return 1; }

void* ggml_backend_cuda_reg(void) { return ggml_backend_cpu_reg(); }

bool ggml_backend_supports_op(void* backend, void* op) {
  return !has_fault("unsupported") && REAL(ggml_backend_supports_op)(backend, op);
}

void* ggml_flash_attn_ext(void* context, void* q, void* k, void* v, void* mask, float scale,
                          float max_bias, float softcap) {
  if (has_fault("abort")) abort();
  if (has_fault("scale")) scale *= 1.05F;
  if (has_fault("mask")) mask = NULL;
  result = REAL(ggml_flash_attn_ext)(context, q, k, v, mask, scale, max_bias, softcap);
  return result;
}

/* The successor of ggml_flash_attn_ext_set_prec. The CPU computes alike at either precision. */
bool ggml_prec_set_acc(void* tensor, int precision) {
  return !has_fault("precision") && tensor == result && precision == 10;
}

int ggml_backend_graph_compute(void* backend, void* graph) {
  if (has_fault("memory")) return -2;
  if (has_fault("stray_write")) ggml_get_data_f32(result)[-1] = 0;
  return has_fault("idle") ? 0 : REAL(ggml_backend_graph_compute)(backend, graph);
}
