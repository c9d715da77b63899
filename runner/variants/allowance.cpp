// Asks by dry calls what a case lacks or, where the compiler cannot be asked, goes by the variants.
#include "runner/variants/allowance.hpp"

#include <algorithm>

#include "properties/generate/shrink.hpp"

namespace attncheck::inline runner {

CompileAllowance::CompileAllowance(const Kernel& kernel, const Execution& execution,
                                   bool may_compile)
    : kernel_(kernel),
      cores_(execution.threads),
      compiled_(kernel.variants ? *kernel.variants : Variants{}),
      compiler_(kernel, execution.timeout, execution.threads) {
  if (!may_compile) compiled_.spare = 0;
}

Code CompileAllowance::code_lacking(const Case& c) {
  if (compiled_.code.empty() || is_cheap(compiled_, c)) return {};
  Code code = compiler_.ask(c).code;
  std::erase_if(code, [&](const std::string& x) { return compiled_.code.contains(x); });
  return code;
}

int64_t CompileAllowance::pieces_lacking(const Case& c) {
  return compiled_.code.empty() ? !is_cheap(compiled_, c) : std::ssize(code_lacking(c));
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
  prepare(c);
  add(c);
  return true;
}

void CompileAllowance::prepare(const Case& c) {
  if (std::ranges::includes(ahead_, code_lacking(c))) return;
  std::vector<Case> cases{c};
  const size_t before = ahead_.size();
  ahead_.merge(code_lacking(c));
  const auto own = std::ranges::find(expected_, c);
  for (auto next = own == expected_.end() ? expected_.begin() : own; next != expected_.end();
       ++next) {
    if (!kernel_.takes(*next)) continue;
    Code more = ahead_;
    more.merge(code_lacking(*next));
    if (int64_t(more.size() - before) > std::min<int64_t>(cores_, compiled_.spare)) break;
    if (more.size() > ahead_.size()) cases.push_back(*next);
    ahead_ = std::move(more);
  }
  // The call itself compiles a single piece just as quickly.
  if (ahead_.size() > before + 1) compiler_.build(cases);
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
  if (passed_over) {
    expect(smaller_cases(small));
    small = attncheck::shrink(small, [&](const Case& x) {
      const bool is_smaller = admits(x) && fails(x);
      if (is_smaller) expect(smaller_cases(x));
      return is_smaller;
    });
  }
  used_ = 0;
  return small;
}

}  // namespace attncheck::inline runner
