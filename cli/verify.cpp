// attncheck verify: the main job.
#include "cli/verify.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <deque>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/common/progress.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr size_t kManyKernels = 8;
constexpr int64_t kBriefHostCases = 100;
constexpr int64_t kBriefGpuCases = 500;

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

std::vector<Verification> pick_bundled(const std::vector<Kernel>& kernels, const Plan& plan) {
  std::vector<Verification> picked;
  std::vector<std::string> complaints;
  for (const Kernel& kernel : kernels) {
    Where clauses;
    try {
      clauses = parse_where(kernel.op->signature, plan.where);
    } catch (const UsageError& error) {
      complaints.emplace_back(error.what());
      continue;
    }
    if (const auto own = own_plan(kernel, plan, clauses)) picked.push_back({kernel, *own});
  }
  if (picked.empty()) {
    throw UsageError(complaints.empty() || complaints.size() < kernels.size()
                         ? "no bundled kernel has a case that meets '" + plan.where + "'"
                         : complaints[0]);
  }
  // A look at everything takes a minute or two, and not ten.
  if (picked.size() > kManyKernels && plan.cases == 0 && plan.seconds == 0) {
    for (Verification& each : picked) {
      each.plan.cases = each.kernel.device == "host" ? kBriefHostCases : kBriefGpuCases;
    }
  }
  return picked;
}

// Prints and records what one kernel's run gives.
class Announcer {
 public:
  Announcer(const Verification& verification, ResultsFolder& folder, ProgressBar& bar)
      : verification_(verification), kernel_(verification.kernel), folder_(folder), bar_(bar) {}

  Observer observer() {
    return {.on_start = [this] { start(); },
            .on_result = [this](const Result& result, double progress) { add(result, progress); },
            .on_failure = [this](const Failure& failure) { add(failure); },
            .amend = verification_.review.result,
            .on_end = [this](Summary& summary) { end(summary); }};
  }

 private:
  void start() {
    spdlog::info("checking {} on {}, seed {}", printable(kernel_.name), kernel_.place(),
                 verification_.plan.seed);
    folder_.open();
  }

  void add(const Result& result, double progress) {
    folder_.add(result);
    if (spdlog::should_log(spdlog::level::debug)) {
      spdlog::debug("{} {} {}", to_string(result.outcome), result.property, result.c.line());
    }
    if (result.outcome == Outcome::fail && failed_++ == 0) {
      bar_.clear();
      const Finding& finding = result.findings.front();
      print(fmt::format("{} fails {}; it will be shrunk\n", kernel_.name, result.property) +
            field("case", result.c.line()) +
            field(finding.tensor.empty() ? to_string(finding.symptom) : finding.tensor,
                  finding.message) +
            "\n");
    }
    bar_.relabel(kernel_.name);
    bar_.show(progress, fmt::format("{} cases, {} failed", ++cases_, failed_));
  }

  void add(const Failure& failure) {
    folder_.add(failure);
    bar_.clear();
    print(format_failure(kernel_, failure));
  }

  void end(Summary& summary) {
    verification_.review.summary(summary);
    folder_.finish(kernel_, summary);
    bar_.clear();
    print(format_summary(kernel_, summary));
  }

  const Verification& verification_;
  const Kernel& kernel_;
  ResultsFolder& folder_;
  ProgressBar& bar_;
  int64_t cases_ = 0;
  int64_t failed_ = 0;
};

}  // namespace

std::vector<Summary> verify_aloud(const std::vector<Verification>& all, ResultsFolder& folder) {
  ProgressBar bar("");
  std::deque<Announcer> announcers;
  std::vector<Task> tasks;
  tasks.reserve(all.size());
  for (const Verification& each : all) {
    tasks.push_back(
        {each.kernel, each.plan, announcers.emplace_back(each, folder, bar).observer()});
  }
  std::vector<Summary> summaries;
  report_on_error(folder, [&] { summaries = verify(tasks); });
  return summaries;
}

int run_verify(VerifyArguments& arguments, const std::string& command_line) {
  const Plan plan = arguments.plan.plan(arguments.kernel.execution());
  const std::vector<Kernel> found = load_kernels(arguments.kernel, true);
  std::vector<Verification> all;
  if (arguments.kernel.names.empty()) {
    all = pick_bundled(found, plan);
  } else {
    for (const Kernel& kernel : found) all.push_back({kernel, plan});
  }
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
