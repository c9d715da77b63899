// sanitizer: compute-sanitizer's four tools find nothing. Each needs a worker of its own.
#include <fmt/core.h>

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

constexpr double kSlowdown = 30;
constexpr double kExitSeconds = 60;
constexpr size_t kLinesShown = 6;
// initcheck's report does not name the instruction, so such a copy cannot be told from a real read.
constexpr const char* kPartialCopies =
    "\nIf this read is a cp.async with a smaller source size: initcheck counts the whole copy as "
    "read, so write the bytes after the source too.";

Case draw_for_sanitizer(Draw& draw) {
  draw.budget = 4e6;
  return draw.any_case();
}

// The tool's lines, without its banner.
std::vector<std::string> report_lines(const std::string& output) {
  const std::string prefix = "========= ";
  std::vector<std::string> lines;
  for (const auto& line : split(output, "\n")) {
    if (line.starts_with(prefix) && line.size() > prefix.size() &&
        line != prefix + "COMPUTE-SANITIZER") {
      lines.push_back(line.substr(prefix.size()));
    }
  }
  return lines;
}

void run_tool(Trial& trial, const std::string& tool) {
  std::vector<std::string> command{"compute-sanitizer", "--tool", tool, "--print-limit", "4",
                                   "--show-backtrace",  "no"};
  if (tool == "memcheck") command.insert(command.end(), {"--report-api-errors", "no"});
  command.insert(command.end(), trial.kernel.command.begin(), trial.kernel.command.end());
  Call call = trial.call();
  call.sanitized = true;
  const Arena arena(call, trial.kernel, trial.execution.threads);
  Worker worker(command);
  const Reply reply = trial.send(worker, call, arena, kSlowdown);
  worker.process().stop(kExitSeconds);
  auto lines = report_lines(reply.output + worker.process().output());

  // Only its closing line shows that the tool watched to the end.
  const auto summary = std::ranges::find_if(
      lines, [](const std::string& line) { return line.find("SUMMARY: ") != std::string::npos; });
  const bool clean = summary != lines.end() && summary->find("SUMMARY: 0 ") != std::string::npos;
  if (summary == lines.end() || clean) trial.require_ok(reply);
  if (clean) return;
  const bool watched = summary != lines.end();
  lines.resize(std::min(lines.size(), kLinesShown));
  const std::string report = join(lines, "\n");
  if (!watched || report.find("not supported") != std::string::npos) {
    throw EnvironmentError(
        fmt::format("compute-sanitizer --tool {} did not work here:\n{}", tool, report));
  }
  trial.object({.symptom = Symptom::sanitizer,
                .tensor = tool,
                .message = tool == "initcheck" ? report + kPartialCopies : report});
}

void check_tools(Trial& trial) {
  if (trial.kernel.device != "cuda") {
    throw EnvironmentError(
        fmt::format("compute-sanitizer needs a GPU, and {} runs on the host", trial.kernel.name));
  }
  for (const char* tool : {"memcheck", "racecheck", "synccheck", "initcheck"})
    run_tool(trial, tool);
  check_accuracy(trial);
}

}  // namespace

extern const Property kSanitizer{
    .name = "sanitizer",
    .summary = "memcheck, racecheck, synccheck and initcheck find nothing (with --sanitize)",
    .weight = 0,
    .draw = draw_for_sanitizer,
    .check = check_tools};

}  // namespace attncheck::inline properties
