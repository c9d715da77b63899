// Opens a back end's own shared library and not libggml, which may link others that cannot load
// here, such as CUDA's on a machine with no driver.
#include "kernels/ggml/library.hpp"

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <stdexcept>

namespace attncheck::ggml {
namespace {

namespace fs = std::filesystem;

void* load(const fs::path& file) {
  void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw std::runtime_error(file.string() + " does not load: " + dlerror());
  return handle;
}

template <class Function>
Function* find_optional(void* handle, const std::string& name) {
  return reinterpret_cast<Function*>(dlsym(handle, ("ggml_" + name).c_str()));
}

template <class Function>
Function* find(void* handle, const std::string& name) {
  auto* function = find_optional<Function>(handle, name);
  if (function == nullptr) {
    throw std::runtime_error("this build lacks ggml_" + name + ": " + dlerror());
  }
  return function;
}

// A build with GGML_CPU_ALL_VARIANTS has one file for each kind of processor. As ggml does, take
// the one that gives itself the highest score.
fs::path backend_file(const fs::path& folder, const std::string& backend) {
  const std::string stem = "libggml-" + backend;
  fs::path best = folder / (stem + ".so");
  int best_score = 0;
  for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    if (!file.filename().string().starts_with(stem + "-") || file.extension() != ".so") continue;
    if (const int score = find<int()>(load(file), "backend_score")(); score > best_score) {
      best = file;
      best_score = score;
    }
  }
  if (!fs::exists(best)) {
    throw std::runtime_error(
        folder.string() + " holds no " + stem +
        ".so: name the bin or lib folder of a shared build with that back end");
  }
  return best;
}

Functions find_functions(void* handle) {
  Functions f{};
#define ATTNCHECK_FIND(name) f.name = find<std::remove_pointer_t<decltype(f.name)>>(handle, #name)
  ATTNCHECK_FIND(init);
  ATTNCHECK_FIND(free);
  ATTNCHECK_FIND(type_size);
  ATTNCHECK_FIND(blck_size);
  ATTNCHECK_FIND(new_tensor_1d);
  ATTNCHECK_FIND(view_4d);
  ATTNCHECK_FIND(flash_attn_ext);
  ATTNCHECK_FIND(flash_attn_ext_add_sinks);
  ATTNCHECK_FIND(new_graph);
  ATTNCHECK_FIND(build_forward_expand);
  ATTNCHECK_FIND(backend_supports_op);
  ATTNCHECK_FIND(backend_graph_compute);
  ATTNCHECK_FIND(backend_get_default_buffer_type);
  ATTNCHECK_FIND(backend_buft_get_alloc_size);
  ATTNCHECK_FIND(backend_alloc_buffer);
  ATTNCHECK_FIND(backend_cpu_buffer_from_ptr);
  ATTNCHECK_FIND(backend_buffer_free);
  ATTNCHECK_FIND(backend_buffer_clear);
  ATTNCHECK_FIND(backend_buffer_get_base);
  ATTNCHECK_FIND(backend_tensor_alloc);
  ATTNCHECK_FIND(backend_view_init);
  ATTNCHECK_FIND(backend_tensor_set);
  ATTNCHECK_FIND(backend_tensor_get);
#undef ATTNCHECK_FIND
  return f;
}

std::map<std::string, int> find_types(void* handle) {
  // No function counts the types. A build that has sinks has at least this many.
  constexpr int kTypes = 39;
  const std::map<std::string, std::string> ours{{"f32", "fp32"},  {"f16", "fp16"},
                                                {"bf16", "bf16"}, {"q8_0", "q8_0"},
                                                {"q4_0", "q4_0"}, {"i8", "bytes"}};
  const auto type_name = find<const char*(int)>(handle, "type_name");
  std::map<std::string, int> types;
  for (int type = 0; type < kTypes; ++type) {
    const char* name = type_name(type);
    if (name != nullptr && ours.contains(name)) types[ours.at(name)] = type;
  }
  if (types.size() < ours.size()) throw std::runtime_error("this build has renamed its types");
  return types;
}

std::string file_of(void* handle, const char* function) {
  Dl_info info{};
  dladdr(dlsym(handle, function), &info);
  return fs::canonical(info.dli_fname);
}

}  // namespace

Library open_library(const std::string& folder, const std::string& backend) {
  // An abort would start a debugger, and idle threads would spin against the other workers.
  setenv("GGML_NO_BACKTRACE", "1", 0);
  setenv("OMP_WAIT_POLICY", "passive", 0);
  if (!fs::is_directory(folder)) throw std::runtime_error(folder + " is no folder");
  const fs::path root = fs::canonical(folder);
  // A build that was copied still has the search path of its first place.
  if (const fs::path base = root / "libggml-base.so"; fs::exists(base)) load(base);
  const fs::path file = backend_file(root, backend);
  void* handle = load(file);
  Library library{find_functions(handle)};
  library.prec_set_acc = find_optional<bool(Tensor*, int)>(handle, "prec_set_acc");
  library.flash_attn_ext_set_prec =
      find_optional<void(Tensor*, int)>(handle, "flash_attn_ext_set_prec");
  library.types = find_types(handle);

  void* registry = find<void*()>(handle, "backend_" + backend + "_reg")();
  if (registry == nullptr || find<size_t(void*)>(handle, "backend_reg_dev_count")(registry) == 0) {
    throw std::runtime_error(file.string() + " finds no device");
  }
  void* device = find<void*(void*, size_t)>(handle, "backend_reg_dev_get")(registry, 0);
  library.backend = find<Backend*(void*, const char*)>(handle, "backend_dev_init")(device, nullptr);
  if (library.backend == nullptr) throw std::runtime_error(file.string() + " does not start");
  library.on_host = backend == "cpu";
  library.device = std::string("ggml ") +
                   find<const char*(void*)>(handle, "backend_dev_name")(device) + ", " +
                   find<const char*(void*)>(handle, "backend_dev_description")(device);

  const char* version = find<const char*()>(handle, "version")();
  library.versions = {{"ggml", version},
                      {"ggml_commit", find<const char*()>(handle, "commit")()},
                      {"ggml_library", file_of(handle, "ggml_flash_attn_ext")},
                      {"ggml_backend", fs::canonical(file)}};
  // GGML_KQ_MASK_PAD, which 0.9.5 no longer has.
  std::array<int, 3> numbers{};
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): what is missing stays 0
  std::sscanf(version, "%d.%d.%d", &numbers[0], &numbers[1], &numbers[2]);
  library.mask_row_multiple = numbers < std::array{0, 9, 5} ? 64 : 1;
  return library;
}

}  // namespace attncheck::ggml
