// attncheck compare and attncheck reference: the commands that take saved tensors.
#include "cli/compare/compare.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "cli/common/console.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/compare/diagnose.hpp"
#include "cli/compare/judge_outputs.hpp"
#include "cli/compare/other_entries.hpp"
#include "cli/compare/replay.hpp"
#include "cli/compare/write_dump.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

// In the units of Operator::work. Past it, the reference takes long enough to suggest a sample.
constexpr double kSlowWork = 5e10;

// One run of `compare`.
struct CompareRun {
  const CompareArguments& arguments;
  const std::string& command_line;
  const SavedCall& call;
  const Dump& dump;
  Execution execution;
  ResultsFolder& folder;
};

std::string describe_files(const SavedCall& call) {
  return field("layout", call.layout.words) + field("saved options", join(call.options, ", ")) +
         field("not used", join(call.unused, ", "));
}

std::string format_unchecked(const Kernel& kernel, const Case& c) {
  return fmt::format("NOT CHECKED {}\n", kernel.name) + field("case", c.line());
}

// Prints and records a result. As there is no other case to vouch for it, any weak tensor withholds
// the pass.
Verdict conclude(const CompareRun& run, const Kernel& kernel, const Result& result,
                 const Failure& failure, const std::string& diagnosis,
                 const std::string& notes = "") {
  Summary summary;
  summary.add(result);
  const SavedCall& call = run.call;
  if (!call.unread.empty()) summary.omissions.push_back(describe_unread(call.unread));
  // Beside --kernel, the upstream gradient is there for the kernel.
  if (call.has_idle_upstream && run.arguments.kernel.names.empty()) {
    summary.omissions.emplace_back(
        "there is an upstream gradient, but no gradient to judge: add the gradients, such as dv, "
        "or give grad=none to judge the forward pass alone");
  }
  run.folder.add(result);
  std::string text;
  if (result.outcome == Outcome::fail) {
    run.folder.add(failure);
    text = format_failure(kernel, failure);
  } else if (result.outcome == Outcome::pass && summary.verdict() != Verdict::passed) {
    text = format_unchecked(kernel, result.c) + format_tensors(result) +
           field("because", diagnosis.empty() || !summary.omissions.empty() ? summary.gap() : "") +
           "\n";
  } else {
    text = format_result(kernel, result);
  }
  text.pop_back();
  print(text + field("diagnosis", diagnosis) + notes + describe_files(run.call) + "\n");
  run.folder.finish(kernel, summary);
  return summary.verdict();
}

Verdict leave_unchecked(const CompareRun& run, const Kernel& saved, const std::string& notes) {
  print(format_unchecked(saved, run.dump.c) + notes + describe_files(run.call) + "\n");
  run.folder.finish(saved, {});
  return Verdict::unchecked;
}

Verdict judge_saved(const CompareRun& run, const Kernel& saved) {
  const int threads = run.execution.threads;
  const auto [result, diagnosis] = judge_outputs(run.dump, saved, threads);
  if (run.dump.outputs.values.empty()) {
    return leave_unchecked(
        run, saved,
        field("diagnosis", diagnosis) +
            field("because", run.call.unread.empty()
                                 ? "there are only inputs: --kernel runs a kernel on them"
                                 : "no tensor has the name of an output, such as o\n" +
                                       describe_unread(run.call.unread)));
  }
  return conclude(run, saved, result, explain_outputs(run.call, run.dump, result, threads),
                  diagnosis);
}

std::string diagnose_replay(const Kernel& kernel, const Replayed& replayed, int threads) {
  const Dump& dump = replayed.dump;
  const auto finite = [](const auto& entry) {
    return std::ranges::all_of(entry.second.values, [](double x) { return std::isfinite(x); });
  };
  if (std::ranges::all_of(dump.outputs.values, finite)) return "";
  return diagnose_range(dump, dump.evaluate(kernel.profile, threads), replayed.result.findings,
                        kernel.profile, threads);
}

Verdict judge_kernel(const CompareRun& run, const Kernel& kernel) {
  const Setting setting{.kernel = kernel, .execution = run.execution};
  const int threads = run.execution.threads;
  const auto run_kernel = [&] {
    WorkerPool pool(kernel.command, 1);
    return replay_inputs(setting, pool, run.dump.c, run.dump.inputs);
  };
  Replayed replayed = run_kernel();
  const Result whole = replayed.result;
  const std::string diagnosis = diagnose_replay(kernel, replayed, threads);
  std::string notes;
  Failure failure{.result = whole, .original = whole.c, .reproduce = run.command_line};
  if (whole.outcome == Outcome::fail) {
    failure.hints = find_hints(replayed.dump, whole.findings, kernel.profile, threads);
    failure.runs = 2;
    failure.failed_runs += run_kernel().result.outcome == Outcome::fail;
    if (failure.failed_runs == failure.runs) replayed = shrink_by_slicing(setting, replayed);
    failure.result = replayed.result;
    notes += field("slice", describe_slice(whole.c, replayed));
  }
  if (const auto& path = run.arguments.dump; !path.empty()) {
    notes += write_dump(path, replayed.dump, kernel, threads, replayed.result.findings, "compare");
  }
  return conclude(run, kernel, whole, failure, diagnosis, notes);
}

