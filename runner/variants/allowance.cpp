// Asks by dry calls what a case lacks or, where the compiler cannot be asked, goes by the variants.
#include "runner/variants/allowance.hpp"

#include <algorithm>

#include "properties/generate/shrink.hpp"

namespace attncheck::inline runner {

CompileAllowance::CompileAllowance(const Kernel& kernel, const Execution& execution)
    : compiled_(kernel.variants ? *kernel.variants : Variants{}),
      compiler_(kernel, execution.timeout, execution.threads) {}

int64_t CompileAllowance::pieces_lacking(const Case& c) {
  if (is_cheap(compiled_, c)) return 0;
  if (compiled_.code.empty()) return 1;
  return std::ranges::count_if(compiler_.ask(c).code,
                               [&](const std::string& x) { return !compiled_.code.contains(x); });
}

void CompileAllowance::add(const Case& c) {
  compiled_.shared.push_back({c});
  if (!compiled_.code.empty()) compiled_.code.merge(compiler_.ask(c).code);
}

bool CompileAllowance::admits(const Case& c) {
  const int64_t lacking = pieces_lacking(c);
  if (lacking == 0) return true;
  if (used_ + lacking > compiled_.spare) return false;
  used_ += lacking;
  add(c);
  if (lacking > 1) compiler_.build({c});
  return true;
}

Case CompileAllowance::shrink(const Case& c, const std::function<bool(const Case&)>& fails) {
  // The failing case has run, so its code is compiled even if it is no variant's.
  if (pieces_lacking(c) > 0) add(c);
  bool passed_over = false;
  Case small = attncheck::shrink(c, [&](const Case& x) {
    const bool is_compiled = pieces_lacking(x) == 0;
    passed_over |= !is_compiled;
    return is_compiled && fails(x);
  });
  if (passed_over)
    small = attncheck::shrink(small, [&](const Case& x) { return admits(x) && fails(x); });
  used_ = 0;
  return small;
}

}  // namespace attncheck::inline runner
