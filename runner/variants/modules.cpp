// The first round of builds for a kernel that uses FlashInfer.
#include "runner/variants/modules.hpp"

#include <algorithm>

#include "fixtures/parallel.hpp"
#include "runner/diagnose/probe_cases.hpp"

namespace attncheck::inline runner {

std::vector<Case> cases_of_first_modules(const Kernel& kernel, Compiler& compiler,
                                         const Case& plain) {
  const Signature& signature = *plain.signature;
  const auto runs = [&](const Case& c) {
    return inconsistency(c).empty() && kernel.takes(c) && compiler.ask(c).ran();
  };
  Case rich = plain;
  const auto try_with = [&](const std::string& key, const std::string& value) {
    if (runs(rich.with(key, value))) rich = rich.with(key, value);
  };
  for (const Dimension& x : signature.dimensions) {
    if (x.axis == Axis::channel && !copies(x))
      try_with(x.name, plain.text(x.name) == "128" ? "64" : "128");
  }
  for (const Option& x : signature.options) {
    if (x.opt_in && x.numeric && !brings(signature, x, true))
      try_with(x.name, x.choices[x.choices.size() / 2]);
  }
  std::vector<Case> cases{
      plain, plain.with("dtype", plain.text("dtype") == "fp16" ? "bf16" : "fp16"), rich};
  std::erase_if(cases, [&](const Case& c) { return !runs(c); });
  return cases;
}

void build_first_modules(const Kernel& kernel, double timeout) {
  if (!kernel.compiles || !kernel.versions.contains("flashinfer")) return;
  Compiler compiler(kernel, timeout, available_threads());
  for (const Case& c : plain_cases(kernel)) {
    const DryCall call = compiler.ask(c);
    if (call.end == DryCall::End::refused) continue;
    if (call.compiler == "flashinfer") compiler.build(cases_of_first_modules(kernel, compiler, c));
    return;
  }
}

}  // namespace attncheck::inline runner