Verdict judge_all(const CompareRun& run, const std::vector<Kernel>& kernels) {
  if (operator_of(run.dump.c).work(run.dump.c) > kSlowWork) {
    spdlog::info("this is a large case; --case 'sample=64 grad=none' checks one query in 64");
  }
  Verdict verdict = Verdict::passed;
  for (const Kernel& kernel : kernels) {
    const bool saved = kernel.command.empty();
    verdict = worse(verdict, saved ? judge_saved(run, kernel) : judge_kernel(run, kernel));
  }
  return verdict;
}

enum class SavedOutputs { judged, left_out };

int compare_files(CompareArguments& arguments, const std::string& command_line,
                  SavedOutputs outputs) {
  const Execution execution = arguments.kernel.execution();
  const SavedCall call(arguments.file, arguments.kernel.op, arguments.kernel.profile);
  const Kernel saved{
      .name = arguments.name.empty() ? join(arguments.file.files, " ") : arguments.name,
      .op = &operator_of(call.given),
      .device = "saved",
      .device_name = "computed elsewhere",
      .profile = call.profile};
  arguments.kernel.op = saved.op->signature.name;
  const auto kernels =
      arguments.kernel.names.empty() ? std::vector<Kernel>() : load_kernels(arguments.kernel);
  if (!arguments.dump.empty()) {
    require_dump_path(arguments.dump, "compare", call.files.paths);
    if (kernels.size() != 1) throw UsageError("--dump needs exactly one --kernel");
  }
  const Dump dump = call.load(call.layout);
  const auto bad_inputs = non_finite_inputs(dump);
  const bool judges_saved =
      kernels.empty() || (outputs == SavedOutputs::judged && !dump.outputs.values.empty());
  auto listed = bad_inputs.empty() ? kernels : std::vector<Kernel>();
  if (judges_saved || listed.empty()) listed.insert(listed.begin(), saved);
  ResultsFolder folder(arguments.out, {command_line, ATTNCHECK_VERSION}, listed);
  const CompareRun run{arguments, command_line, call, dump, execution, folder};
  const Verdict verdict =
      bad_inputs.empty()
          ? judge_all(run, listed)
          : leave_unchecked(run, saved,
                            field("diagnosis",
                                  "the inputs were already non-finite, so the cause lies before "
                                  "this call: save and compare an earlier one\n" +
                                      join(bad_inputs, "\n")));
  write_reports(folder);
  return static_cast<int>(verdict);
}

}  // namespace

int run_compare(CompareArguments& arguments, const std::string& command_line) {
  return compare_files(arguments, command_line, SavedOutputs::judged);
}

int repro_dump(const ReproArguments& arguments, const std::string& command_line) {
  if (arguments.kernel.names.empty())
    throw UsageError("give the --kernel to run on the dump's inputs; compare judges its outputs");
  if (!arguments.after.empty() || !arguments.save.empty() || arguments.property != "accuracy")
    throw UsageError("--after, --save and --property need a case line, and not a dump");
  CompareArguments same{.file = {.files = arguments.words},
                        .kernel = arguments.kernel,
                        .dump = arguments.dump,
                        .out = arguments.out};
  return compare_files(same, command_line, SavedOutputs::left_out);
}

int run_reference(CompareArguments& arguments, const std::string& /*command_line*/) {
  const SavedCall call(arguments.file, arguments.kernel.op, arguments.kernel.profile);
  require_dump_path(arguments.dump, "reference", call.files.paths);
  if (!call.unread.empty()) throw UsageError(describe_unread(call.unread));
  const Dump dump = call.load(call.layout);
  if (const auto lines = non_finite_inputs(dump); !lines.empty())
    throw UsageError(join(lines, "; "));
  write_reference(arguments.dump, dump, call.layout, call.profile,
                  arguments.kernel.execution().threads);
  if (arguments.dump == kStandardOutput) return 0;
  print("wrote " + arguments.dump + "\n" + field("case", dump.c.line()) + describe_files(call));
  return 0;
}

}  // namespace attncheck
