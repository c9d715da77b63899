// Starts the Python package as a worker, and tells it the operators' signatures.
#include "properties/python.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using nlohmann::json;

constexpr std::array<Adapter, 7> kAdapters{{
    {"torch:flash", "PyTorch's scaled_dot_product_attention, held to its flash back end"},
    {"torch:efficient", "the same, held to its memory-efficient back end (GPU)"},
    {"torch:cudnn", "the same, held to its cuDNN back end (GPU)"},
    {"torch:math", "the same, held to its math back end"},
    {"torch:flex", "PyTorch's flex_attention, compiled"},
    {"jax:xla", "jax.nn.dot_product_attention, by XLA"},
    {"jax:cudnn", "the same, by cuDNN (GPU)"},
}};

// The package's folder is searched for the package alone, so that it hides no module of the user's.
constexpr const char* kStart =
    "import sys; sys.path.insert(0, sys.argv[1]); from attncheck._worker import main; "
    "del sys.path[0]; main(sys.argv[2], sys.argv[3:])";

// A wheel has the executable in attncheck/bin/, and a checkout has it in a folder beside python/.
std::string package_parent(const std::filesystem::path& executable) {
  const auto above = executable.parent_path().parent_path();
  for (const auto& package : {above, above / "python" / "attncheck"}) {
    if (std::filesystem::exists(package / "_worker.py")) return package.parent_path();
  }
  return "";
}

json describe(const Signature& signature) {
  json entry{{"name", signature.name}, {"options", json::array()}};
  for (const Option& option : signature.options) {
    if (option.opt_in || option.of_inputs) continue;
    entry["options"].push_back(
        {{"name", option.name}, {"choices", option.choices}, {"numeric", option.numeric}});
  }
  for (const Operand& operand : signature.operands) {
    if (operand.is_backward() || !operand.needs.empty()) continue;
    if (operand.is_input()) entry["inputs"].push_back(operand.name);
    if (operand.role == Role::output) entry["output"] = operand.name;
    if (operand.role == Role::statistic) entry["statistic"] = operand.name;
  }
  return entry;
}

}  // namespace

std::span<const Adapter> adapters() { return kAdapters; }

bool is_python(const std::string& name) {
  if (name.ends_with(".so") || name.find(".so:") != std::string::npos) return false;
  return name.ends_with(".py") || name.ends_with(".pickle") ||
         (name.find(':') != std::string::npos && !contains(bundled_kernel_names(), name));
}

std::string python_interpreter() {
  const char* named = std::getenv("ATTNCHECK_PYTHON");
  return named != nullptr && *named != '\0' ? named : "python3";
}

std::vector<std::string> python_command(const KernelRequest& request) {
  const bool adapter = request.name.starts_with("torch:") || request.name.starts_with("jax:");
  if (adapter) find_named(kAdapters, "adapter", request.name);
  json setup{
      {"name", request.name}, {"adapter", adapter}, {"device", request.device}, {"op", request.op}};
  for (const Operator* op : operators()) setup["operators"].push_back(describe(op->signature));
  std::vector<std::string> command{python_interpreter(), "-c", kStart,
                                   package_parent(request.executable),
                                   setup.dump(-1, ' ', false, json::error_handler_t::replace)};
  command.insert(command.end(), request.declarations.begin(), request.declarations.end());
  return command;
}

}  // namespace attncheck
