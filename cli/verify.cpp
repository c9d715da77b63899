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

constexpr size_t kManyKernels = 8;
constexpr int64_t kBriefHostCases = 100;
constexpr int64_t kBriefGpuCases = 500;

struct Arguments {
  KernelArguments kernel;
  PlanArguments plan;
  std::string out;
};

// A bundled kernel that nobody named is asked only for what it has: its own dtypes, and nothing
// where the conditions speak of another operator's keys or leave it no case.
std::optional<Plan> own_plan(const Kernel& kernel, Plan plan, std::string& complaint) {
  const Signature& signature = kernel.op->signature;
  try {
    Where clauses = parse_where(signature, plan.where);
    const bool names_dtypes = std::ranges::count(clauses, "dtype", &Clause::key) > 0;
    clauses.insert(clauses.end(), kernel.domain.begin(), kernel.domain.end());
    auto dtypes = names_of(kDTypes);
    std::erase_if(dtypes, [&](const auto& x) { return !allows(clauses, signature, "dtype", x); });
    if (names_dtypes && !dtypes.empty()) plan.where += " dtype=" + join(dtypes, ",");
    if (!draw_cases(kernel, plan, 1).empty()) return plan;
  } catch (const UsageError& error) {
    if (complaint.empty()) complaint = error.what();
  }
  return std::nullopt;
}

int run(const Arguments& arguments, const std::string& command_line) {
  const Plan plan = arguments.plan.plan(arguments.kernel.conditions());
  std::vector<Kernel> kernels;
  std::vector<Plan> plans;
  std::string complaint;
  for (const Kernel& kernel : arguments.kernel.kernels()) {
    if (const auto own =
            arguments.kernel.names.empty() ? own_plan(kernel, plan, complaint) : plan) {
      kernels.push_back(kernel);
      plans.push_back(*own);
    }
  }
  if (kernels.empty()) {
    throw UsageError(complaint.empty()
                         ? "no bundled kernel has a case that meets '" + plan.where + "'"
                         : complaint);
  }
  // A look at everything takes a minute or two, and not ten.
  const bool brief = arguments.kernel.names.empty() && kernels.size() > kManyKernels &&
                     plan.cases == 0 && plan.seconds == 0;
  for (size_t i = 0; brief && i < kernels.size(); ++i) {
    plans[i].cases = kernels[i].device == "host" ? kBriefHostCases : kBriefGpuCases;
  }
  ResultsFolder folder(arguments.out,
                       {command_line, ATTNCHECK_VERSION, plan.seed, plan.shard, plan.shards,
                        describe_selection(plan)},
                       kernels);
  Verdict verdict = Verdict::passed;
  for (size_t i = 0; i < kernels.size(); ++i) {
    verdict = worse(verdict, verify_aloud(kernels[i], plans[i], folder).verdict());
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
