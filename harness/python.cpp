// Starts the Python package as a worker.
#include "harness/python.hpp"

#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/signature_json.hpp"
#include "fixtures/text.hpp"
#include "harness/adapters.hpp"
#include "harness/formula.hpp"
#include "harness/timing_method.hpp"

namespace attncheck::inline harness {
namespace {

using nlohmann::json;

constexpr const char* kWorkerCall = "main(sys.argv[2], sys.argv[3:])";

// A wheel has the executable in attncheck/bin/, and a checkout has it in a folder beside python/.
std::string package_parent(const std::filesystem::path& executable) {
  const auto above = executable.parent_path().parent_path();
  for (const auto& package : {above, above / "python" / "attncheck"}) {
    if (std::filesystem::exists(package / "_worker")) return package.parent_path();
  }
  return "";
}

std::vector<std::string> worker_command(const std::string& executable, const json& setup) {
  auto command = python_entry(executable, "_worker", kWorkerCall);
  command.push_back(setup.dump(-1, ' ', false, json::error_handler_t::replace));
  return command;
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TimingMethod, least_repeats, most_repeats, probes, long_probe,
                                   idle_wait, clock_error, slow_launch, flush_seconds, most_flushes,
                                   flushed_caches, least_flushed_bytes, warm_up, warm_up_batches,
                                   host_copy_bytes, gpu_copy_bytes)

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
  std::string op = adapter ? find_named(adapters(), "adapter", request.name).op : "";
  const Formula* formula = request.op.empty() ? nullptr : formula_of(find_operator(request.op));
  if (op.empty() && formula != nullptr && formula->like != nullptr)
    op = formula->like->signature.name;
  const json setup{{"name", request.name},
                   {"adapter", adapter},
                   {"device", request.device},
                   {"op", op.empty() ? request.op : op}};
  auto command = worker_command(request.executable, setup);
  command.insert(command.end(), request.declarations.begin(), request.declarations.end());
  return command;
}

std::vector<std::string> formula_command(const std::string& name, const std::string& executable) {
  return worker_command(executable, {{"name", name}, {"adapter", false}, {"formula", true}});
}

std::optional<std::vector<std::string>> python_declarations(
    const std::vector<std::string>& command) {
  // The interpreter, -c, the code, the package's folder and the setup.
  constexpr size_t kWordsBefore = 5;
  if (command.size() < kWordsBefore || command[2].find(kWorkerCall) == std::string::npos) {
    return std::nullopt;
  }
  return std::vector(command.begin() + kWordsBefore, command.end());
}

std::string python_tables() {
  json tables{{"timing_method", kTiming}, {"formulas", json::array()}};
  for (const Operator* op : operators()) {
    const bool is_formula = formula_of(*op) != nullptr;
    tables[is_formula ? "formulas" : "operators"].push_back(op->signature);
  }
  return tables.dump();
}

}  // namespace attncheck::inline harness
