// Starts the Python package as a worker, and tells it the operators' signatures.
#include "harness/python.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"

namespace attncheck::inline harness {
namespace {

using nlohmann::json;

constexpr auto kAdapters = std::to_array<Adapter>({
    {"torch:flash", "PyTorch's scaled_dot_product_attention, held to its flash back end"},
    {"torch:efficient", "the same, held to its memory-efficient back end (GPU)"},
    {"torch:cudnn", "the same, held to its cuDNN back end (GPU)"},
    {"torch:math", "the same, held to its math back end"},
    {"torch:flex", "PyTorch's flex_attention, compiled"},
    {"torch:varlen", "PyTorch's varlen_attn: packed sequences and windows (GPU)"},
    {"jax:xla", "jax.nn.dot_product_attention, by XLA"},
    {"jax:cudnn", "the same, by cuDNN (GPU)"},
    {"ggml:cpu", "ggml_flash_attn_ext of your own ggml build, on its CPU back end"},
    {"ggml:cuda", "the same, on its CUDA back end"},
    {"flash_attn:fa4", "flash-attn-4's flash_attn_func (GPU)"},
    {"flash_attn:fa4_deterministic", "the same, with deterministic=True"},
    {"flash_attn:fa4_varlen", "its flash_attn_varlen_func: packed, padded and paged (GPU)"},
    {"fla:chunk_linear_attn", "FLA's chunked linear_attention (GPU)"},
    {"fla:fused_recurrent_linear_attn", "the same, token by token"},
    {"fla:chunk_retention", "FLA's chunked retention (GPU)"},
    {"fla:fused_recurrent_retention", "the same, token by token"},
    {"fla:chunk_simple_gla", "FLA's chunked simple_gla (GPU)"},
    {"fla:fused_recurrent_simple_gla", "the same, token by token"},
    {"fla:chunk_gla", "FLA's chunked gla (GPU)"},
    {"fla:fused_recurrent_gla", "the same, token by token"},
    {"fla:chunk_hgrn", "FLA's chunked hgrn (GPU)"},
    {"fla:fused_recurrent_hgrn", "the same, token by token"},
    {"fla:chunk_delta_rule", "FLA's chunked delta_rule (GPU)"},
    {"fla:fused_recurrent_delta_rule", "the same, token by token"},
    {"fla:chunk_gated_delta_rule", "FLA's chunked gated_delta_rule (GPU)"},
    {"fla:fused_recurrent_gated_delta_rule", "the same, token by token"},
    {"fla:chunk_kda", "FLA's chunked kda (GPU)"},
    {"fla:fused_recurrent_kda", "the same, token by token"},
    {"fla:chunk_rwkv6", "FLA's chunked rwkv6 (GPU)"},
    {"fla:fused_recurrent_rwkv6", "the same, token by token"},
    {"fla:chunk_rwkv7", "FLA's chunked rwkv7 (GPU)"},
    {"fla:fused_recurrent_rwkv7", "the same, token by token"},
    {"fla:chunk_gsa", "FLA's chunked gsa (GPU)"},
    {"fla:fused_recurrent_gsa", "the same, token by token"},
});

// A wheel has the executable in attncheck/bin/, and a checkout has it in a folder beside python/.
std::string package_parent(const std::filesystem::path& executable) {
  const auto above = executable.parent_path().parent_path();
  for (const auto& package : {above, above / "python" / "attncheck"}) {
    if (std::filesystem::exists(package / "_worker")) return package.parent_path();
  }
  return "";
}

const char* role_name(const Operand& operand) {
  switch (operand.role) {
    case Role::index:
      return "index";
    case Role::observed:
      return "observed";
    case Role::output:
      return "output";
    case Role::statistic:
      return "statistic";
    default:
      return "input";
  }
}

json describe(const Signature& signature) {
  json entry{{"name", signature.name}, {"options", json::array()}, {"ragged", json::array()}};
  for (const Option& option : signature.options) {
    entry["options"].push_back({{"name", option.name},
                                {"choices", option.choices},
                                {"numeric", option.numeric},
                                {"whole", option.whole},
                                {"opt_in", option.opt_in},
                                {"needs", option.needs},
                                {"of_inputs", option.of_inputs}});
  }
  for (const Operand& operand : signature.operands) {
    if (operand.is_backward() || !operand.updates.empty()) continue;
    entry["tensors"].push_back({{"name", operand.name},
                                {"role", role_name(operand)},
                                {"needs", operand.needs},
                                {"cache", operand.cache},
                                {"ragged", ragged_of(signature, operand) != nullptr}});
  }
  for (const auto& [dimension, suffix] : signature.ragged) {
    entry["ragged"].push_back(json::array({suffix, dimension}));
  }
  return entry;
}

// Any other name, such as flash_attn:flash_attn_func, is a module and a function of it.
bool is_meant_as_adapter(const std::string& name) {
  return std::ranges::any_of(std::array{"torch:", "jax:", "fla:", "flash_attn:fa4"},
                             [&](const char* start) { return name.starts_with(start); });
}

}  // namespace

std::span<const Adapter> adapters() { return kAdapters; }

bool is_python(const std::string& name) {
  if (name.starts_with("ggml:")) return false;
  if (name.ends_with(".so") || name.find(".so:") != std::string::npos) return false;
  return name.ends_with(".py") || name.ends_with(".pickle") ||
         (name.find(':') != std::string::npos && !contains(bundled_kernel_names(), name));
}

std::string python_interpreter() {
  const char* named = std::getenv("ATTNCHECK_PYTHON");
  return named != nullptr && *named != '\0' ? named : "python3";
}

std::vector<std::string> python_entry(const std::string& executable, const std::string& module,
                                      const std::string& call, const std::string& on_exception) {
  // The package's folder is searched for the package alone, so that it hides no user's module.
  const std::string start = "import sys\ntry: sys.path.insert(0, sys.argv[1]); from attncheck." +
                            module + " import main; del sys.path[0]; " + call +
                            "\nexcept Exception as e: " + on_exception;
  return {python_interpreter(), "-c", start, package_parent(executable)};
}

std::vector<std::string> python_command(const KernelRequest& request) {
  const bool adapter = is_meant_as_adapter(request.name);
  if (adapter) find_named(kAdapters, "adapter", request.name);
  json setup{
      {"name", request.name}, {"adapter", adapter}, {"device", request.device}, {"op", request.op}};
  for (const Operator* op : operators()) setup["operators"].push_back(describe(op->signature));
  auto command = python_entry(request.executable, "_worker", "main(sys.argv[2], sys.argv[3:])");
  command.push_back(setup.dump(-1, ' ', false, json::error_handler_t::replace));
  command.insert(command.end(), request.declarations.begin(), request.declarations.end());
  return command;
}

}  // namespace attncheck::inline harness
