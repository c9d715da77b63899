// Runs one case of a regression.
#include "cli/regress/check_case.hpp"

#include <fmt/core.h>

#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void fail(Result& result, Finding finding) {
  result.outcome = Outcome::fail;
  result.reason.clear();
  result.findings.push_back(std::move(finding));
}

// A kernel without an LSE or a backward pass says nothing about a bug in it.
void require_tensors(const Words& names, Result& result) {
  for (const auto& name : names) {
    if (contains(names_of(result.tensors), name)) continue;
    result.outcome = Outcome::unsupported;
    result.reason = "it gives no " + name;
    if (!result.backward_refusal.empty()) result.reason += ": " + result.backward_refusal;
    return;
  }
}

// The pass rule lets an overflow through wherever the profile allows one, so this looks itself.
void require_finite(const Regression& regression, const Setting& setting, Result& result) {
  WorkerPool pool(setting.kernel.command, 1);
  Trial trial(setting.kernel, pool, result.c, setting.execution);
  try {
    const Outputs outputs = trial.run(trial.call());
    for (const auto& name : regression.demands.finite) {
      const Array& got = outputs.values.at(name);
      const auto count =
          std::ranges::count_if(got.values, [](double x) { return !std::isfinite(x); });
      if (count == 0) continue;
      fail(result,
           {.symptom = Symptom::not_finite,
            .tensor = name,
            .message = fmt::format("{} of {} elements NaN or infinite", count, got.size())});
    }
  } catch (const Trial::Ended&) {
    result.outcome = trial.result.outcome;
    result.reason = trial.result.reason;
    result.findings = trial.result.findings;
  }
}

// Equal bits and finite values are demands that a kernel can fail however wide the bound is.
bool is_weak(const Regression& regression, const Result& result) {
  const Demands& demands = regression.demands;
  const Words exact = demands.deterministic + demands.batch_invariant + demands.finite;
  if (regression.tensors.empty()) return result.weak && exact.empty();
  return std::ranges::any_of(result.tensors, [&](const TensorError& tensor) {
    return tensor.weak && contains(regression.tensors, tensor.name);
  });
}

}  // namespace

Result check_regression_case(const Regression& regression, const Setting& setting, const Case& c) {
  const Demands& demands = regression.demands;
  Kernel held = setting.kernel;
  held.deterministic = held.deterministic + demands.deterministic;
  held.batch_invariant = held.batch_invariant + demands.batch_invariant;
  if (memory_needed(c) > memory_available()) {
    return {.kernel = held.name,
            .device = held.device,
            .property = regression.property,
            .c = c,
            .outcome = Outcome::out_of_memory,
            .reason = "this machine has too little memory to check the case"};
  }
  Result result = replay({.kernel = held, .execution = setting.execution},
                         find_property(regression.property), c, regression.after);
  if (result.outcome == Outcome::pass) {
    require_tensors(
        regression.tensors + demands.deterministic + demands.batch_invariant + demands.finite,
        result);
  }
  if (result.outcome == Outcome::pass && !demands.finite.empty()) {
    require_finite(regression, setting, result);
  }
  if (result.outcome == Outcome::unsupported && demands.support) {
    fail(result, {.symptom = Symptom::error,
                  .message = "it refuses a case that must be supported: " + result.reason});
  }
  result.weak = result.outcome == Outcome::pass && is_weak(regression, result);
  return result;
}

bool promises_demands(const Kernel& kernel, const Regression& regression) {
  const auto covers = [](const Words& promised, const Words& demanded) {
    return std::ranges::all_of(demanded,
                               [&](const auto& name) { return contains(promised, name); });
  };
  const auto in_domain = [&](const Case& c) { return kernel.takes(c); };
  // A kernel that works in fp16 whatever it is given makes no promise beyond fp16's range.
  const auto has_range = [&](const Case& c) {
    return numerics_for(c, kernel.profile).work.max >= numerics_for(c, "fp32").work.max;
  };
  const Demands& demands = regression.demands;
  return regression.cases[0].signature == &kernel.op->signature &&
         covers(kernel.deterministic, demands.deterministic) &&
         covers(kernel.batch_invariant, demands.batch_invariant) &&
         (demands.finite.empty() || std::ranges::all_of(regression.cases, has_range)) &&
         (!demands.support || (std::ranges::all_of(regression.cases, in_domain) &&
                               std::ranges::all_of(regression.gpu_cases, in_domain)));
}

}  // namespace attncheck
