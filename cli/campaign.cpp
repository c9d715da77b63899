// attncheck campaign: reads the flags, and hands over to the Python package, where Ray is.
#include <fmt/core.h>
#include <unistd.h>

#include <cstring>

#include "cli/common/arguments.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "harness/python.hpp"
#include "reference/profile.hpp"

namespace attncheck {
namespace {

using Strings = std::vector<std::string>;

// Python's own status for an exception, 1, would say that a kernel has failed.
constexpr const char* kOnException =
    "print(f'error: {type(e).__name__}: {e}', file=sys.stderr); sys.exit(3)";

struct Arguments {
  KernelArguments kernel;  // its threads are a shard's cores
  PlanArguments plan;
  int64_t shards = 0;
  std::string out;
  std::string address;
  std::string gpus;
  int64_t retries = -1;
};

// Those of `verify` that every shard gets as they are.
std::vector<Flag> passed_on(Arguments& arguments) {
  auto flags = arguments.plan.flags() + arguments.kernel.flags();
  std::erase_if(flags, [](const Flag& x) { return contains({"--shard", "--threads"}, x.name); });
  return flags;
}

// The words that give the flag its value. A number below the flag's least was not given.
Strings words_of(const Flag& flag) {
  if (bool* const* on = std::get_if<bool*>(&flag.target))
    return **on ? Strings{flag.name} : Strings{};
  Strings values;
  if (int64_t* const* number = std::get_if<int64_t*>(&flag.target)) {
    if (**number >= flag.least) values = {std::to_string(**number)};
  } else if (std::string* const* text = std::get_if<std::string*>(&flag.target)) {
    values = {**text};
  } else {
    values = *std::get<Strings*>(flag.target);
  }
  std::erase(values, "");
  for (auto& value : values) value = flag.name + "=" + value;
  return values;
}

[[noreturn]] void become(Strings command) {
  std::vector<char*> pointers(command.size() + 1);
  std::ranges::transform(command, pointers.begin(), [](std::string& word) { return word.data(); });
  setenv("ATTNCHECK_EXECUTABLE", own_executable().c_str(), 1);
  execvp(pointers[0], pointers.data());
  throw EnvironmentError(fmt::format("cannot start {}: {}", command[0], std::strerror(errno)));
}

int run(Arguments& a) {
  if (a.shards == 0 || a.out.empty()) throw UsageError("campaign needs --shards N and --out DIR");
  if (!a.gpus.empty() && !parse_real(a.gpus))
    throw UsageError(fmt::format("--gpus {}: give a number from 0 to 1", a.gpus));
  // Slips that show without the kernel need no cluster to be noticed.
  if (!a.kernel.profile.empty()) static_cast<void>(parse_profile(a.kernel.profile));
  a.kernel.check_device();
  static_cast<void>(a.plan.plan(a.kernel.execution()));

  const auto if_given = [](int64_t number, int64_t least) {
    return number < least ? "" : std::to_string(number);
  };
  // In the order of the parameters of `main`.
  Strings command =
      python_entry(own_executable(), "_campaign", "sys.exit(main(*sys.argv[2:]))", kOnException);
  command.insert(command.end(),
                 {std::to_string(a.shards), a.out, a.address, if_given(a.kernel.threads, 1), a.gpus,
                  if_given(a.retries, 0), a.kernel.device});
  for (const Flag& flag : passed_on(a)) std::ranges::copy(words_of(flag), back_inserter(command));
  std::ranges::copy(a.kernel.names, back_inserter(command));
  become(std::move(command));
}

}  // namespace

Command campaign_command() {
  const auto a = std::make_shared<Arguments>();
  return {.name = "campaign",
          .summary = "Run one long verify in shards on a Ray cluster",
          .flags =
              std::vector<Flag>{
                  {"kernel", &a->kernel.names, "Bundled names or plugins (all the bundled ones)"},
                  {"--shards", &a->shards, "How many tasks share the cases", 1},
                  {"--out", &a->out, "A folder for the shards and the reports"},
                  {"--address", &a->address, "Of the cluster ($RAY_ADDRESS, else this machine's)"},
                  {"--gpus", &a->gpus, "For each shard (1 where the cluster has any)"},
                  {"--cpus", &a->kernel.threads, "For each shard (its GPU's part, or 1)", 1},
                  {"--threads", &a->kernel.threads, "The same as --cpus", 1},
                  {"--retries", &a->retries, "Of a lost shard (3)"}} +
              passed_on(*a),
          .run = [a](const std::string&) { return run(*a); }};
}

}  // namespace attncheck
