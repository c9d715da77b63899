// attncheck report, and the reports that every run leaves in its folder.
#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

struct ReportFormat {
  std::string_view name;
  const char* file;
  std::string (*render)(const Report&);
};

constexpr std::array<ReportFormat, 6> kFormats{{{"terminal", nullptr, to_terminal},
                                                {"markdown", kMarkdownFile, to_markdown},
                                                {"csv", kCsvFile, to_csv},
                                                {"junit", kJunitFile, to_junit},
                                                {"html", kPageFile, to_html},
                                                {"json", nullptr, to_json}}};

void write_files(const Report& report, const std::filesystem::path& folder) {
  for (const ReportFormat& format : kFormats) {
    if (format.file) write_atomically(folder / format.file, format.render(report));
  }
}

// A further error must not take the place of the first.
void report_abandoned(ResultsFolder& folder, const std::string& cause) try {
  folder.abandon(cause);
  write_reports(folder);
} catch (const std::exception& error) {
  spdlog::warn("the reports are missing: {}", printable(error.what()));
}

void require_no_other_run(const ReportArguments& arguments) {
  const std::filesystem::path out = arguments.out;
  std::error_code not_there;
  const auto is_out = [&](const std::string& folder) {
    return std::filesystem::equivalent(folder, out, not_there);
  };
  const auto holds = [&](const char* name) {
    return std::filesystem::exists(out / name, not_there);
  };
  const auto is_in_out = [&](const std::string& folder) { return is_out(folder + "/.."); };
  if (out.empty() || std::ranges::any_of(arguments.folders, is_out)) return;
  // A campaign marks its folder, and keeps its shards in subfolders.
  if (!holds(kRunFile) &&
      (!holds(".campaign") || std::ranges::any_of(arguments.folders, is_in_out)))
    return;
  throw UsageError(
      fmt::format("--out {} holds another run and its reports: give another folder", out.string()));
}

}  // namespace

Verdict Report::verdict() const {
  Verdict verdict = kernels.empty() ? Verdict::unchecked : Verdict::passed;
  for (const KernelReport& entry : kernels) verdict = worse(verdict, entry.summary.verdict());
  return verdict;
}

std::string Report::headline() const {
  if (kernels.empty()) return "no kernel was run";
  const Verdict worst = verdict();
  const int64_t count = std::ranges::count_if(
      kernels, [&](const KernelReport& entry) { return entry.summary.verdict() == worst; });
  const char* what = worst == Verdict::passed   ? "passed"
                     : worst == Verdict::failed ? "failed"
                                                : "did not earn a pass";
  const std::string all = counted(std::ssize(kernels), "kernel");
  return count == std::ssize(kernels) ? all + " " + what
                                      : fmt::format("{} of {} {}", count, all, what);
}

void write_reports(ResultsFolder& folder) {
  if (folder.path().empty()) return;
  folder.open();
  write_files(read_report({folder.path()}), folder.path());
}

void report_on_error(ResultsFolder& folder, const std::function<void()>& part) try {
  part();
} catch (const std::exception& error) {
  // Until a kernel has started, the error may be a slip in the flags, which leaves no trace.
  if (folder.is_open()) report_abandoned(folder, error.what());
  if (folder.has_failure()) throw ErrorAfterFailure(error.what());
  throw;
}

int run_report(ReportArguments& arguments, const std::string& /*command_line*/) {
  const ReportFormat& format = find_named(kFormats, "format", arguments.format);
  if (arguments.folders.empty()) throw UsageError("report needs a folder that --out has filled");
  require_no_other_run(arguments);
  const Report report = read_report(arguments.folders);
  if (!arguments.out.empty()) write_files(report, arguments.out);
  print(format.render(report));
  return static_cast<int>(report.verdict());
}

}  // namespace attncheck
