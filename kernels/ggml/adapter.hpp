// ggml_flash_attn_ext of the user's own ggml build, as a kernel. docs/ggml.md explains the mapping.
#pragma once

#include <map>
#include <string>

#include "kernels/attncheck_kernel.h"

namespace attncheck::ggml {

struct Request {
  std::string folder;  // of the shared libraries
  bool cuda;
  bool f32_precision;  // GGML_PREC_F32, as llama.cpp sets it
};

struct Adapter {
  // Its tensors lie in host memory on both back ends, and hold their data by the time of
  // `supports`.
  const attncheck_kernel* kernel;
  std::string device;
  std::map<std::string, std::string> versions;
};

// Once in a process. Throws std::runtime_error where the build or its device cannot be used.
Adapter open_adapter(const Request& request);

}  // namespace attncheck::ggml
