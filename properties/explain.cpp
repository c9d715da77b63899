// Asks of wrong values whether they are rounding or a known mistake, and writes the reproducer.
#include <fmt/core.h>

#include <algorithm>

#include "fixtures/text.hpp"
#include "properties/triage.hpp"

namespace attncheck {
namespace {

// Beyond this much work, trying twenty references would take longer than the run itself.
constexpr double kMostWork = 1e9;

// Whether the outputs pass against that reference, and could have failed it.
bool fits(Trial& trial, const Outputs& outputs, const Case& c, const std::string& profile) {
  const Numerics numerics = numerics_for(c, profile);
  const int threads = trial.conditions.threads;
  const auto expected = trial.kernel.op->evaluate(c, trial.inputs(), numerics, threads);
  const Judgement judgement = judge(c, outputs, expected, numerics, threads);
  return judgement.findings.empty() &&
         std::ranges::all_of(judgement.tensors, [&](const TensorError& t) {
           return !t.weak ||
                  std::ranges::count(trial.result.findings, t.name, &Finding::tensor) == 0;
         });
}

// Runs the kernel on a case that failed, and keeps those of the candidates that fit what it gave.
template <class Candidate, class Fits>
void keep_fitting(const Setting& setting, const Case& c, std::vector<Candidate>& candidates,
                  Fits test) {
  if (candidates.empty() || setting.kernel.op->work(c) > kMostWork) return;
  WorkerPool pool(setting.kernel.command, 1);
  Trial trial(setting.kernel, pool, c, setting.conditions);
  try {
    const Outputs outputs = trial.run(trial.call());
    if (trial.judge(outputs)) candidates.clear();
    std::erase_if(candidates, [&](const Candidate& x) { return !test(trial, outputs, x); });
  } catch (const Trial::Ended&) {
    candidates.clear();
  }
}

std::vector<std::string> find_hints(const Setting& setting, const Failure& failure) {
  const Kernel& kernel = setting.kernel;
  const Case& c = failure.result.c;
  if (kernel.op->work(c) > kMostWork) return {};
  // A small case fits much by chance, so a hint must fit the case that was first found as well.
  std::vector<Case> cases{c};
  if (failure.original != c) cases.push_back(failure.original);

  std::vector<std::string> mistakes;
  for (const auto& mistake : kernel.op->mistakes(c)) mistakes.push_back(mistake.description);
  auto profiles = looser_profiles(kernel.profile);
  for (const Case& each : cases) {
    keep_fitting(setting, each, mistakes,
                 [&](Trial& trial, const Outputs& outputs, const std::string& name) {
                   const auto all = kernel.op->mistakes(each);
                   const auto mistake = std::ranges::find(all, name, &Mistake::description);
                   return mistake != all.end() &&
                          fits(trial, outputs, mistake->instead, kernel.profile);
                 });
    keep_fitting(setting, each, profiles,
                 [&](Trial& trial, const Outputs& outputs, const std::string& name) {
                   return fits(trial, outputs, each, name);
                 });
  }
  if (!mistakes.empty()) return {"the result would be right for " + mistakes.front()};
  if (profiles.empty()) return {};
  return {
      fmt::format("fails the profile {} but fits {}: if the kernel means to round so, declare that "
                  "or pass --profile {}",
                  kernel.profile, profiles.front(), profiles.front())};
}

std::string reproducer(const Setting& setting, const Failure& failure) {
  const Kernel& kernel = setting.kernel;
  std::vector<std::string> words{"attncheck", "repro", failure.result.c.line(), "--kernel",
                                 kernel.name};
  if (failure.result.property != "accuracy")
    words.insert(words.end(), {"--property", failure.result.property});
  words.insert(words.end(), {"--device", kernel.device});
  words.insert(words.end(), kernel.flags.begin(), kernel.flags.end());
  for (const Case& earlier : failure.after) words.insert(words.end(), {"--after", earlier.line()});
  if (setting.conditions.schedule != 0) {
    words.insert(words.end(), {"--schedule", std::to_string(setting.conditions.schedule)});
  }
  if (setting.conditions.timeout != Conditions{}.timeout) {
    words.insert(words.end(), {"--timeout", fmt::format("{}", setting.conditions.timeout)});
  }
  for (auto& word : words) word = shell_quote(word);
  return join(words, " ");
}

}  // namespace

Failure explain(const Setting& setting, Failure failure) {
  const Symptom symptom = failure.result.findings.front().symptom;
  if (symptom == Symptom::out_of_bound || symptom == Symptom::systematic) {
    failure.hints = find_hints(setting, failure);
  }
  failure.reproduce = reproducer(setting, failure);
  return failure;
}

}  // namespace attncheck
