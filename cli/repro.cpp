// attncheck repro: runs given cases.
#include <fmt/core.h>
#include <spdlog/spdlog.h>  // stopwatch.h needs its includes
#include <spdlog/stopwatch.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/compare/compare.hpp"
#include "cli/compare/replay.hpp"
#include "cli/compare/write_dump.hpp"
#include "cli/regress/save.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "properties/models/models.hpp"
#include "runner/in_caller.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

// The words may be a case that was typed without quotes.
std::vector<Case> read_cases(const std::vector<std::string>& words) {
  if (words.empty())
    throw UsageError(
        "repro needs a case, as in 'softmax_attention tq=65 d=32', or a file of cases");
  std::error_code too_long;
  const bool is_path = words.size() == 1 && (std::filesystem::is_regular_file(words[0], too_long) ||
                                             (words[0].find('=') == std::string::npos &&
                                              words[0].find_first_of("./") != std::string::npos));
  return is_path ? read_case_file(words[0]) : std::vector{parse_case(join(words, " "))};
}

// What a case that did not fail has left unchecked, of all that its line asks for.
std::string omission(const Case& asked, const Result& result) {
  if (result.outcome != Outcome::pass) {
    return asked.line() + " was not compared. " +
           (result.outcome == Outcome::out_of_memory ? "Free some memory, or give a smaller case"
                                                     : "Give a case that the kernel takes");
  }
  if (asked.keys.contains("grad") && asked.has_backward()) {
    Summary alone{.asked = {.gradients = true}};
    alone.add(result);
    if (auto cause = alone.gradient_gap(*asked.signature); !cause.empty()) return cause;
  }
  for (const TensorError& tensor : result.tensors) {
    if (tensor.not_finite == 0) continue;
    return fmt::format(
        "{} elements of {} are NaN or infinite, which an overflow could explain. Try smaller "
        "values, or a dtype with a wider range",
        tensor.not_finite, tensor.name);
  }
  return "";
}

Summary run_kernel(const Setting& setting, const Property& property, const std::vector<Case>& cases,
                   const std::vector<Case>& after, bool named, ResultsFolder& folder) {
  Summary summary;
  const spdlog::stopwatch watch;
  for (const Case& c : cases) {
    const Phase phase("checking", setting.kernel.name);
    Result result = replay(setting, property, c, after);
    result.index = summary.cases.total();
    summary.add(result);
    folder.add(result);
    if (result.outcome != Outcome::fail) {
      print(format_result(setting.kernel, result));
      std::string cause = omission(c, result);
      if (cause.empty()) cause = objection_of_caller(setting, {{&property, as_passed(result)}});
      if (!cause.empty()) {
        summary.omissions.push_back(cause);
        if (result.outcome == Outcome::pass || named) print("NOT CHECKED: " + cause + "\n\n");
      }
      continue;
    }
    const Failure failure =
        setting.shrink_seconds > 0
            ? triage(setting, result, nullptr)
            : explain(setting, {.result = result, .original = result.c, .after = after});
    folder.add(failure);
    print(format_failure(setting.kernel, failure));
    summary.failures.push_back(failure);
  }
  summary.seconds = watch.elapsed().count();
  // Whoever names a case has been told which of its tensors are weak; its output decides.
  summary.evidence.clear();
  return summary;
}

// Calls the kernel once more, to save what it gives.
void dump(const std::string& path, const Setting& setting, const Case& c,
          const std::vector<Case>& after, const std::vector<Finding>& findings) {
  const int threads = setting.execution.threads;
  WorkerPool pool(setting.kernel.command, 1);
  Replayed last;
  for (const auto& list : {after, {c}}) {
    for (const Case& each : list)
      last = replay_inputs(setting, pool, each, make_inputs(each, threads));
  }
  print(write_dump(path, last.dump, setting.kernel, threads, findings));
}

}  // namespace

int run_repro(ReproArguments& arguments, const std::string& command_line) {
  if (arguments.words.size() == 1 && arguments.words[0].ends_with(".safetensors"))
    return repro_dump(arguments, command_line);
  const auto cases = read_cases(arguments.words);
  std::vector<Case> after(arguments.after.size());
  std::ranges::transform(arguments.after, after.begin(),
                         [](const auto& line) { return parse_case(line); });
  if (arguments.shrink && !after.empty()) throw UsageError("--shrink cannot go with --after");
  if (arguments.kernel.op.empty()) arguments.kernel.op = cases[0].signature->name;
  const Signature& signature = find_operator(arguments.kernel.op).signature;
  for (const auto& list : {cases, after}) {
    for (const Case& c : list) {
      if (c.signature != &signature) {
        throw UsageError(fmt::format("'{}' is no case of {}: repro takes one operator at a time",
                                     c.line(), signature.name));
      }
      require_memory(c);
    }
  }
  const Property& property = find_property(arguments.property);
  const Execution execution = arguments.kernel.execution();
  const auto kernels = load_kernels(arguments.kernel);
  if (!arguments.dump.empty()) {
    require_dump_path(arguments.dump);
    if (cases.size() != 1) throw UsageError("--dump needs exactly one case");
    if (kernels.empty() || (kernels.size() > 1 && !arguments.kernel.names.empty())) {
      throw UsageError("--dump needs exactly one --kernel");
    }
  }
  auto unsaved = arguments.save.empty() ? "" : new_regression_path(arguments.save);
  ResultsFolder folder(arguments.out, {command_line, ATTNCHECK_VERSION}, kernels);
  folder.open();

  std::vector<Verdict> verdicts;
  for (const Kernel& kernel : kernels) {
    const Setting setting{.kernel = kernel,
                          .execution = execution,
                          .shrink_seconds = arguments.shrink ? Plan{}.shrink_seconds : 0};
    Summary summary;
    report_on_error(folder, [&] {
      summary =
          run_kernel(setting, property, cases, after, !arguments.kernel.names.empty(), folder);
    });
    folder.finish(kernel, summary);
    // With no kernel named, one that does not take the case was not asked for.
    if (arguments.kernel.names.empty() && summary.cases.unsupported == summary.cases.total())
      continue;
    // Of the bundled kernels, the dump holds the first that takes the case.
    if (!arguments.dump.empty() && verdicts.empty()) {
      const Failure shown = summary.failures.empty()
                                ? Failure{.result = {.c = cases[0]}, .after = after}
                                : summary.failures[0];
      dump(arguments.dump, setting, shown.result.c, shown.after, shown.result.findings);
    }
    if (!unsaved.empty() && !summary.failures.empty()) {
      save_regression(unsaved, setting, summary.failures[0]);
      print("saved " + std::exchange(unsaved, {}).string() + "\n");
    }
    verdicts.push_back(summary.verdict());
  }
  if (!unsaved.empty()) print("nothing failed, so no regression was saved\n");
  write_reports(folder);
  if (verdicts.empty()) {
    print("NOT CHECKED: no bundled kernel takes that. Name one that does with --kernel\n");
    return static_cast<int>(Verdict::unchecked);
  }
  return static_cast<int>(
      std::accumulate(verdicts.begin(), verdicts.end(), Verdict::passed, worse));
}

}  // namespace attncheck
