// The flags of every subcommand. They are in one file because CLI11 is slow to compile.
#include "cli/command_line.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <optional>
#include <span>

#include "cli/commands.hpp"
#include "cli/common/out_folder.hpp"
#include "cli/common/progress.hpp"
#include "cli/compare/compare.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "harness/formula.hpp"
#include "harness/worker/serve.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

using Strings = std::vector<std::string>;

constexpr const char* kOutHelp = "Save the results and reports in this folder";
constexpr const char* kKernelsHelp =
    "file.py:function, plugin.so, an adapter such as torch:flash, or a bundled kernel (default: "
    "the bundled ones)";
constexpr const char* kKernelHelp = "The kernel, named as for verify (default: the bundled ones)";
constexpr const char* kPreviousHelp =
    "An earlier build to time against: a plugin, a Python file or an attncheck executable";

// CLI11 itself would read 010 as octal.
void add_number(CLI::App& app, const char* name, int64_t& number, int64_t least, const char* help) {
  const auto read = [=, &number](const std::string& text) {
    number = parse_integer(text).value_or(-1);
    if (number < least)
      throw UsageError(fmt::format("{} {}: give a whole number from {}", name, text, least));
  };
  app.add_option_function<std::string>(name, read, help)->type_name("N");
}

// It takes one value each time, so that it cannot swallow a kernel's name.
void add_repeated(CLI::App& app, const char* name, Strings& values, const char* help) {
  app.add_option(name, values, help)->allow_extra_args(false);
}

// Of the shared flags that `add` adds, keeps those that `only` names.
template <class Arguments>
void add_only(CLI::App& app, void (*add)(CLI::App&, Arguments&), Arguments& a,
              const Strings& only) {
  const size_t before = app.get_options().size();
  add(app, a);
  const std::vector<CLI::Option*> options = app.get_options();
  for (CLI::Option* option : std::span(options).subspan(before)) {
    if (!contains(only, option->get_name())) app.remove_option(option);
  }
}

void kernel_flags(CLI::App& app, KernelArguments& a) {
  app.add_option_function<std::string>(
      "--op", [&a](const std::string& text) { a.op = load_operator(text, own_executable()); },
      "What the kernel computes: an operator such as gla, or a formula such as my.py:function");
  app.add_option("--device", a.device,
                 "cuda, host (the CPU), or auto for the GPU if there is one (default: auto)");
  app.add_option("--profile", a.profile,
                 "The roundings to allow, such as tf32 (default: the kernel's own profile)");
  add_number(app, "--schedule", a.schedule, 0,
             "On the CPU, run a bundled kernel's threads in another order");
  app.add_option("--timeout", a.timeout,
                 "The time after which a small case counts as a hang (default: 20s)");
  add_number(app, "--threads", a.threads, 1, "How many threads to use (default: all cores)");
  add_repeated(app, "--declare", a.declarations,
               "State a convention or limit of the kernel, as in layout=bhtd");
  app.add_flag("--no-probe", a.no_probe,
               "Do not call the kernel first to find its limits and conventions");
}

void plan_flags(CLI::App& app, PlanArguments& a) {
  add_repeated(app, "--dtype", a.dtypes, "Check only these dtypes, as in fp16,bf16");
  add_repeated(app, "--property", a.properties,
               "Run only these kinds of test, as in accuracy,layout");
  add_repeated(app, "--where", a.where,
               "Check only cases that meet conditions, as in 'tq<=2 d=128 tk%256=0'");
  const auto set_model = [&a](const std::string& name) {
    if (name.empty()) throw UsageError("--model is empty: give a model's name or its config.json");
    a.model = name;
  };
  app.add_option_function<std::string>(
      "--model", set_model,
      "Check one model's shapes: a name such as llama-3.1-8b, a config.json, or a .txt of cases");
  add_number(app, "--tp", a.ranks, 1, "The model's degree of tensor parallelism (default: 1)");
  add_number(app, "--seed", a.seed, 0, "Another seed gives other cases (default: 0)");
  add_number(app, "--cases", a.cases, 1,
             "How many cases each kernel gets (default: 2400 on a GPU, 600 on the CPU)");
  app.add_option("--time", a.time, "Check each kernel for this long, as in 60s");
  app.add_option("--shard", a.shard, "Run one part of the cases: 3/8 is the third of eight");
  app.add_flag("--sanitize", a.sanitize, "Also run some cases under compute-sanitizer");
  add_number(app, "--max-failures", a.max_failures, 1,
             "Stop checking a kernel after this many failed cases (default: no limit)");
  app.add_option("--shrink-time", a.shrink_time,
                 "The most time to spend on making one failing case smaller (default: 30s)");
}

