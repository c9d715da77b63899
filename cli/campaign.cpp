// attncheck campaign: checks the flags, and hands over to the Python package, where Ray is.
#include <fmt/core.h>
#include <unistd.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "harness/python.hpp"

namespace attncheck {
namespace {

using Strings = std::vector<std::string>;

// Python's own status for an exception, 1, would say that a kernel has failed.
constexpr const char* kOnException =
    "print(f'error: {type(e).__name__}: {e}', file=sys.stderr); sys.exit(3)";

[[noreturn]] void become(Strings command) {
  std::vector<char*> pointers(command.size() + 1);
  std::ranges::transform(command, pointers.begin(), [](std::string& word) { return word.data(); });
  setenv("ATTNCHECK_EXECUTABLE", own_executable().c_str(), 1);
  execvp(pointers[0], pointers.data());
  throw EnvironmentError(fmt::format("cannot start {}: {}", command[0], std::strerror(errno)));
}

}  // namespace

int run_campaign(CampaignArguments& a, const std::string& /*command_line*/) {
  if (a.shards == 0 || a.out.empty()) throw UsageError("campaign needs --shards N and --out DIR");
  const std::optional<double> gpus = parse_real(a.gpus);
  if (!a.gpus.empty() && !gpus)
    throw UsageError(fmt::format("--gpus {}: give a number from 0 to 1", a.gpus));
  // Slips that show without the kernel need no cluster to be noticed.
  a.kernel.check();
  static_cast<void>(a.plan.plan(a.kernel.execution()));

  // The fields of `Needs` in python/attncheck/_campaign/cluster.py, which has their defaults.
  nlohmann::json needs{{"device", a.kernel.device}};
  if (!a.address.empty()) needs["address"] = a.address;
  if (a.kernel.threads > 0) needs["cpus"] = a.kernel.threads;
  if (gpus) needs["gpus"] = *gpus;
  if (a.retries >= 0) needs["retries"] = a.retries;
  Strings command =
      python_entry(own_executable(), "_campaign", "sys.exit(main(*sys.argv[2:]))", kOnException);
  command.insert(command.end(), {std::to_string(a.shards), a.out, needs.dump()});
  command.insert(command.end(), a.verify_flags.begin(), a.verify_flags.end());
  command.insert(command.end(), a.kernel.names.begin(), a.kernel.names.end());
  become(std::move(command));
}

}  // namespace attncheck
