// One back end of a ggml build, loaded at run time. Functions are found by name, and every struct
// but ggml_init_params stays opaque.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace attncheck::ggml {

struct Backend;
struct Buffer;
struct ComputeGraph;
struct Context;
struct Tensor;

struct InitParams {
  size_t mem_size;
  void* mem_buffer;
  bool no_alloc;
};

// Each is ggml's function of that name, after "ggml_". An int is an enum.
struct Functions {
  Context* (*init)(InitParams);
  void (*free)(Context*);
  size_t (*type_size)(int type);
  int64_t (*blck_size)(int type);
  Tensor* (*new_tensor_1d)(Context*, int type, int64_t);
  Tensor* (*view_4d)(Context*, Tensor*, int64_t, int64_t, int64_t, int64_t, size_t nb1, size_t nb2,
                     size_t nb3, size_t offset);
  Tensor* (*flash_attn_ext)(Context*, Tensor* q, Tensor* k, Tensor* v, Tensor* mask, float scale,
                            float max_bias, float softcap);
  void (*flash_attn_ext_add_sinks)(Tensor*, Tensor* sinks);
  ComputeGraph* (*new_graph)(Context*);
  void (*build_forward_expand)(ComputeGraph*, Tensor*);
  bool (*backend_supports_op)(Backend*, const Tensor*);
  int (*backend_graph_compute)(Backend*, ComputeGraph*);
  void* (*backend_get_default_buffer_type)(Backend*);
  size_t (*backend_buft_get_alloc_size)(void* buffer_type, const Tensor*);
  Buffer* (*backend_alloc_buffer)(Backend*, size_t);
  Buffer* (*backend_cpu_buffer_from_ptr)(void*, size_t);
  void (*backend_buffer_free)(Buffer*);
  void (*backend_buffer_clear)(Buffer*, uint8_t);
  void* (*backend_buffer_get_base)(Buffer*);
  int (*backend_tensor_alloc)(Buffer*, Tensor*, void* address);
  int (*backend_view_init)(Tensor*);
  void (*backend_tensor_set)(Tensor*, const void*, size_t offset, size_t size);
  void (*backend_tensor_get)(const Tensor*, void*, size_t offset, size_t size);
};

// It stays loaded for the life of the process.
struct Library : Functions {
  // ggml 0.24 replaces the second with the first. Either is null in a build that lacks it.
  bool (*prec_set_acc)(Tensor*, int precision);
  void (*flash_attn_ext_set_prec)(Tensor*, int precision);
  Backend* backend;
  bool on_host;
  std::map<std::string, int> types;  // by attncheck's names, and "bytes"
  int64_t mask_row_multiple;
  std::string device;
  std::map<std::string, std::string> versions;
};

// `backend` is "cpu" or "cuda". Throws std::runtime_error.
Library open_library(const std::string& folder, const std::string& backend);

}  // namespace attncheck::ggml
