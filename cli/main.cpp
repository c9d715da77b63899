// The command line: hands the arguments to a subcommand, and turns errors into exit statuses.
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "cli/common/command.hpp"
#include "cli/common/ctest_gpu.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/text.hpp"
#include "harness/worker/serve.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;
constexpr int kUnchecked = 3;

Command worker_command() {
  const auto arguments = std::make_shared<std::array<std::string, 2>>();
  auto& [kernel, device] = *arguments;
  return {
      .name = "worker",
      .flags = {{"kernel", &kernel, ""}, {"--device", &device, ""}},
      .run = [arguments](const std::string&) { return serve((*arguments)[0], (*arguments)[1]); }};
}

void add_flag(CLI::App& app, const Flag& flag) {
  if (bool* const* on = std::get_if<bool*>(&flag.target)) {
    app.add_flag(flag.name, **on, flag.help);
  } else if (int64_t* const* number = std::get_if<int64_t*>(&flag.target)) {
    const auto read = [flag, target = *number](const std::string& text) {
      *target = parse_integer(text).value_or(-1);
      if (*target >= flag.least) return;
      throw UsageError(
          fmt::format("{} {}: give a whole number from {}", flag.name, text, flag.least));
    };
    app.add_option_function<std::string>(flag.name, read, flag.help)->type_name("N");
  } else if (std::string* const* text = std::get_if<std::string*>(&flag.target)) {
    app.add_option(flag.name, **text, flag.help);
  } else {
    // A repeated flag takes one value each time, so that it cannot swallow a kernel's name.
    app.add_option(flag.name, *std::get<std::vector<std::string>*>(flag.target), flag.help)
        ->allow_extra_args(!flag.name.starts_with('-'));
  }
}

// CLI11 only says that it did not expect a word.
void reject_unknown_words(const std::vector<Command>& commands,
                          const std::vector<std::string>& words) {
  const auto first =
      std::ranges::find_if(words, [](const auto& word) { return !word.starts_with('-'); });
  if (first == words.end()) return;
  auto known = names_of(find_named(commands, "command", *first).flags);
  known.insert(known.end(), {"--help", "--verbose", "--quiet"});
  for (auto word = first; word != words.end() && *word != "--"; ++word) {
    const std::string name = word->substr(0, word->find('='));
    if (name.starts_with("--") && !contains(known, name)) throw unknown_name("flag", name, known);
  }
}

int dispatch(int argc, char** argv) {
  const std::vector<Command> commands{
      list_command(),      verify_command(),  repro_command(),    compare_command(),
      reference_command(), regress_command(), faults_command(),   report_command(),
      gate_command(),      bench_command(),   campaign_command(), worker_command(),
  };
  CLI::App app("Checks attention kernels against fp64 references, within derived bounds.",
               "attncheck");
  app.set_version_flag("--version", "attncheck " ATTNCHECK_VERSION);
  app.footer(
      "Exit status: 0 all passed, 1 a kernel failed, 2 bad usage or input, 3 too little was "
      "checked.");
  app.require_subcommand(0, 1);
  for (const Command& command : commands) {
    CLI::App& subcommand = *app.add_subcommand(command.name, command.summary);
    if (command.summary.empty()) subcommand.group("");
    for (const Flag& flag : command.flags) add_flag(subcommand, flag);
    subcommand.add_flag_callback(
        "-v,--verbose", [] { spdlog::set_level(spdlog::level::debug); },
        "Log each case, and what the kernel prints");
    subcommand.add_flag_callback(
        "-q,--quiet", [] { spdlog::set_level(spdlog::level::err); }, "Log only errors");
  }
  const std::vector<std::string> words(argv + 1, argv + argc);
  reject_unknown_words(commands, words);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& success) {
    return app.exit(success);
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadUsage;
  }
  return run_in_out_folder(find_named(commands, "command", app.get_subcommands()[0]->get_name()),
                           "attncheck " + shell_line(words));
}

// A run goes on when its output is lost, as its folder may still get the results.
int after_flushing_output(int status) {
  if (std::fflush(stdout) == 0 && !std::ferror(stdout)) return status;
  spdlog::error("cannot write to the standard output: the disk is full, or the file is closed");
  return status == kFailed ? kFailed : kBadUsage;
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  try {
    spdlog::set_default_logger(spdlog::stderr_color_mt("attncheck"));
    spdlog::set_pattern("%^%l%$: %v");
    attncheck::keep_freed_memory();
    attncheck::use_allotted_gpu();
    return attncheck::after_flushing_output(attncheck::dispatch(argc, argv));
  } catch (const attncheck::ErrorAfterFailure& error) {
    spdlog::error("{}", attncheck::printable(error.what()));
    return attncheck::kFailed;
  } catch (const attncheck::UsageError& error) {
    spdlog::error("{}", attncheck::printable(error.what()));
    return attncheck::kBadUsage;
  } catch (const std::exception& error) {
    spdlog::error("{}", attncheck::printable(error.what()));
    return attncheck::kUnchecked;
  }
}
