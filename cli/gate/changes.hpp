// Picks the kernels that a change to a git repository can have touched.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/gate/baseline.hpp"

namespace attncheck {

struct Picked {
  std::vector<std::string> names;
  std::string account;  // a line for each kernel, on why it runs or does not
};

// Holds the working tree against the revision. `out` is a folder of results, which is no change.
Picked pick_changed(const std::vector<Kernel>& kernels, const Baseline& baseline,
                    const std::string& revision, const std::filesystem::path& out);

}  // namespace attncheck
