// attncheck gate: holds kernels against a baseline and their previous build, for CI.
#include <fmt/core.h>

#include "cli/commands.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/common/verdict_screen.hpp"
#include "cli/gate/changes.hpp"
#include "cli/gate/gate_run.hpp"
#include "cli/gate/plugin_file.hpp"
#include "cli/gate/speed_gate.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/variants/choose.hpp"

namespace attncheck {
namespace {

Baseline open_baseline(const GateArguments& arguments) {
  const std::filesystem::path path = arguments.baseline;
  if (path.empty()) {
    if (arguments.update) throw UsageError("--update needs --baseline FILE");
    if (arguments.previous.empty())
      throw UsageError("gate needs --baseline FILE, --previous BUILD, or both");
    return {};
  }
  if (std::filesystem::exists(path)) return read_baseline(path);
  if (!arguments.update)
    throw UsageError(
        fmt::format("the baseline {} does not exist; --update makes it", path.string()));
  make_folder(std::filesystem::absolute(path).parent_path());
  return empty_baseline(path);
}

std::vector<std::string> default_names(const Baseline& baseline, const std::string& op) {
  std::vector<std::string> names;
  for (const Record& record : baseline.records) {
    if (!contains(names, record.kernel.name) &&
        contains({"", record.kernel.op->signature.name}, op))
      names.push_back(record.kernel.name);
  }
  return names;
}

// The baseline's kernels that a plugin, which was named as a whole, no longer holds.
std::vector<Kernel> find_vanished(const Baseline& baseline, const std::vector<std::string>& names,
                                  const std::vector<Kernel>& kernels) {
  std::vector<Kernel> vanished;
  for (const Record& record : baseline.records) {
    const Kernel& old = record.kernel;
    const auto holds_it = [&](const std::string& name) {
      return same_name(name, old.name) || same_name(name, old.name.substr(0, old.name.rfind(':')));
    };
    const auto is_it = [&](const Kernel& kernel) { return same_name(kernel.name, old.name); };
    if (std::ranges::any_of(names, holds_it) && std::ranges::none_of(kernels, is_it) &&
        std::ranges::count(kernels, old.place(), &Kernel::place) > 0)
      vanished.push_back(old);
  }
  return vanished;
}

}  // namespace

int run_gate(GateArguments& arguments, const std::string& command_line) {
  const Baseline baseline = open_baseline(arguments);
  const Plan plan = arguments.plan.plan(arguments.kernel.execution());
  auto& names = arguments.kernel.names;
  if (names.empty()) {
    names = default_names(baseline, arguments.kernel.op);
    if (auto here = arguments.kernel.runnable(names); !here.empty()) names = std::move(here);
  }
  auto kernels = load_kernels(arguments.kernel);
  if (kernels.empty()) throw UsageError("no kernel computes " + arguments.kernel.op);
  // A mistake in the file shows before any kernel runs.
  for (const Kernel& kernel : kernels) static_cast<void>(KnownFailures(baseline.known, kernel));
  const auto vanished = find_vanished(baseline, names, kernels);
  const SpeedGate speed(arguments, kernels);

  RunInfo info{.command = command_line, .version = ATTNCHECK_VERSION, .seed = plan.seed};
  if (!arguments.changed_since.empty()) {
    const Picked picked = pick_changed(kernels, baseline, arguments.changed_since, arguments.out);
    std::erase_if(kernels,
                  [&](const Kernel& kernel) { return !contains(picked.names, kernel.name); });
    info.remarks.push_back({"changes", picked.account});
    print("since " + arguments.changed_since + "\n" + field("changes", picked.account) + "\n");
  }
  for (Kernel& kernel : kernels) choose_variants(kernel, plan);
  auto listed = kernels;
  if (!arguments.update) listed.insert(listed.end(), vanished.begin(), vanished.end());
  ResultsFolder folder(arguments.out, info, listed);

  // They are taken before the run, during which a plugin may be built again.
  std::map<std::string, std::string> builds;
  for (const Kernel& kernel : kernels) builds[kernel.name] = build_digest(kernel.name);

  Verdict verdict = Verdict::passed;
  std::vector<Record> records;
  std::vector<std::function<void(Summary&)>> timings;
  timings.reserve(kernels.size());
  report_on_error(folder, [&] {
    for (const Kernel& kernel : kernels) timings.push_back(speed.run(kernel, folder));
  });
  for (GateOutcome& gated :
       gate_kernels(kernels, baseline, plan, arguments.update, folder, timings)) {
    verdict = worse(verdict, gated.verdict);
    gated.record.build = builds.at(gated.record.kernel.name);
    records.push_back(std::move(gated.record));
  }
  for (const Kernel& kernel : vanished) {
    const Summary summary{
        .alarms = {
            {"lost coverage", "the baseline has this kernel, and its plugin no longer does"}}};
    records.push_back({.kernel = kernel});
    if (arguments.update) {
      print(kernel.name + " is no longer in its plugin, and leaves the baseline\n");
      continue;
    }
    folder.finish(kernel, summary);
    print(format_summary(kernel, summary, asked_detail()));
    verdict = Verdict::failed;
  }
  write_reports(folder);

  if (records.empty()) {
    print("NO KERNEL WAS RUN: the changes touch none\n");
  } else if (!arguments.update) {
    print("gate: " + verdict_word(verdict) + "\n");
  } else if (verdict == Verdict::passed) {
    update_baseline(baseline.path, records);
    print("updated " + baseline.path + "\n");
  } else {
    print(baseline.path + " was NOT updated: only a run that passes is recorded\n");
  }
  return static_cast<int>(verdict);
}

}  // namespace attncheck
