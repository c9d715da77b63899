// Finds a kernel of the C interface, bundled or in a plugin, and the device to run it on.
#include "harness/worker/load.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "harness/adapters.hpp"
#include "kernels/bundled.hpp"
#include "kernels/ggml/adapter.hpp"

namespace attncheck::inline harness {
namespace {

using Kernels = std::vector<const attncheck_kernel*>;

void check_descriptor(const std::string& path, const attncheck_kernel& kernel) {
  if (kernel.version != ATTNCHECK_INTERFACE_VERSION) {
    throw UsageError(fmt::format(
        "the plugin {} has interface version {}, and this attncheck takes version {}: set .version "
        "to ATTNCHECK_INTERFACE_VERSION, and build it with this attncheck's header",
        path, kernel.version, ATTNCHECK_INTERFACE_VERSION));
  }
  if (!kernel.name || !kernel.op || !kernel.device || !kernel.forward) {
    throw UsageError(fmt::format("a kernel in {} lacks one of name, op, device and forward", path));
  }
  if (!contains({"cuda", "host"}, kernel.device)) {
    throw unknown_name("device in " + path, kernel.device, {"cuda", "host"});
  }
}

struct Library {
  Kernels kernels;
  RecordLaunches record;  // null without a host executor
};

// It stays loaded for the life of the worker.
Library open_plugin(const std::string& path) {
  if (!std::filesystem::is_regular_file(path)) {
    throw UsageError(fmt::format("the plugin {} does not exist", path));
  }
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw UsageError(fmt::format("the plugin {} does not load: {}", path, dlerror()));
  const auto list =
      reinterpret_cast<decltype(&attncheck_kernels)>(dlsym(library, "attncheck_kernels"));
  if (!list) {
    throw UsageError(fmt::format(
        "the plugin {} does not export attncheck_kernels(), which attncheck_kernel.h declares",
        path));
  }
  Kernels kernels;
  for (const auto* each = list(); each && *each; ++each) {
    check_descriptor(path, **each);
    kernels.push_back(*each);
  }
  if (kernels.empty()) throw UsageError(fmt::format("the plugin {} lists no kernel", path));
  return {kernels, reinterpret_cast<RecordLaunches>(dlsym(library, "attncheck_record_launches"))};
}

std::string from_environment(const char* variable, const char* fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : fallback;
}

// The adapter takes its tensors in host memory, and moves them to ggml's device itself.
LoadedKernel load_ggml(const std::string& name, const std::string& device) {
  const size_t colon = name.find(':', name.find(':') + 1);
  const std::string adapter = name.substr(0, colon);
  find_named(adapters(), "adapter", adapter);
  const bool cuda = adapter == "ggml:cuda";
  if (device == (cuda ? "host" : "cuda")) {
    throw EnvironmentError(fmt::format("{} is not built for {}", adapter, device));
  }
  const std::string folder =
      colon == std::string::npos ? from_environment("ATTNCHECK_GGML", "") : name.substr(colon + 1);
  if (folder.empty()) {
    throw EnvironmentError(fmt::format(
        "{0} needs the folder that holds ggml's shared libraries: set ATTNCHECK_GGML, or write "
        "{0}:FOLDER",
        adapter));
  }
  const std::string precision = from_environment("ATTNCHECK_GGML_PREC", "f32");
  if (!contains({"f32", "default"}, precision)) {
    throw unknown_name("value of ATTNCHECK_GGML_PREC", precision, {"f32", "default"});
  }
  try {
    const ggml::Adapter opened =
        ggml::open_adapter({.folder = folder, .cuda = cuda, .f32_precision = precision == "f32"});
    return {.kernel = opened.kernel,
            .device = open_host(),
            .adapter_device = opened.device,
            .versions = opened.versions};
  } catch (const std::runtime_error& error) {
    throw EnvironmentError(fmt::format("{}: {}", adapter, error.what()));
  }
}

}  // namespace

LoadedKernel load_kernel(const std::string& name, const std::string& device) {
  if (name.starts_with("ggml:")) return load_ggml(name, device);
  const size_t selector = name.ends_with(".so") ? std::string::npos : name.rfind(".so:");
  const bool plugin = name.ends_with(".so") || selector != std::string::npos;
  const std::string path = selector == std::string::npos ? name : name.substr(0, selector + 3);
  const Library library =
      plugin ? open_plugin(path) : Library{bundled_kernels(), host::attncheck_record_launches};
  const Kernels& kernels = library.kernels;
  std::vector<std::string> names;
  for (const attncheck_kernel* kernel : kernels) {
    if (!contains(names, kernel->name)) names.emplace_back(kernel->name);
  }
  const bool whole_plugin = plugin && selector == std::string::npos;
  if (whole_plugin && names.size() > 1) return {.choices = names};
  const std::string wanted = whole_plugin ? names[0] : plugin ? name.substr(selector + 4) : name;
  if (!contains(names, wanted)) throw unknown_name("kernel", wanted, names);

  const auto built_for = [&](std::string_view kind) -> const attncheck_kernel* {
    const auto found = std::ranges::find_if(kernels, [&](const auto* kernel) {
      return kernel->name == wanted && kernel->device == kind;
    });
    return found == kernels.end() ? nullptr : *found;
  };
  // A bundled kernel is meant for the GPU even in a build that lacks its CUDA half.
  const bool wants_gpu = device == "cuda" || (device == "auto" && (built_for("cuda") || !plugin));
  std::unique_ptr<Device> gpu = wants_gpu ? open_cuda() : nullptr;
  if (!gpu && (device == "cuda" || (device == "auto" && !built_for("host")))) {
    throw EnvironmentError(fmt::format("{} was to run on a GPU, and this machine has none", name));
  }
  const char* kind = gpu ? "cuda" : "host";
  if (!built_for(kind)) throw EnvironmentError(fmt::format("{} is not built for {}", name, kind));
  if (const char* why = gpu_obstacle(name)) {
    throw EnvironmentError(fmt::format("{} cannot run here: {}", name, why));
  }
  return {.kernel = built_for(kind),
          .device = gpu ? std::move(gpu) : open_host(library.record),
          .bundled = !plugin};
}

}  // namespace attncheck::inline harness
