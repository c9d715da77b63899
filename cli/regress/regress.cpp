// attncheck regress: runs reported bugs on any kernel.
#include <fmt/core.h>
#include <spdlog/spdlog.h>  // stopwatch.h needs its includes
#include <spdlog/stopwatch.h>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/gate/previous.hpp"
#include "cli/regress/check_case.hpp"
#include "cli/regress/check_cost.hpp"
#include "cli/report/report.hpp"
#include "fixtures/text.hpp"
#include "runner/results/formatting.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

constexpr const char* kNextStep =
    "each line above says what was not checked, and why. Mend that, or name only\n"
    "regressions whose cases the kernel takes; `regress --list` shows them all";

// `repro` knows nothing of a file's demands, so where there are some the file is the reproducer.
Failure explain_failure(const Regression& regression, const Setting& setting, const Result& result,
                        const std::string& previous) {
  Failure failure{.result = result, .original = result.c, .after = regression.after};
  // An excess of time or memory is not the kernel's own error, which is what hints explain.
  if (!regression.demands.on_cost() || result.findings.front().symptom != Symptom::error)
    failure = explain(setting, failure);
  failure.hints.push_back("reported as " + regression.name + ": " + regression.symptom);
  if (regression.demands == Demands{}) return failure;
  if (!promises_demands(setting.kernel, regression)) {
    failure.hints.emplace_back("the regression demands more than this kernel declares");
  }
  std::vector<std::string> words{"regress", regression.locator, "--kernel", setting.kernel.name};
  if (regression.demands.time_ratio > 0 && !previous.empty())
    words.insert(words.end(), {"--previous", previous});
  failure.reproduce = command_for(std::move(words), setting.kernel, {});
  return failure;
}

// One kernel's regressions.
class KernelRun {
 public:
  KernelRun(const Kernel& kernel, const RegressArguments& arguments, ResultsFolder& folder)
      : kernel_(kernel), arguments_(arguments), folder_(folder) {
    print(fmt::format("{}  {}\n", kernel.name, kernel.place()));
  }

  // `unchecked` where no case gave evidence about the bug.
  Verdict check(const Regression& regression) {
    if (regression.cases[0].signature != &kernel_.op->signature) {
      return skip(regression, "it is for " + regression.cases[0].signature->name);
    }
    const Demands& demands = regression.demands;
    const Peer peer = demands.time_ratio > 0 ? find_peer(demands.peer) : Peer{};
    if (!peer.gap.empty()) return skip(regression, peer.gap);
    Setting setting{.kernel = kernel_, .execution = arguments_.kernel.execution()};
    setting.execution.schedule += regression.schedule;
    const bool on_host = kernel_.device == "host";
    auto cases = regression.cases;
    if (!on_host)
      cases.insert(cases.end(), regression.gpu_cases.begin(), regression.gpu_cases.end());

    // On a GPU, the small twins would show only the cost of a launch.
    const auto& measured =
        on_host || regression.gpu_cases.empty() ? regression.cases : regression.gpu_cases;

    Summary own;
    for (const Case& c : cases) {
      Result result = check_regression_case(regression, setting, c);
      if (demands.on_cost() && std::ranges::count(measured, c) > 0)
        take(check_cost(demands, setting, peer, result), result, own);
      result.index = summary_.cases.total();
      own.add(result);
      summary_.add(result);
      folder_.add(result);
      if (result.outcome != Outcome::fail) continue;
      folder_.add(summary_.failures.emplace_back(
          explain_failure(regression, setting, result, arguments_.previous)));
    }
    std::string text = fmt::format("{} of {} cases passed", own.cases.passed, cases.size());
    if (own.cases.failed > 0) text += fmt::format(", {} failed", own.cases.failed);
    if (own.cases.weak > 0) text += fmt::format(", {} weak", own.cases.weak);
    if (on_host && !regression.gpu_cases.empty()) {
      text += fmt::format("; {} more for a GPU", regression.gpu_cases.size());
    }
    for (const auto& [reason, count] : own.refusals) {
      text += fmt::format("; {} not run: {}", count, reason.substr(0, reason.find('\n')));
    }
    for (const auto& [kind, figure] : own.remarks) text += "; " + figure;
    if (own.cases.failed == 0 && own.cases.passed > 0) {
      for (const auto& gap : own.omissions) text += "; " + join(split(gap, "\n"), ": ");
    }
    own.evidence.clear();  // The file has said which tensors count.
    return record(regression, own.verdict(), text);
  }

  Verdict skip(const Regression& regression, const std::string& reason) {
    return record(regression, Verdict::unchecked, reason);
  }

  // The kernel does not pass, since this regression was asked for and gave no evidence.
  void require(const Regression& regression) { summary_.required.push_back(regression.name); }

  Verdict finish() {
    summary_.evidence.clear();
    summary_.seconds = watch_.elapsed().count();
    folder_.finish(kernel_, summary_);
    print("\n");
    for (const Failure& failure : summary_.failures) print(format_failure(kernel_, failure));
    const Verdict verdict = summary_.verdict();
    print(fmt::format("{} {}  {}  regressions: {} passed, {} failed, {} not checked in {:.1f} s\n",
                      verdict_word(verdict), kernel_.name, kernel_.place(),
                      counts_[Verdict::passed], counts_[Verdict::failed],
                      counts_[Verdict::unchecked], summary_.seconds));
    print(field("next", verdict == Verdict::unchecked ? kNextStep : "") + "\n");
    return verdict;
  }