void file_flags(CLI::App& app, FileArguments& a) {
  app.add_option(
      "file", a.files,
      "Files of type .safetensors, .npy, .npz or .pt; q=FILE names a file's only tensor");
  app.add_option("--case", a.case_words,
                 "Options that the files lack, as in 'causal=bottom_right scale=0.1'");
  add_repeated(app, "--layout", a.layouts,
               "The order of the axes, as in bhtd, or lse=bht for one tensor");
  add_repeated(app, "--use", a.uses, "Read an entry under a known name, as in dq=dq_triton");
  add_repeated(app, "--ignore", a.ignored,
               "Skip these entries of the files, as in 'out_ref,mlp.*'");
  app.add_flag("--strict", a.strict, "Refuse a tensor that would not be used, even a harmless one");
}

void list_flags(CLI::App& app, ListArguments& a) {
  app.description("Show the operators, kernels, properties, profiles, input patterns and models");
  app.add_flag("--json", a.as_json, "Print it as JSON");
}

void verify_flags(CLI::App& app, VerifyArguments& a) {
  app.description("Check kernels on generated cases");
  app.add_option("kernel", a.kernel.names, kKernelsHelp);
  app.add_option("--out", a.out, kOutHelp);
  plan_flags(app, a.plan);
  kernel_flags(app, a.kernel);
}

void repro_flags(CLI::App& app, ReproArguments& a) {
  app.description("Check a kernel on one case, or on a file of cases");
  app.add_option("case", a.words,
                 "A case such as 'softmax_attention tq=65 d=32', a file of cases, or a dump");
  add_repeated(app, "--kernel", a.kernel.names, kKernelHelp);
  app.add_option("--property", a.property, "The kind of test (default: accuracy)");
  add_repeated(app, "--after", a.after, "A case to call first in the same process");
  app.add_flag("--shrink", a.shrink, "Make a failing case as small as possible");
  app.add_option(
      "--dump", a.dump,
      "Save the tensors to this .safetensors file, with a script that shows the failure");
  app.add_option("--save", a.save, "Write the first failure to regressions/NAME.toml");
  app.add_option("--out", a.out, kOutHelp);
  kernel_flags(app, a.kernel);
}

void compare_flags(CLI::App& app, CompareArguments& a) {
  app.description("Check saved tensors, or run a kernel on saved inputs");
  file_flags(app, a.file);
  add_repeated(app, "--kernel", a.kernel.names,
               "Run this kernel on the inputs, and cut them down if it fails");
  app.add_option("--dump", a.dump,
                 "Save the smallest failing inputs to this .safetensors file, with a script");
  app.add_option("--name", a.name,
                 "The name of the saved outputs in reports (default: the files' names)");
  app.add_option("--out", a.out, kOutHelp);
  kernel_flags(app, a.kernel);
}

void reference_flags(CLI::App& app, CompareArguments& a) {
  app.description("Write the fp64 results and their bounds for saved inputs");
  file_flags(app, a.file);
  app.add_option("--dump", a.dump, "The .safetensors file to write, or - for stdout");
  add_only(app, kernel_flags, a.kernel, {"--op", "--profile", "--threads"});
}

void regress_flags(CLI::App& app, RegressArguments& a) {
  app.description("Try reported bugs on a kernel");
  app.add_option("name", a.words,
                 "Regression files, folders of them, or bundled names (default: the bundled ones)");
  add_repeated(app, "--kernel", a.kernel.names, kKernelHelp);
  app.add_option("--previous", a.previous, kPreviousHelp);
  app.add_flag("--list", a.list, "List the regressions, and run nothing");
  app.add_option("--out", a.out, kOutHelp);
  kernel_flags(app, a.kernel);
}

void faults_flags(CLI::App& app, FaultsArguments& a) {
  app.description("Measure how many deliberate bugs in the bundled kernels attncheck catches");
  app.add_option("name", a.names,
                 "Faults or categories (default: all, and then the kernels without them)");
  app.add_flag("--replay", a.replay, "Run only the case that is known to show each fault");
  app.add_flag("--list", a.list, "List the faults, and run nothing");
  add_only(app, plan_flags, a.plan, {"--seed", "--cases", "--shrink-time"});
  add_only(app, kernel_flags, a.kernel, {"--schedule", "--timeout", "--threads"});
}

