// Adds what probing and learning find to the kernels' own declarations.
#include "runner/find_kernels.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "runner/diagnose/learn.hpp"
#include "runner/diagnose/probe.hpp"

namespace attncheck::inline runner {
namespace {

// The plain case has one token only if all longer ones raised. That is a limit, unless the
// function has parameters for drafts or packed tokens, which promise more.
void limit_to_one_token(Kernel& kernel, const Case& plain) {
  const auto has = [&](const char* option) { return contains(kernel.options, option); };
  if (kernel.declares_limits || !has("pool") || has("drafts") || has("varlen")) return;
  if (plain.integer("t") != 1 || !kernel.takes(plain.with("t", 2))) return;
  kernel.domain.push_back(parse_where(kernel.op->signature, "t=1").at(0));
  kernel.notes.emplace_back("more than one token: it raised an exception on every longer case");
}

void examine(Kernel& kernel, const KernelRequest& request, const std::string& conditions) {
  const bool learns = request.learn && has_undeclared(kernel);
  if (!learns && !kernel.is_function) return;
  Where all;
  try {
    all = parse_where(kernel.op->signature, conditions);
  } catch (const UsageError&) {
    return;  // the run reports the slip at once, or leaves out a kernel that nobody named
  }
  // Conventions show only in cases of some size, so learning heeds no other conditions.
  Where where = all;
  std::erase_if(where, [](const Clause& x) {
    return !x.premises.empty() || (x.key != "dtype" && x.text() != "grad=none");
  });
  if (!kernel.spare) kernel.spare = std::make_shared<WorkerPool>(kernel.command, 1);
  const Phase phase(learns ? "learning" : "probing", "the conventions of " + kernel.name);
  std::string refusal;
  const auto plain = learns
                         ? learn_conventions(kernel, request, where, &refusal)
                         : find_plain_case(kernel, *kernel.spare, request.timeout, where, &refusal);
  if (kernel.is_function && plain) {
    const Phase limits("probing", "the limits of " + kernel.name);
    limit_to_one_token(kernel, *plain);
    probe_limits(kernel, *kernel.spare, *plain, request.timeout, all);
  }
  if (kernel.is_function && !plain && !kernel.declares_limits && !refusal.empty())
    spdlog::warn("{}", refusal);
  if (learns && plain && std::ranges::count(kernel.suspects, *plain) == 0)
    learn_numerics(kernel, request, *plain, where);
  // These calls may have left state in the worker that no case line would bring back.
  kernel.spare = nullptr;
}

}  // namespace

std::vector<Kernel> find_kernels(const KernelRequest& request, const std::string& where) {
  std::vector<Kernel> kernels = declared_kernels(request);
  for (Kernel& kernel : kernels) {
    if (request.probe) examine(kernel, request, where);
    if (!request.keep_worker) kernel.spare = nullptr;
    // The flags now hold what a single case needs of what was found.
    if (kernel.is_function) kernel.flags.emplace_back("--no-probe");
    if (kernel.has_lse && kernel.has_backward && !contains(kernel.options, "lse_grad") &&
        std::ranges::count(kernel.op->signature.operands, Role::statistic, &Operand::role) > 0) {
      kernel.notes.emplace_back("the gradient through the LSE");
    }
  }
  return kernels;
}

}  // namespace attncheck::inline runner
