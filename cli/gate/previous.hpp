// Finds the previous build of a kernel, as --previous names it.
#pragma once

#include "cli/common/arguments.hpp"

namespace attncheck {

// What a kernel is timed against.
struct Peer {
  Kernel kernel;
  std::string executable;  // another attncheck, if that is what holds the kernel
  std::string gap;         // why there is no peer
};

// Throws UsageError where `previous` is missing, or cannot stand for all of these kernels.
void check_previous(const std::string& previous, const std::vector<Kernel>& kernels,
                    KernelArguments arguments);

// `previous` may also be the whole name of a kernel. `arguments` gave `kernel`.
Peer find_previous(const std::string& previous, const Kernel& kernel,
                   const KernelArguments& arguments);

}  // namespace attncheck