void report_flags(CLI::App& app, ReportArguments& a) {
  app.description("Show or merge saved runs, with tolerances for each dtype");
  app.add_option("folder", a.folders, "Folders that --out has filled");
  app.add_option("--format", a.format,
                 "terminal, markdown, csv, junit, html or json (default: terminal)");
  app.add_option("--out", a.out,
                 "Save the report in this folder, as markdown, csv, junit and html");
}

void gate_flags(CLI::App& app, GateArguments& a) {
  app.description("For CI: fail if a kernel has become wrong, narrower, less accurate or slower");
  app.add_option("kernel", a.kernel.names,
                 "The kernels, named as for verify (default: those in the baseline)");
  app.add_option("--baseline", a.baseline,
                 "The file of recorded cases and errors, as in attncheck.toml");
  app.add_flag("--update", a.update, "Record this run in the baseline, if it passes");
  app.add_option("--changed-since", a.changed_since,
                 "Skip kernels whose files have not changed since this git revision");
  app.add_option("--out", a.out, kOutHelp);
  app.add_option("--previous", a.previous, kPreviousHelp);
  add_repeated(app, "--timed-case", a.timed_cases,
               "A case to time both builds on (default: one for training, one for decoding)");
  app.add_option("--max-slowdown", a.max_slowdown,
                 "How much slower the forward or backward pass may be (default: 10%)");
  app.add_option("--max-memory-growth", a.max_memory_growth,
                 "How much the peak memory may grow (default: 10%)");
  plan_flags(app, a.plan);
  kernel_flags(app, a.kernel);
  // A shard would replay only a part of the baseline.
  app.remove_option(app.get_option("--shard"));
}

void bench_flags(CLI::App& app, BenchArguments& a) {
  app.description("Time kernels side by side, on cases that they get right");
  app.add_option("kernel", a.kernel.names,
                 "The kernels; speeds are relative to the first (default: the bundled ones)");
  add_repeated(app, "--case", a.cases,
               "A case, which may leave out its batch and length, as in 'hq=32 d=128'");
  add_repeated(app, "--batch", a.batches, "Batch sizes, as in 1,4,16");
  add_repeated(app, "--length", a.lengths,
               "Lengths, as in 512,2k; 512..32k doubles from one to the other");
  app.add_option("--tokens", a.tokens,
                 "In place of --batch, give each batch this many tokens, as in 16k");
  add_repeated(app, "--dtype", a.dtypes, "Dtypes, as in fp16,bf16");
  add_repeated(app, "--sweep", a.sweeps, "Values of any other key, as in causal=none,bottom_right");
  app.add_flag("--forward-only", a.forward_only, "Time only the forward pass, as in inference");
  app.add_option("--time", a.time, "Repeat each pass for about this long (default: 100ms)");
  add_number(app, "--rounds", a.rounds, 1,
             "How many times the kernels take turns on each case (default: 1)");
  app.add_option("--memory-limit", a.memory_limit,
                 "Count a peak above this as out of memory, as in 24GiB");
  app.add_flag("--check-all", a.check_all, "Check every element of a large case, and not a sample");
  app.add_option("--out", a.out, kOutHelp);
  kernel_flags(app, a.kernel);
}

void campaign_flags(CLI::App& app, CampaignArguments& a) {
  app.description("Spread one long verify over a Ray cluster");
  app.add_option("kernel", a.kernel.names, kKernelsHelp);
  add_number(app, "--shards", a.shards, 1, "How many Ray tasks share the cases");
  app.add_option("--out", a.out, "Save the shards' results and the reports in this folder");
  app.add_option("--address", a.address,
                 "The cluster's address (default: $RAY_ADDRESS, or the one on this machine)");
  app.add_option("--gpus", a.gpus,
                 "GPUs for each shard, at most 1 (default: 1 if the cluster has any)");
  add_number(app, "--cpus", a.kernel.threads, 1,
             "Cores for each shard (default: its GPU's share of the node, or 1)");
  add_number(app, "--retries", a.retries, 0, "How often to restart a lost shard (default: 3)");
  const size_t own = app.get_options().size();
  plan_flags(app, a.plan);
  kernel_flags(app, a.kernel);
  // The campaign sets these two for each shard, and passes the others on.
  app.remove_option(app.get_option("--shard"));
  app.remove_option(app.get_option("--threads"));
  const std::vector<CLI::Option*> options = app.get_options();
  for (CLI::Option* option : std::span(options).subspan(own)) {
    option->each([&a, name = option->get_name()](const std::string& value) {
      if (!value.empty()) a.verify_flags.push_back(name + "=" + value);
    });
  }
  add_number(app, "--threads", a.kernel.threads, 1, "The same as --cpus");
}

