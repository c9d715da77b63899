// Holds saved outputs against the reference, and a saved dropout mask against its rate.
#include "cli/compare/judge_outputs.hpp"

#include <algorithm>

#include "cli/compare/diagnose.hpp"
#include "cli/compare/other_entries.hpp"
#include "properties/judge/dropout_mask.hpp"
#include "properties/judge/reference_device.hpp"

namespace attncheck {
namespace {

// A saved dropout mask faces the same tests as a recovered one. Probes of a kernel that drops
// nothing show which weights count.
std::optional<Finding> judge_saved_mask(const Dump& dump) {
  const Case& c = dump.c;
  const Operand* observed = observed_operand(c);
  if (observed == nullptr) return std::nullopt;
  const Operand& output = *std::ranges::find(c.signature->operands, Role::output, &Operand::role);
  Array mask = operator_of(c).observe(c, dump.inputs, [&](const Case&, const Arrays&) {
    return Arrays{{output.name, Array(c.shape(output), 1)}};
  });
  std::ranges::transform(mask.values, dump.inputs.at(observed->name).values, mask.values.begin(),
                         std::multiplies());
  return judge_mask(observed->name, c.axes(*observed), mask, c.real(observed->needs[0]));
}

}  // namespace

JudgedOutputs judge_outputs(const Dump& dump, const Kernel& kernel, int threads) {
  const Numerics numerics = numerics_for(dump.c, kernel.profile);
  auto expected = std::make_shared<const Expectations>(ReferenceDevice::chosen().evaluate(
      operator_of(dump.c), dump.c, dump.inputs, numerics, threads));
  auto [tensors, findings, weak] =
      judge_confirmed(dump.c, dump.inputs, dump.outputs, expected, numerics, threads);
  const std::string diagnosis = diagnose_range(dump, *expected, findings, kernel.profile, threads);
  findings.insert(findings.end(), dump.stray_writes.begin(), dump.stray_writes.end());
  if (auto finding = judge_saved_mask(dump)) findings.push_back(std::move(*finding));
  return {{.kernel = kernel.name,
           .device = kernel.device,
           .property = kSavedTensors,
           .c = dump.c,
           .outcome = findings.empty() ? Outcome::pass : Outcome::fail,
           .weak = weak,
           .findings = findings,
           .tensors = tensors},
          diagnosis};
}

Failure explain_outputs(const SavedCall& call, const Dump& dump, const Result& result,
                        int threads) {
  Failure failure{.result = result, .original = dump.c};
  const auto& findings = result.findings;
  if (findings.empty() || !dump.outputs.values.contains(findings.front().tensor)) return failure;
  failure.hints = find_hints(dump, findings, call.profile, threads, &call);
  if (!call.unread.empty())
    failure.hints.push_back("the reference knows nothing of " + some_names(call.unread));
  return failure;
}

}  // namespace attncheck
