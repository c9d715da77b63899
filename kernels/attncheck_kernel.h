/* The C interface between attncheck and a kernel under test. docs/plugins.md explains it. */
#ifndef ATTNCHECK_KERNEL_H
#define ATTNCHECK_KERNEL_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTNCHECK_INTERFACE_VERSION 1

/* Axes come in the order of the kernel's `layout`. `strides` is never NULL and counts elements,
 * `data` points at the first element, and `byte_offset` is 0. */
typedef struct attncheck_tensor {
  const char* name;
  DLTensor tensor;
} attncheck_tensor;

/* Every option of the operator is present, with its default filled in. */
typedef struct attncheck_option {
  const char* name;
  const char* text; /* "bottom_right", "0.125" */
  double number;    /* the value of a numeric option, else 0 */
} attncheck_option;

/* One case. `forward` and `backward` get the same tensors and the same workspace. The upstream
 * gradient (`do`) is present when any gradient is wanted, and a gradient (`dq`) when it is. */
typedef struct attncheck_call {
  const attncheck_tensor* tensors;
  size_t tensor_count;
  const attncheck_option* options;
  size_t option_count;
  void* workspace; /* 256-byte aligned, filled with NaN before `forward` */
  size_t workspace_bytes;
  void* stream;      /* the cudaStream_t to launch on; NULL on the host */
  uint64_t schedule; /* seeds the host executor's scheduler */
} attncheck_call;

/* Returned texts must stay valid until the kernel's next call. Any pointer but `name`, `op`,
 * `device` and `forward` may be NULL. */
typedef struct attncheck_kernel {
  uint32_t version; /* ATTNCHECK_INTERFACE_VERSION */
  const char* name;
  const char* summary;
  const char* op;      /* "softmax_attention" */
  const char* device;  /* "cuda" or "host" */
  const char* profile; /* what it rounds, as in "tensor_core+scaled_query"; NULL: the default */
  const char* domain;  /* what it is for, as in "dtype=fp16,bf16 d<=256"; NULL: everything */
  const char* layout;  /* the order of the axes, in shapes and by default in memory; NULL: "bthd" */
  /* Space-separated, as in "lse_base=2 lse_empty=inf". `lse=none` says that no LSE is written. */
  const char* conventions;
  const char* deterministic;   /* tensors that are bit-equal on every rerun, as in "o lse dk dv" */
  const char* batch_invariant; /* tensors whose bits do not depend on the rest of the batch */

  /* NULL when the kernel takes this case, else the reason. Data pointers must not be read. */
  const char* (*supports)(const attncheck_call* call);
  size_t (*workspace_bytes)(const attncheck_call* call);
  /* NULL on success, else what went wrong. The caller synchronises. */
  const char* (*forward)(const attncheck_call* call);
  const char* (*backward)(const attncheck_call* call);
} attncheck_kernel;

/* What a plugin exports: its kernels, ended by NULL. */
__attribute__((visibility("default"))) const attncheck_kernel* const* attncheck_kernels(void);

/* The tensor of that name, or NULL. */
static inline const DLTensor* attncheck_find_tensor(const attncheck_call* call, const char* name) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    if (strcmp(call->tensors[i].name, name) == 0) return &call->tensors[i].tensor;
  }
  return NULL;
}

/* The option of that name, or NULL. */
static inline const attncheck_option* attncheck_find_option(const attncheck_call* call,
                                                            const char* name) {
  for (size_t i = 0; i < call->option_count; ++i) {
    if (strcmp(call->options[i].name, name) == 0) return &call->options[i];
  }
  return NULL;
}

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
