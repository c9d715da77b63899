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

/* Axes come in the order of the kernel's `layout`, unless the operator fixes it, as for a bias.
 * `strides` is never NULL and counts elements, `data` points at the first element, and
 * `byte_offset` is 0. A quantised tensor is uint8, with the bytes of its blocks as its last axis.
 */
typedef struct attncheck_tensor {
  const char* name;
  DLTensor tensor;
  const char* dtype; /* "fp32", "fp16", "bf16", "fp8", "q8_0", "q4_0", "bool" or "int32" */
} attncheck_tensor;

/* The DLPack type codes of "bool" and "fp8", which its older headers lack. */
#define ATTNCHECK_DL_BOOL 6
#define ATTNCHECK_DL_FLOAT8_E4M3FN 10

/* Every option of the operator is present, with its default filled in, and so are the case's
 * dimensions ("tq") and its "seed". */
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
  /* The opt-in options and cache dtypes that it reads, as in "softcap varlen fp8". It is given no
   * others. */
  const char* options;
  const char* layout; /* the order of the axes, in shapes and by default in memory; NULL: "bthd" */
  /* Space-separated, as in "lse_base=2 lse_empty=inf". `lse=none` says that no LSE is written. */
  const char* conventions;
  const char* deterministic;   /* tensors that are bit-equal on every rerun, as in "o lse dk dv" */
  const char* batch_invariant; /* tensors whose bits do not depend on the rest of the batch */
  const char* bit_equal;       /* other changes that keep those bits, as in "page varlen" */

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
