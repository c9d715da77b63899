// Finds a kernel of the C interface, bundled or in a plugin, and the device to run it on.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "harness/worker/device.hpp"
#include "kernels/attncheck_kernel.h"

namespace attncheck::inline harness {

struct LoadedKernel {
  std::vector<std::string> choices;  // instead of a kernel, when a plugin has several names
  const attncheck_kernel* kernel = nullptr;
  std::unique_ptr<Device> device;
  bool bundled = false;
  // Of an adapter, whose library has a device of its own and allocates the outputs.
  std::string adapter_device;
  std::map<std::string, std::string> versions;
};

// `name` is a bundled name, ggml:BACKEND[:FOLDER], path.so or path.so:name; `device` is auto, cuda
// or host. Throws UsageError and EnvironmentError.
LoadedKernel load_kernel(const std::string& name, const std::string& device);

}  // namespace attncheck::inline harness
