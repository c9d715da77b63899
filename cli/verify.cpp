// attncheck verify: the main job.
#include "cli/verify.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include "cli/arguments.hpp"
#include "cli/console.hpp"
#include "cli/progress.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

struct Arguments {
  KernelArguments kernel;
  PlanArguments plan;
  std::string out;
};

// Those that both the kernel's domain and the plan allow.
std::vector<std::string> own_dtypes(const Kernel& kernel, const Plan& plan) {
  const Signature& signature = kernel.op->signature;
  Where clauses = parse_where(signature, plan.where);
  clauses.insert(clauses.end(), kernel.domain.begin(), kernel.domain.end());
  std::erase_if(clauses, [](const Clause& clause) { return clause.key != "dtype"; });
  std::vector<std::string> names;
  for (const DTypeInfo& dtype : kDTypes) {
    const std::string name(dtype.name);
    if (holds(clauses, {.signature = &signature, .keys = {{"dtype", name}}})) names.push_back(name);
  }
  return names;
}

int run(const Arguments& arguments, const std::string& command_line) {
  const Plan plan = arguments.plan.plan(arguments.kernel.conditions());
  auto kernels = arguments.kernel.kernels();
  // A bundled kernel that nobody named is asked only for the dtypes that it has.
  const bool named = !arguments.kernel.names.empty();
  if (!named)
    std::erase_if(kernels, [&](const Kernel& kernel) { return own_dtypes(kernel, plan).empty(); });
  if (kernels.empty())
    throw UsageError("no bundled kernel has a dtype that meets '" + plan.where + "'");
  ResultsFolder folder(arguments.out,
                       {command_line, ATTNCHECK_VERSION, plan.seed, plan.shard, plan.shards,
                        describe_selection(plan)},
                       kernels);
  Verdict verdict = Verdict::passed;
  for (const Kernel& kernel : kernels) {
    Plan own = plan;
    if (!named && !arguments.plan.dtypes.empty())
      own.where += " dtype=" + join(own_dtypes(kernel, plan), ",");
    verdict = worse(verdict, verify_aloud(kernel, own, folder).verdict());
  }
  write_reports(folder);
  return static_cast<int>(verdict);
}

}  // namespace

Summary verify_aloud(const Kernel& kernel, const Plan& plan, ResultsFolder& folder,
                     const Review& review) {
  spdlog::info("checking {} on {}, seed {}", printable(kernel.name), kernel.place(), plan.seed);
  ProgressBar bar(kernel.name);
  int64_t cases = 0;
  int64_t failed = 0;
  const auto on_result = [&](const Result& result, double progress) {
    folder.add(result);
    if (spdlog::should_log(spdlog::level::debug)) {
      spdlog::debug("{} {} {}", to_string(result.outcome), result.property, result.c.line());
    }
    if (result.outcome == Outcome::fail && failed++ == 0) {
      bar.clear();
      const Finding& finding = result.findings.front();
      print(fmt::format("{} fails {}; it will be shrunk\n", kernel.name, result.property) +
            field("case", result.c.line()) +
            field(finding.tensor.empty() ? to_string(finding.symptom) : finding.tensor,
                  finding.message) +
            "\n");
    }
    bar.show(progress, fmt::format("{} cases, {} failed", ++cases, failed));
  };
  const auto on_failure = [&](const Failure& failure) {
    folder.add(failure);
    bar.clear();
    print(format_failure(kernel, failure));
  };
  Summary summary = verify(kernel, plan,
                           {.on_start = [&] { folder.open(); },
                            .on_result = on_result,
                            .on_failure = on_failure,
                            .amend = review.result});
  review.summary(summary);
  folder.finish(kernel, summary);
  bar.clear();
  print(format_summary(kernel, summary));
  return summary;
}

Command verify_command() {
  const auto a = std::make_shared<Arguments>();
  return {.name = "verify",
          .summary = "Draw cases, and hold kernels against the reference",
          .flags = std::vector<Flag>{{"kernel", &a->kernel.names,
                                      "Bundled names or plugins (all the bundled ones)"},
                                     {"--out", &a->out, "A folder for the results"}} +
                   a->plan.flags() + a->kernel.flags(),
          .run = [a](const std::string& command_line) { return run(*a, command_line); }};
}

}  // namespace attncheck
