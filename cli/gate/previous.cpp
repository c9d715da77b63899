// Finds the previous build of a kernel.
#include "cli/gate/previous.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "cli/gate/bench_command.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

bool holds_kernels(const std::string& path) {
  return path.ends_with(".so") || path.ends_with(".py");
}

bool is_executable(const std::string& previous) {
  return !holds_kernels(previous) && fs::is_regular_file(previous);
}

// What comes before the ":function" or ":kernel" of a name.
std::string holder_of(const std::string& name) {
  return holds_kernels(name) ? name : name.substr(0, name.rfind(':'));
}

std::string previous_name(const std::string& previous, const Kernel& kernel) {
  return holds_kernels(previous) ? previous + kernel.name.substr(holder_of(kernel.name).size())
                                 : previous;
}

bool same_file(const fs::path& a, const fs::path& b) {
  std::error_code not_there;
  return fs::equivalent(a, b, not_there);
}

}  // namespace

void check_previous(const std::string& previous, const std::vector<Kernel>& kernels,
                    KernelArguments arguments) {
  const auto reject = [&](const std::string& cause) {
    throw UsageError(fmt::format("--previous {}: {}", previous, cause));
  };
  const std::string file = holder_of(previous);
  const bool is_path = holds_kernels(file) || file.find('/') != std::string::npos;
  if (is_path && !fs::is_regular_file(file) && !fs::is_regular_file(previous))
    reject("there is no such file");
  for (const Kernel& kernel : kernels) {
    const std::string name = previous_name(previous, kernel);
    const std::string holder = holder_of(kernel.name);
    if (is_executable(previous)) {
      if (!contains(bundled_kernel_names(), kernel.name))
        reject("an executable stands only for bundled kernels; give the old " + holder);
      if (same_file(previous, own_executable())) reject("that is this very build");
    } else if (holds_kernels(previous) ? holder != holder_of(kernels[0].name)
                                       : kernels.size() > 1) {
      reject(fmt::format("it cannot stand for both {} and {}: run them one by one", kernels[0].name,
                         holds_kernels(previous) ? kernel.name : kernels[1].name));
    } else if (name == kernel.name ||
               (same_file(file, holder) &&
                name.substr(file.size()) == kernel.name.substr(holder.size()))) {
      reject("that is this very build");
    }
  }
  // An old build may well lack a new kernel, but a whole name that gives none is a slip.
  if (holds_kernels(previous) || is_executable(previous)) return;
  arguments.names = {previous};
  arguments.no_probe = true;
  try {
    static_cast<void>(arguments.kernels());
  } catch (const UsageError& error) {
    reject(error.what());
  } catch (const EnvironmentError&) {
    return;  // find_previous gives it as a gap
  }
}

Peer find_previous(const std::string& previous, const Kernel& kernel,
                   const KernelArguments& arguments) try {
  Peer peer;
  if (is_executable(previous)) {
    peer.executable = fs::absolute(previous);
    peer.kernel = bundled_in(peer.executable, kernel, arguments.execution());
    peer.kernel.name += " of " + previous;
  } else {
    KernelArguments same = arguments;
    same.names = {previous_name(previous, kernel)};
    same.device = kernel.device;
    const std::vector<Kernel> found = same.kernels();
    if (found.size() != 1)
      return {.gap = fmt::format("{0} holds several kernels: name one, as in {0}:NAME", previous)};
    peer.kernel = found[0];
  }
  const Kernel& other = peer.kernel;
  const std::string advice = "; give --previous an earlier build of this kernel, for this device";
  if (other.op != kernel.op)
    return {.gap = other.name + " computes " + other.op->signature.name + advice};
  // The host executor imitates a GPU, so its times say nothing of code that is meant for a CPU.
  if (other.place() != kernel.place())
    return {.gap = other.name + " runs on " + other.place() + advice};
  return peer;
} catch (const std::runtime_error& error) {
  return {.gap = fmt::format("{} did not give this kernel: {}", previous, error.what())};
}

}  // namespace attncheck
