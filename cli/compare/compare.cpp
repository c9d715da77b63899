// attncheck compare and attncheck reference: the commands that take saved tensors.
#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/compare/diagnose.hpp"
#include "cli/compare/other_entries.hpp"
#include "cli/compare/replay.hpp"
#include "cli/compare/write_dump.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/judge/dropout_mask.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

constexpr double kSlowWork = 5e10;  // in the units of Operator::work

// One run of `compare`.
struct Session {
  const CompareArguments& arguments;
  const std::string& command_line;
  const Reading& reading;
  const Dump& dump;
  Execution execution;
  ResultsFolder& folder;
};

std::string describe_files(const Reading& reading) {
  return field("layout", reading.layout.words) +
         field("saved options", join(reading.options, ", ")) +
         field("not used", join(reading.unused, ", "));
}

std::string format_unchecked(const Kernel& kernel, const Case& c) {
  return fmt::format("NOT CHECKED {}\n", kernel.name) + field("case", c.line());
}

// Prints and records a result. As there is no other case to vouch for it, any weak tensor withholds
// the pass.
Verdict conclude(const Session& session, const Kernel& kernel, const Result& result,
                 const Failure& failure, const std::string& diagnosis,
                 const std::string& notes = "") {
  Summary summary;
  summary.add(result);
  const Reading& reading = session.reading;
  if (!reading.unread.empty()) summary.omissions.push_back(describe_unread(reading.unread));
  // Beside --kernel, the upstream gradient is there for the kernel.
  if (reading.has_idle_upstream && session.arguments.kernel.names.empty()) {
    summary.omissions.emplace_back(
        "there is an upstream gradient, but no gradient to judge: add the gradients, such as dv, "
        "or give grad=none to judge the forward pass alone");
  }
  session.folder.add(result);
  std::string text;
  if (result.outcome == Outcome::fail) {
    session.folder.add(failure);
    text = format_failure(kernel, failure);
  } else if (result.outcome == Outcome::pass && summary.verdict() != Verdict::passed) {
    text = format_unchecked(kernel, result.c) + format_tensors(result) +
           field("because", diagnosis.empty() || !summary.omissions.empty() ? summary.gap() : "") +
           "\n";
  } else {
    text = format_result(kernel, result);
  }
  text.pop_back();
  print(text + field("diagnosis", diagnosis) + notes + describe_files(session.reading) + "\n");
  session.folder.finish(kernel, summary);
  return summary.verdict();
}

Verdict leave_unchecked(const Session& session, const Kernel& saved, const std::string& notes) {
  print(format_unchecked(saved, session.dump.c) + notes + describe_files(session.reading) + "\n");
  session.folder.finish(saved, {});
  return Verdict::unchecked;
}

// A saved dropout mask faces the same tests as a recovered one. Probes of a kernel that drops
// nothing show which weights count.
std::optional<Finding> judge_saved_mask(const Dump& dump) {
  const Case& c = dump.c;
  const Operand* observed = observed_operand(c);
  if (observed == nullptr) return std::nullopt;
  const Operand& output = *std::ranges::find(c.signature->operands, Role::output, &Operand::role);
  Array mask = operator_of(c).observe(c, dump.inputs, [&](const Case&, const Arrays&) {
    return Arrays{{output.name, Array(c.shape(output), 1)}};
  });
  std::ranges::transform(mask.values, dump.inputs.at(observed->name).values, mask.values.begin(),
                         std::multiplies());
  return judge_mask(observed->name, c.axes(*observed), mask, c.real(observed->needs[0]));
}

Verdict judge_saved(const Session& session, const Kernel& saved) {
  const Dump& dump = session.dump;
  const int threads = session.execution.threads;
  const Numerics numerics = numerics_for(dump.c, saved.profile);
  const Expectations expected = saved.op->evaluate(dump.c, dump.inputs, numerics, threads);
  auto [tensors, findings, weak] = judge(dump.c, dump.outputs, expected, numerics, threads);
  const std::string diagnosis = diagnose_range(dump, expected, findings, saved.profile, threads);
  if (dump.outputs.values.empty()) {
    return leave_unchecked(
        session, saved,
        field("diagnosis", diagnosis) +
            field("because", session.reading.unread.empty()
                                 ? "there are only inputs: --kernel runs a kernel on them"
                                 : "no tensor has the name of an output, such as o\n" +
                                       describe_unread(session.reading.unread)));
  }
  const bool wrong_values = !findings.empty();
  if (auto finding = judge_saved_mask(dump)) findings.push_back(std::move(*finding));
  const Result result{.kernel = saved.name,
                      .device = saved.device,
                      .property = kSavedTensors,
                      .c = dump.c,
                      .outcome = findings.empty() ? Outcome::pass : Outcome::fail,
                      .weak = weak,
                      .findings = findings,
                      .tensors = tensors};
  Failure failure{.result = result, .original = dump.c};
  if (wrong_values) {
    failure.hints = reading_hints(session.reading, dump, findings, saved.profile, threads);
    if (failure.hints.empty())
      failure.hints = reference_hints(dump, findings, saved.profile, threads);
    if (const auto& unread = session.reading.unread; !unread.empty()) {
      failure.hints.push_back(
          fmt::format("the reference knows nothing of {:.300}", join(unread, ", ")));
    }
  }
  return conclude(session, saved, result, failure, diagnosis);
}

