// The seeded faults, as kernels/faults/seeded/ declares them, and their plugins.
#pragma once

#include <string>
#include <vector>

#include "harness/kernel.hpp"

namespace attncheck {

struct SeededFault {
  std::string name;
  std::string category;
  std::string variant;  // of the flash kernel; with no edit, it is the fault's control
  std::string summary;
  std::string property;  // that fails `shrunk_case`
  std::string shrunk_case;

  [[nodiscard]] std::string control() const { return "control_" + variant; }
};

// By the names of faults and of categories; all of them for no name. Throws UsageError.
std::vector<SeededFault> select_faults(const std::vector<std::string>& names);

// The plugin of a fault or a control. Throws EnvironmentError where it is not built.
Kernel seeded_kernel(const std::string& name);

}  // namespace attncheck
