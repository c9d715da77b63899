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

constexpr const char* kOutHelp = "A folder for the results";
constexpr const char* kKernelsHelp = "Bundled names or plugins (all the bundled ones)";
constexpr const char* kKernelHelp = "The kernel (all the bundled ones)";
constexpr const char* kPreviousHelp =
    "The build to time against: a plugin, a Python file, or another attncheck executable";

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
      "The operator: a name, or a formula as in my.py:function");
  app.add_option("--device", a.device, "auto, cuda or host");
  app.add_option("--profile", a.profile,
                 "Hold the kernel to this numerics profile, not to its own");
  add_number(app, "--schedule", a.schedule, 0, "Another order of threads on the host executor");
  app.add_option("--timeout", a.timeout, "After this long, a small case counts as a hang (20s)");
  add_number(app, "--threads", a.threads, 1, "How many to use (all cores)");
  add_repeated(app, "--declare", a.declarations,
               "A convention or limit of a Python function: layout=bhtd");
  app.add_flag("--no-probe", a.no_probe,
               "Do not call the kernel to find the limits and conventions that it left undeclared");
}

void plan_flags(CLI::App& app, PlanArguments& a) {
  add_repeated(app, "--dtype", a.dtypes, "Only these dtypes");
  add_repeated(app, "--property", a.properties, "Only these properties");
  add_repeated(app, "--where", a.where,
               "Only cases that meet conditions, as in 'tq<=2 d=128 tk%256=0'");
  const auto set_model = [&a](const std::string& name) {
    if (name.empty()) throw UsageError("--model is empty: give a model's name or its config.json");
    a.model = name;
  };
  app.add_option_function<std::string>(
      "--model", set_model,
      "Only one model's shapes: a name, as in llama-3.1-8b, its config.json, or a .txt of cases");
  add_number(app, "--tp", a.ranks, 1, "Among how many GPUs that model's heads are split (1)");
  add_number(app, "--seed", a.seed, 0, "Which cases to draw (0)");
  add_number(app, "--cases", a.cases, 1,
             "How many for each kernel (600 on the host, 2400 on a GPU)");
  app.add_option("--time", a.time, "Draw cases for this long for each kernel, as in 60s");
  app.add_option("--shard", a.shard, "I/N: only every Nth case, starting with the Ith");
  app.add_flag("--sanitize", a.sanitize, "Also run some cases under compute-sanitizer");
  add_number(app, "--max-failures", a.max_failures, 1,
             "Leave a kernel after this many failing cases (no limit)");
  app.add_option("--shrink-time", a.shrink_time,
                 "The most time to spend on shrinking one failure (30s)");
}

void file_flags(CLI::App& app, FileArguments& a) {
  app.add_option("file", a.files,
                 ".safetensors, .npy, .npz or .pt; NAME=FILE names a file's one tensor");
  app.add_option("--case", a.case_words,
                 "What the files do not say, as in 'causal=bottom_right scale=0.1'");
  add_repeated(app, "--layout", a.layouts,
               "The order of the axes, as in bhtd; lse=bht for one tensor");
  add_repeated(app, "--use", a.uses, "Read an entry under a known name, as in dq=dq_triton");
  add_repeated(app, "--ignore", a.ignored,
               "Entries that do not matter to this call, as in 'out_ref,mlp.*'");
  app.add_flag("--strict", a.strict, "Refuse a tensor that would not be used, even a harmless one");
}

void list_flags(CLI::App& app, ListArguments& a) {
  app.description("Show the operators, kernels, properties, profiles, input patterns and models");
  app.add_flag("--json", a.as_json, "As JSON");
}

void verify_flags(CLI::App& app, VerifyArguments& a) {
  app.description("Draw cases, and hold kernels against the reference");
  app.add_option("kernel", a.kernel.names, kKernelsHelp);
  app.add_option("--out", a.out, kOutHelp);
  plan_flags(app, a.plan);
  kernel_flags(app, a.kernel);
}

void repro_flags(CLI::App& app, ReproArguments& a) {
  app.description("Run one case, or a file of cases");
  app.add_option("case", a.words, "A case line, a file with one on each line, or a dump");
  add_repeated(app, "--kernel", a.kernel.names, kKernelHelp);
  app.add_option("--property", a.property, "The property (accuracy)");
  add_repeated(app, "--after", a.after, "A case to call first in the same process");
  app.add_flag("--shrink", a.shrink, "Shrink a case that fails");
  app.add_option("--dump", a.dump, "Save its tensors as .safetensors, with a PyTorch script");
  app.add_option("--save", a.save, "Write the first failure to regressions/NAME.toml");
  app.add_option("--out", a.out, kOutHelp);
  kernel_flags(app, a.kernel);
}

