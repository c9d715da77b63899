// Adds what probing finds to the kernels' own declarations.
#include "runner/find_kernels.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "runner/diagnose/probe.hpp"

namespace attncheck::inline runner {
namespace {

void probe(Kernel& kernel, WorkerPool& pool, double timeout) {
  std::string refusal;
  if (const auto plain = find_plain_case(kernel, pool, timeout, &refusal)) {
    probe_limits(kernel, pool, *plain, timeout);
  } else if (!kernel.declares_limits && !refusal.empty()) {
    spdlog::warn("{}", refusal);
  }
}

}  // namespace

std::vector<Kernel> find_kernels(const KernelRequest& request) {
  std::vector<Kernel> kernels = declared_kernels(request);
  for (Kernel& kernel : kernels) {
    if (kernel.is_function) {
      if (request.probe) probe(kernel, *kernel.spare, request.timeout);
      // Probing may have left state in the worker that no case line would bring back.
      if (request.probe || !request.keep_worker) kernel.spare = nullptr;
      // The flags now hold what a single case needs of what was found.
      kernel.flags.emplace_back("--no-probe");
    }
    if (kernel.has_lse && kernel.has_backward &&
        std::ranges::count(kernel.op->signature.operands, Role::statistic, &Operand::role) > 0) {
      kernel.notes.emplace_back("the gradient through the LSE");
    }
  }
  return kernels;
}

}  // namespace attncheck::inline runner