 private:
  [[nodiscard]] Peer find_peer(const std::string& bundled) const {
    Peer peer{.gap = "it has no peer"};
    if (bundled == kernel_.name) {
      peer.gap = "it is the peer itself";
    } else if (!bundled.empty()) {
      peer = find_previous(bundled, kernel_, {});
    }
    if (peer.gap.empty()) return peer;
    if (arguments_.previous.empty())
      return {.gap = peer.gap + "; --previous names one to time against"};
    return find_previous(arguments_.previous, kernel_, arguments_.kernel);
  }

  void take(const CostVerdict& cost, Result& result, Summary& own) {
    if (cost.peer) folder_.add_peer(kernel_, *cost.peer);
    if (cost.own) {
      folder_.add(*cost.own);
      summary_.add(*cost.own);
    }
    for (const auto& figure : cost.figures) own.remarks.push_back({"", figure});
    if (!cost.gap.empty()) own.omissions.push_back(cost.gap);
    // A comparison that was begun and not decided is no pass of the kernel either.
    if (!cost.gap.empty() && cost.own) summary_.omissions.push_back(cost.gap);
    if (!cost.excesses.empty()) result.property = "cost";
    for (const auto& excess : cost.excesses) {
      result.outcome = Outcome::fail;
      result.reason.clear();
      result.findings.push_back({.symptom = Symptom::error, .message = excess});
    }
  }

  Verdict record(const Regression& regression, Verdict verdict, const std::string& text) {
    ++counts_[verdict];
    print(fmt::format("  {:<12}{:<38} {}\n", verdict_word(verdict), regression.name, text));
    return verdict;
  }

  const Kernel& kernel_;
  const RegressArguments& arguments_;
  ResultsFolder& folder_;
  Summary summary_;
  std::map<Verdict, int> counts_;
  spdlog::stopwatch watch_;
};

void list(const std::vector<Regression>& regressions) {
  for (const Regression& regression : regressions) {
    print(regression.name + "\n" + field("source", regression.source) +
          field("symptom", regression.symptom) + field("seen in", join(regression.versions, "\n")) +
          field("seeded fault", regression.fault));
  }
}

}  // namespace

int run_regress(RegressArguments& arguments, const std::string& command_line) {
  const auto regressions = select_regressions(arguments.words);
  if (arguments.list) {
    list(regressions);
    return 0;
  }
  auto kernels = load_kernels(arguments.kernel);
  const auto lacks_peer = [&](const Kernel& kernel, const Demands& demands) {
    return demands.time_ratio > 0 && arguments.previous.empty() &&
           contains({"", kernel.name}, demands.peer);
  };
  std::erase_if(kernels, [&](const Kernel& kernel) {
    return arguments.kernel.names.empty() && std::ranges::none_of(regressions, [&](const auto& x) {
             return promises_demands(kernel, x) && !lacks_peer(kernel, x.demands);
           });
  });
  if (!arguments.previous.empty()) check_previous(arguments.previous, kernels, arguments.kernel);
  ResultsFolder folder(arguments.out, {command_line, ATTNCHECK_VERSION}, kernels);
  folder.open();

  // With no kernel named, each regression is asked of the bundled ones that declare its demands,
  // and one of them must check it.
  const bool kernels_named = !arguments.kernel.names.empty();
  std::set<const Regression*> checked;
  Verdict verdict = Verdict::passed;
  const auto run_kernel = [&](const Kernel& kernel) {
    KernelRun run(kernel, arguments, folder);
    for (const Regression& regression : regressions) {
      const bool asked = kernels_named && !arguments.words.empty();
      if (!asked && regression.cases[0].signature != &kernel.op->signature) continue;
      const Verdict own = kernels_named || promises_demands(kernel, regression)
                              ? run.check(regression)
                              : run.skip(regression, "it demands more than the kernel declares");
      if (own != Verdict::unchecked) {
        checked.insert(&regression);
      } else if (asked) {
        run.require(regression);
      }
    }
    const Verdict own = run.finish();
    if (kernels_named || own == Verdict::failed) verdict = worse(verdict, own);
  };
  report_on_error(folder, [&] { std::ranges::for_each(kernels, run_kernel); });
  write_reports(folder);
  for (const Regression& regression : regressions) {
    // One of time needs a second kernel, so it is missed only where the user has asked for it.
    const bool wanted = regression.demands.time_ratio == 0 || !arguments.words.empty() ||
                        !arguments.previous.empty();
    if (kernels_named || !wanted || checked.contains(&regression)) continue;
    verdict = worse(verdict, Verdict::unchecked);
    const bool alone = regression.demands.time_ratio > 0 && arguments.previous.empty();
    print(fmt::format(
        "NOT CHECKED {}: no bundled kernel checked it{}\n", regression.name,
        alone ? "; --previous names a build to time against" : "; --kernel names another"));
  }
  return static_cast<int>(verdict);
}

}  // namespace attncheck