void compare_flags(CLI::App& app, CompareArguments& a) {
  app.description("Judge tensors that were saved elsewhere, or run a kernel on saved inputs");
  file_flags(app, a.file);
  add_repeated(app, "--kernel", a.kernel.names, "Run it on the inputs, and slice them if it fails");
  app.add_option("--dump", a.dump, "Save the kernel's smallest failing slice, with a script");
  app.add_option("--name", a.name, "What to call the saved outputs (the files' names)");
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
  app.description("Run reported bugs on a kernel");
  app.add_option("name", a.words, "Bundled regressions, files or folders (all the bundled ones)");
  add_repeated(app, "--kernel", a.kernel.names, kKernelHelp);
  app.add_option("--previous", a.previous, kPreviousHelp);
  app.add_flag("--list", a.list, "Only say what the regressions are");
  app.add_option("--out", a.out, kOutHelp);
  kernel_flags(app, a.kernel);
}

void faults_flags(CLI::App& app, FaultsArguments& a) {
  app.description("Measure how many seeded faults the suite catches");
  app.add_option("name", a.names, "Faults or categories (all, and then their controls)");
  app.add_flag("--replay", a.replay, "Run each fault's stored case instead of hunting it");
  app.add_flag("--list", a.list, "Only say what the faults are");
  add_only(app, plan_flags, a.plan, {"--seed", "--cases", "--shrink-time"});
  add_only(app, kernel_flags, a.kernel, {"--schedule", "--timeout", "--threads"});
}

void report_flags(CLI::App& app, ReportArguments& a) {
  app.description("Merge the results of runs, and give tolerances for each dtype");
  app.add_option("folder", a.folders, "Folders that --out has filled");
  app.add_option("--format", a.format, "terminal, markdown, csv, junit, html or json");
  app.add_option("--out", a.out, "A folder for the report as markdown, csv, junit and html");
}

void gate_flags(CLI::App& app, GateArguments& a) {
  app.description("Fail on a new failure, lost coverage, grown errors or a slowdown");
  app.add_option("kernel", a.kernel.names, "The kernels (those in the baseline)");
  app.add_option("--baseline", a.baseline, "The file to compare with");
  app.add_flag("--update", a.update, "Record this run in the baseline, if it passes");
  app.add_option("--changed-since", a.changed_since,
                 "Only kernels that changes since this git revision can touch");
  app.add_option("--out", a.out, kOutHelp);
  app.add_option("--previous", a.previous, kPreviousHelp);
  add_repeated(app, "--timed-case", a.timed_cases,
               "A case to time both at (a long sequence, and one query row)");
  app.add_option("--max-slowdown", a.max_slowdown, "How much longer a pass may take (10%)");
  app.add_option("--max-memory-growth", a.max_memory_growth, "How much its peak may grow (10%)");
  plan_flags(app, a.plan);
  kernel_flags(app, a.kernel);
  // A shard would replay only a part of the baseline.
  app.remove_option(app.get_option("--shard"));
}

void bench_flags(CLI::App& app, BenchArguments& a) {
  app.description("Time kernels side by side, at cases that they pass");
  app.add_option("kernel", a.kernel.names, "Speeds are relative to the first (all bundled ones)");
  add_repeated(app, "--case", a.cases,
               "A case, whole or without its batch and length: 'hq=32 d=128'");
  add_repeated(app, "--batch", a.batches, "Batch sizes, as in 1,4,16");
  add_repeated(app, "--length", a.lengths, "Lengths, as in 512,2k or, doubling, 512..32k");
  app.add_option("--tokens", a.tokens,
                 "In place of --batch: as many sequences as make this many tokens");
  add_repeated(app, "--dtype", a.dtypes, "Dtypes, as in fp16,bf16");
  add_repeated(app, "--sweep", a.sweeps, "Values of any other key, as in causal=none,bottom_right");
  app.add_flag("--forward-only", a.forward_only, "Ask for no gradient, as in inference");
  app.add_option("--time", a.time, "Repeat each pass for about this long (100ms)");
  add_number(app, "--rounds", a.rounds, 1, "How many turns each kernel gets at a case (1)");
  app.add_option("--memory-limit", a.memory_limit, "A greater peak is out of memory, as in 24GiB");
  app.add_flag("--check-all", a.check_all, "Compare all of a large case, and no sample");
  app.add_option("--out", a.out, kOutHelp);
  kernel_flags(app, a.kernel);
}

void campaign_flags(CLI::App& app, CampaignArguments& a) {
  app.description("Run one long verify in shards on a Ray cluster");
  app.add_option("kernel", a.kernel.names, kKernelsHelp);
  add_number(app, "--shards", a.shards, 1, "How many tasks share the cases");
  app.add_option("--out", a.out, "A folder for the shards and the reports");
  app.add_option("--address", a.address, "Of the cluster ($RAY_ADDRESS, else this machine's)");
  app.add_option("--gpus", a.gpus, "For each shard (1 where the cluster has any)");
  add_number(app, "--cpus", a.kernel.threads, 1, "For each shard (its GPU's part, or 1)");
  add_number(app, "--retries", a.retries, 0, "Of a lost shard (3)");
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
  CLI::App app("Checks attention kernels against fp64 references, within derived bounds.",
               "attncheck");
  app.set_version_flag("--version", "attncheck " ATTNCHECK_VERSION);
  app.footer(
      "Exit status: 0 all passed, 1 a kernel failed, 2 bad usage or input, 3 too little was "
      "checked.");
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