// Only attncheck itself starts the next three, so the help does not list them.
void campaign_folder_flags(CLI::App& app, CampaignArguments& a) {
  app.group("");
  app.add_option("words", a.verify_flags)->required();
  app.add_option("--out", a.out)->required();
}

void watch_flags(CLI::App& app, KernelArguments& a) {
  app.group("");
  add_only(app, kernel_flags, a, {"--profile"});
}

void worker_flags(CLI::App& app, KernelArguments& a) {
  app.group("");
  app.add_option("kernel", a.names)->required();
  app.add_option("--device", a.device);
}

int run_worker(KernelArguments& a, const std::string& /*command_line*/) {
  return serve(a.names[0], a.device);
}

// CLI11 only says that it did not expect a word.
void suggest_known_name(const CLI::App& app) {
  const auto names = [](const auto& items) {
    Strings all(items.size());
    std::ranges::transform(items, all.begin(), [](const auto* item) { return item->get_name(); });
    return all;
  };
  const auto is_listed = [](const CLI::App* command) { return !command->get_group().empty(); };
  const std::vector<CLI::App*> given = app.get_subcommands();
  const CLI::App& last = given.empty() ? app : *given[0];
  for (const std::string& word : last.remaining()) {
    if (given.empty() && !word.starts_with('-'))
      throw unknown_name("command", word, names(app.get_subcommands(is_listed)));
    if (!given.empty() && word.starts_with("--") && word != "--")
      throw unknown_name("flag", word.substr(0, word.find('=')), names(last.get_options()));
  }
}

}  // namespace

int run_command_line(int argc, char** argv) {
  const std::string line = "attncheck " + shell_line({argv + 1, argv + argc});
  CLI::App app(
      "Checks attention kernels against fp64 references, with no tolerance to tune.\n"
      "Start with: attncheck verify my.py:attention",
      "attncheck");
  app.set_version_flag("--version", "attncheck " ATTNCHECK_VERSION);
  app.footer("Exit status: 0 all passed, 1 a kernel failed, 2 bad usage or input, 3 no verdict.");
  app.require_subcommand(0, 1);

  std::map<std::string, std::function<int()>> runs;
  const auto add = [&]<class Arguments>(const char* name, void (*flags)(CLI::App&, Arguments&),
                                        int (*run)(Arguments&, const std::string&)) {
    const auto arguments = std::make_shared<Arguments>();
    CLI::App& command = *app.add_subcommand(name);
    flags(command, *arguments);
    command.add_flag_callback(
        "-v,--verbose", [] { spdlog::set_level(spdlog::level::debug); },
        "Add the tables to the verdict, and log each case and what the kernel prints");
    command.add_flag_callback(
        "-q,--quiet", [] { spdlog::set_level(spdlog::level::err); },
        "Log only errors, and show no progress");
    runs[name] = [arguments, run, &line] { return run(*arguments, line); };
  };
  add("list", list_flags, run_list);
  add("verify", verify_flags, run_verify);
  add("repro", repro_flags, run_repro);
  add("compare", compare_flags, run_compare);
  add("reference", reference_flags, run_reference);
  add("regress", regress_flags, run_regress);
  add("faults", faults_flags, run_faults);
  add("report", report_flags, run_report);
  add("gate", gate_flags, run_gate);
  add("bench", bench_flags, run_bench);
  add("campaign", campaign_flags, run_campaign);
  add("campaign-folder", campaign_folder_flags, run_campaign_folder);
  add("watch", watch_flags, run_watch);
  add("worker", worker_flags, run_worker);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    suggest_known_name(app);
    if (error.get_exit_code() == 0) return app.exit(error);  // --help or --version
    throw UsageError(error.what());
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadUsage;
  }
  const CLI::App& command = *app.get_subcommands()[0];
  const auto value_of = [&](const char* flag) {
    const CLI::Option* option = command.get_option_no_throw(flag);
    return option != nullptr && option->count() > 0 ? option->results()[0] : "";
  };
  std::optional<Progress> progress;
  if (command.get_name() != "worker") progress.emplace();
  return run_in_out_folder(value_of("--out"), command.get_name(), value_of("--shard"), line,
                           runs.at(command.get_name()));
}

}  // namespace attncheck
