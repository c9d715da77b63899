// attncheck verify: the main job.
#include "cli/verify.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <optional>

#include "cli/commands.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/common/progress.hpp"
#include "cli/common/verdict_screen.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "properties/ordinary.hpp"
#include "runner/in_caller.hpp"
#include "runner/results/declaration.hpp"
#include "runner/results/fault_words.hpp"
#include "runner/schedule/interrupt.hpp"
#include "runner/variants/choose.hpp"

namespace attncheck {
namespace {

// With fewer cases, a look at all bundled kernels takes a minute or two, and not ten.
constexpr size_t kManyKernels = 8;
constexpr int64_t kBriefHostCases = 100;
constexpr int64_t kBriefGpuCases = 500;

// A verdict is due in three minutes, and the cases under way and their faults take the rest of
// that. However long the kernel took to compile, its cases get the second figure.
constexpr double kSecondsToLastCase = 155;
constexpr double kLeastSecondsOfCases = 35;

// A bundled kernel that nobody named is asked only for what it has: its own dtypes, and nothing
// where the conditions speak of another operator's keys or leave it no case.
std::optional<Plan> own_plan(const Kernel& kernel, Plan plan, Where clauses) {
  const Signature& signature = kernel.op->signature;
  const bool names_dtypes = std::ranges::count(clauses, "dtype", &Clause::key) > 0;
  clauses.insert(clauses.end(), kernel.domain.begin(), kernel.domain.end());
  auto dtypes = dtype_names();
  std::erase_if(dtypes, [&](const auto& x) { return !allows(clauses, signature, "dtype", x); });
  if (names_dtypes && !dtypes.empty()) plan.where += " dtype=" + join(dtypes, ",");
  return can_draw(kernel, plan) ? std::optional(plan) : std::nullopt;
}

std::vector<Task> pick_bundled(const std::vector<Kernel>& kernels, const Plan& plan) {
  // It takes seconds to find that a kernel has no case.
  std::vector<std::optional<Plan>> plans(kernels.size());
  std::vector<std::string> complaints(kernels.size());
  parallel_for(std::ssize(kernels), plan.execution.threads, [&](int64_t i) {
    try {
      plans[i] = own_plan(kernels[i], plan, parse_where(kernels[i].op->signature, plan.where));
    } catch (const UsageError& error) {
      complaints[i] = error.what();
    }
  });
  std::vector<Task> picked;
  for (size_t i = 0; i < kernels.size(); ++i) {
    if (const auto& own = plans[i]) picked.push_back({kernels[i], *own});
  }
  if (picked.empty()) {
    throw UsageError(complaints.empty() || contains(complaints, "")
                         ? "no bundled kernel has a case that meets '" + plan.where + "'"
                         : complaints[0]);
  }
  if (picked.size() > kManyKernels && plan.cases == 0 && plan.seconds == 0) {
    for (Task& each : picked) {
      each.plan.cases = each.kernel.device == "host" ? kBriefHostCases : kBriefGpuCases;
    }
  }
  return picked;
}

// Learning never earns a pass. The declaration gets the limits that probing found only where the
// whole run bears them out, since a refusal inside a declared domain is a failure.
void require_declaration(Task& task) {
  const Kernel& kernel = task.kernel;
  const bool whole = task.plan.shards == 1;
  const auto limits_hold = std::make_shared<bool>(whole);
  task.observer.amend = [&kernel, limits_hold](const Result& result) {
    const bool refused = result.outcome == Outcome::unsupported || !result.backward_refusal.empty();
    if (refused && is_plain(result.c) && kernel.takes(result.c)) *limits_hold = false;
  };
  task.observer.on_end = [&kernel, whole, limits_hold](Summary& summary) {
    if (summary.verdict() == Verdict::failed) return;
    // An omission would hide any other gap.
    if (whole && summary.omissions.empty() && !summary.gap().empty())
      summary.omissions.push_back(summary.gap());
    summary.omissions.push_back(undeclared_gap(kernel, *limits_hold));
  };
}

// Prints and records what one kernel's run gives. Each of the `kernels` of the command answers for
// an equal part of the time before the first case, and a lone one for all of the command's time.
void announce(Task& task, ResultsFolder& folder, const Phase& phase, size_t kernels,
              std::optional<DeferredInterrupt>& interrupt) {
  const Kernel& kernel = task.kernel;
  task.observer.on_start = [&] {
    spdlog::info("checking {} on {}, seed {}", printable(kernel.name), kernel.place(),
                 task.plan.seed);
    phase.describe(kernel.name, 0);
    folder.open();
  };
  task.observer.on_result = [&, tally = Tally()](const Result& result, double progress) mutable {
    folder.add(result);
    tally.add(result);
    if (spdlog::should_log(spdlog::level::debug)) {
      spdlog::debug("{} {} {}", to_string(result.outcome), result.property, result.c.line());
    }
    phase.describe(fmt::format("{}, {}", kernel.name, format_tally(tally)), progress);
  };
  task.observer.on_discovery = [&](const Result& result) {
    if (!interrupt) interrupt.emplace();  // until now, Ctrl-C had nothing to lose
    print(fmt::format("{} fails: {}, at '{}'\n", kernel.name, describe_symptom(result.findings[0]),
                      result.c.line()));
  };
  task.observer.on_failure = [&, number = size_t{0}](const Failure& failure) mutable {
    folder.add(failure);
    if (++number == 1) print("\n");
    print(format_failure(kernel, failure, number, asked_detail()));
  };
  task.observer.on_end = [&, conclude = task.observer.on_end, kernels,
                          before = seconds_of_command()](Summary& summary) {
    conclude(summary);
    summary.seconds =
        kernels == 1 ? seconds_of_command() : summary.seconds + before / double(kernels);
    folder.finish(kernel, summary);
    print(format_summary(kernel, summary, asked_detail()));
  };
}

}  // namespace

std::vector<Summary> verify_aloud(std::vector<Task> tasks, ResultsFolder& folder) {
  const Phase phase("checking", tasks.empty() ? "" : tasks[0].kernel.name);
  std::optional<DeferredInterrupt> interrupt;
  for (Task& task : tasks) announce(task, folder, phase, tasks.size(), interrupt);
  std::vector<Summary> summaries;
  report_on_error(folder, [&] { summaries = verify(tasks); });
  return summaries;
}

int run_verify(VerifyArguments& arguments, const std::string& command_line) {
  Plan plan = arguments.plan.plan(arguments.kernel.execution());
  arguments.kernel.learn = true;
  arguments.kernel.learn_within = plan.where;
  std::vector<Kernel> found = load_kernels(arguments.kernel, 1);
  for (Kernel& kernel : found) note_limits(kernel);
  for (Kernel& kernel : found) choose_variants(kernel, plan);
  plan.time_left = std::max(kSecondsToLastCase - seconds_of_command(), kLeastSecondsOfCases);
  std::vector<Task> all;
  if (arguments.kernel.names.empty()) {
    all = pick_bundled(found, plan);
  } else {
    for (const Kernel& kernel : found) all.push_back({kernel, plan});
  }
  for (Task& task : all)
    task.kernel.learned.empty() ? confirm_in_caller(task) : require_declaration(task);
  std::vector<Kernel> kernels(all.size());
  std::ranges::transform(all, kernels.begin(), [](const auto& x) { return x.kernel; });
  ResultsFolder folder(arguments.out,
                       {command_line, ATTNCHECK_VERSION, plan.seed, plan.shard, plan.shards,
                        describe_selection(plan)},
                       kernels);
  Verdict verdict = Verdict::passed;
  for (const Summary& summary : verify_aloud(all, folder))
    verdict = worse(verdict, summary.verdict());
  write_reports(folder);
  return static_cast<int>(verdict);
}

}  // namespace attncheck