std::string diagnose_replay(const Kernel& kernel, const Replayed& replayed, int threads) {
  const auto& [c, inputs, outputs] = replayed.dump;
  const auto finite = [](const auto& entry) {
    return std::ranges::all_of(entry.second.values, [](double x) { return std::isfinite(x); });
  };
  if (std::ranges::all_of(outputs.values, finite)) return "";
  const auto expected = kernel.op->evaluate(c, inputs, numerics_for(c, kernel.profile), threads);
  return diagnose_range(replayed.dump, expected, replayed.result.findings, kernel.profile, threads);
}

Verdict judge_kernel(const Session& session, const Kernel& kernel) {
  const Setting setting{.kernel = kernel, .execution = session.execution};
  const int threads = session.execution.threads;
  const auto call = [&] {
    WorkerPool pool(kernel.command, 1);
    return replay_inputs(setting, pool, session.dump.c, session.dump.inputs);
  };
  Replayed replayed = call();
  const Result whole = replayed.result;
  const std::string diagnosis = diagnose_replay(kernel, replayed, threads);
  std::string notes;
  Failure failure{.result = whole, .original = whole.c, .reproduce = session.command_line};
  if (whole.outcome == Outcome::fail) {
    failure.hints = reference_hints(replayed.dump, whole.findings, kernel.profile, threads);
    failure.runs = 2;
    failure.failed_runs += call().result.outcome == Outcome::fail;
    if (failure.failed_runs == failure.runs) replayed = shrink_by_slicing(setting, replayed);
    failure.result = replayed.result;
    notes += field("slice", describe_slice(whole.c, replayed));
  }
  if (const auto& path = session.arguments.dump; !path.empty()) {
    notes += write_dump(path, replayed.dump, kernel, threads, replayed.result.findings, "compare");
  }
  return conclude(session, kernel, whole, failure, diagnosis, notes);
}

Verdict judge_all(const Session& session, const std::vector<Kernel>& kernels) {
  if (operator_of(session.dump.c).work(session.dump.c) > kSlowWork) {
    spdlog::info("this is a large case; --case 'sample=64 grad=none' checks one query in 64");
  }
  Verdict verdict = Verdict::passed;
  for (const Kernel& kernel : kernels) {
    const bool saved = kernel.command.empty();
    verdict = worse(verdict, saved ? judge_saved(session, kernel) : judge_kernel(session, kernel));
  }
  return verdict;
}

std::string profile_for(const CompareArguments& arguments, const Reading& reading) {
  std::string profile =
      arguments.kernel.profile.empty() ? reading.profile : arguments.kernel.profile;
  parse_profile(profile);
  return profile;
}

}  // namespace

int run_compare(CompareArguments& arguments, const std::string& command_line) {
  const Execution execution = arguments.kernel.execution();
  const Reading reading(arguments.file, arguments.kernel.op);
  const Kernel saved{
      .name = arguments.name.empty() ? join(arguments.file.files, " ") : arguments.name,
      .op = &operator_of(reading.given),
      .device = "saved",
      .device_name = "computed elsewhere",
      .profile = profile_for(arguments, reading)};
  arguments.kernel.op = saved.op->signature.name;
  const auto kernels =
      arguments.kernel.names.empty() ? std::vector<Kernel>() : load_kernels(arguments.kernel);
  if (!arguments.dump.empty()) {
    require_dump_path(arguments.dump, "compare", reading.files.paths);
    if (kernels.size() != 1) throw UsageError("--dump needs exactly one --kernel");
  }
  const Dump dump = reading.load(reading.layout);
  const auto bad_inputs = non_finite_inputs(dump);
  const bool judges_saved = kernels.empty() || !dump.outputs.values.empty();
  auto listed = bad_inputs.empty() ? kernels : std::vector<Kernel>();
  if (judges_saved || listed.empty()) listed.insert(listed.begin(), saved);
  ResultsFolder folder(arguments.out, {command_line, ATTNCHECK_VERSION}, listed);
  const Session session{arguments, command_line, reading, dump, execution, folder};
  const Verdict verdict =
      bad_inputs.empty()
          ? judge_all(session, listed)
          : leave_unchecked(
                session, saved,
                field("diagnosis",
                      "the inputs were already non-finite, so the cause lies before this call\n" +
                          join(bad_inputs, "\n")));
  write_reports(folder);
  return static_cast<int>(verdict);
}

int run_reference(CompareArguments& arguments, const std::string& /*command_line*/) {
  const Reading reading(arguments.file, arguments.kernel.op);
  require_dump_path(arguments.dump, "reference", reading.files.paths);
  if (!reading.unread.empty()) throw UsageError(describe_unread(reading.unread));
  const std::string profile = profile_for(arguments, reading);
  const Dump dump = reading.load(reading.layout);
  if (const auto lines = non_finite_inputs(dump); !lines.empty())
    throw UsageError(join(lines, "; "));
  write_reference(arguments.dump, dump, reading.layout, profile,
                  arguments.kernel.execution().threads);
  if (arguments.dump == kStandardOutput) return 0;
  print("wrote " + arguments.dump + "\n" + field("case", dump.c.line()) + describe_files(reading));
  return 0;
}

}  // namespace attncheck
