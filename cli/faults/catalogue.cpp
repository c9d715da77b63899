// The seeded faults, and their plugins.
#include "cli/faults/catalogue.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "cli/common/arguments.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/find_kernels.hpp"

namespace attncheck {

std::vector<SeededFault> select_faults(const std::vector<std::string>& names) {
  std::vector<SeededFault> faults{
#include "seeded_faults.inc"
  };
  auto known = names_of(faults);
  for (const SeededFault& fault : faults) {
    if (!contains(known, fault.category)) known.push_back(fault.category);
  }
  for (const auto& name : names) {
    if (!contains(known, name)) throw unknown_name("fault or category", name, known);
  }
  std::erase_if(faults, [&](const SeededFault& fault) {
    return !names.empty() && !contains(names, fault.name) && !contains(names, fault.category);
  });
  return faults;
}

Kernel seeded_kernel(const std::string& name) {
  const std::filesystem::path executable = own_executable();
  const std::filesystem::path plugin = executable.parent_path() / "faults" / (name + ".so");
  if (!std::filesystem::exists(plugin)) {
    throw EnvironmentError(
        fmt::format("the seeded faults are not built: {} is missing. In a checkout of attncheck, "
                    "run 'cmake --build build --target attncheck_faults', and use build/attncheck",
                    plugin.string()));
  }
  return find_kernels({.name = plugin, .executable = executable, .device = "host"}).at(0);
}

}  // namespace attncheck
