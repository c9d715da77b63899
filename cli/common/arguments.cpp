// Turns the arguments that several commands share into kernels and a plan.
#include "cli/common/arguments.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>

#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "harness/formula.hpp"
#include "harness/python.hpp"
#include "kernels/bundled.hpp"
#include "properties/cache.hpp"
#include "properties/models/models.hpp"
#include "reference/profile.hpp"
#include "runner/find_kernels.hpp"

namespace attncheck {
namespace {

constexpr int64_t kSanitizedCases = 8;    // each takes compute-sanitizer seconds
constexpr int64_t kMostThreads = 1024;    // more than any machine has cores
constexpr int kMostLoading = 8;           // workers at once, each of which takes memory on the GPU
constexpr int64_t kMostShards = 1 << 20;  // these two keep a case's index from overflowing
constexpr int64_t kMostCases = INT64_MAX / 4;
// The cache is for given cases, which other kernels and reruns meet again.
constexpr double kCacheBytes = 1 << 30;
constexpr double kCacheShare = 1.0 / 16;  // of the memory; the rest is for the cases that run

// A number and one of the units, or nothing.
std::optional<double> parse_quantity(const std::string& text,
                                     const std::map<std::string, double>& units) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto number = parse_real(text.substr(0, digits));
  const auto unit = units.find(text.substr(digits));
  return number && unit != units.end() ? std::optional(*number * unit->second) : std::nullopt;
}

void parse_shard(const std::string& text, Plan& plan) {
  const auto parts = split(text, "/");
  const int64_t which = parts.size() == 2 ? parse_integer(parts[0]).value_or(0) : 0;
  plan.shards = parts.size() == 2 ? parse_integer(parts[1]).value_or(0) : 0;
  if (which < 1 || which > plan.shards || plan.shards > kMostShards) {
    throw UsageError(fmt::format("--shard {}: give I/N with I from 1 to N", text));
  }
  plan.shard = which - 1;
}

}  // namespace

double parse_seconds(const char* flag, const std::string& text, bool may_be_zero) {
  const auto seconds =
      parse_quantity(text, {{"", 1}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}});
  if (!seconds || (*seconds == 0 && !may_be_zero)) {
    throw UsageError(fmt::format("{} {}: give a time such as 90s, 5m or 2h", flag, text));
  }
  return *seconds;
}

double parse_bytes(const char* flag, const std::string& text) {
  const auto bytes = parse_quantity(text, {{"B", 1},
                                           {"KiB", 0x1p10},
                                           {"MiB", 0x1p20},
                                           {"GiB", 0x1p30},
                                           {"kB", 1e3},
                                           {"MB", 1e6},
                                           {"GB", 1e9}});
  if (!bytes || *bytes == 0) {
    throw UsageError(fmt::format("{} {}: give a size such as 512MiB, 24GiB or 80GB", flag, text));
  }
  return *bytes;
}

void KernelArguments::check() const {
  const std::vector<std::string> devices{"auto", "cuda", "host"};
  if (!contains(devices, device)) throw unknown_name("device", device, devices);
  if (!op.empty()) find_operator(op);
  if (!profile.empty()) parse_profile(profile);
  static_cast<void>(execution());
}

std::vector<Kernel> KernelArguments::kernels(size_t kept_workers) const {
  const Operator* wanted = op.empty() ? nullptr : &find_operator(op);
  const auto asked = names.empty() ? runnable(bundled_kernel_names()) : names;
  const Execution limits = execution();
  // A worker takes a second to open a GPU. One that probes a function may fill it, and goes alone.
  const int together =
      std::ranges::any_of(asked, is_python) ? 1 : std::min(limits.threads, kMostLoading);
  std::vector<std::vector<Kernel>> found(asked.size());
  std::vector<std::exception_ptr> errors(asked.size());
  parallel_for(std::ssize(asked), together, [&](int64_t i) {
    const Phase phase("loading", asked[i]);
    try {
      found[i] = find_kernels({.name = asked[i],
                               .executable = own_executable(),
                               .device = device,
                               .profile = profile,
                               .learn = learn && !no_probe,
                               .threads = limits.threads,
                               .keep_worker = size_t(i) < kept_workers,
                               .op = op,
                               .declarations = declarations,
                               .probe = !no_probe,
                               .timeout = limits.timeout},
                              learn_within);
    } catch (...) {
      if (together == 1) throw;
      errors[i] = std::current_exception();
    }
  });
  std::vector<Kernel> all;
  for (size_t i = 0; i < asked.size(); ++i) {
    if (errors[i]) std::rethrow_exception(errors[i]);
    for (Kernel& kernel : found[i]) {
      if (wanted != nullptr && kernel.op != wanted) {
        if (names.empty()) continue;
        throw UsageError(
            fmt::format("{} computes {}, not {}", asked[i], kernel.op->signature.name, op));
      }
      if (!contains(names_of(all), kernel.name)) all.push_back(std::move(kernel));
    }
  }
  return all;
}

std::vector<std::string> KernelArguments::runnable(std::vector<std::string> defaults) const {
  std::erase_if(defaults, [&](const std::string& name) {
    if (!is_gpu_only(name)) return false;
    const auto bundled = bundled_kernels();
    const attncheck_kernel* kernel = *std::ranges::find(bundled, name, &attncheck_kernel::name);
    if (!op.empty() && op != kernel->op) {
      const Formula* formula = formula_of(find_operator(op));
      if (formula == nullptr || formula->like != &find_operator(kernel->op)) return true;
    }
    try {
      find_kernels({.name = name, .executable = own_executable(), .device = device});
      return false;
    } catch (const EnvironmentError& error) {
      spdlog::info("left out: {}", error.what());
      return true;
    }
  });
  return defaults;
}

Execution KernelArguments::execution() const {
  Execution execution{
      .schedule = uint64_t(schedule),
      .threads = threads > 0 ? int(std::min(threads, kMostThreads)) : available_threads(),
      .cache = std::make_shared<Cache>(std::min(kCacheBytes, memory_available() * kCacheShare))};
  if (!timeout.empty()) execution.timeout = parse_seconds("--timeout", timeout);
  return execution;
}

Plan PlanArguments::plan(const Execution& execution) const {
  Plan plan{.properties = split(join(properties, ","), ","),
            .where = join(where, " "),
            .seed = uint64_t(seed),
            .cases = std::min(cases, kMostCases),
            .sanitized_cases = sanitize ? kSanitizedCases : 0,
            .max_failures = max_failures,
            .execution = execution};
  for (const auto& name : plan.properties) find_property(name);
  if (plan.properties == std::vector<std::string>{"sanitizer"} && cases == 0 && time.empty()) {
    plan.cases = kSanitizedCases;
  }
  if (model.empty() && ranks > 0) throw UsageError("--tp needs --model");
  if (!model.empty()) {
    if (std::ranges::count(plan.properties, "workloads") < std::ssize(plan.properties))
      throw UsageError("--model runs only the property workloads: leave out --property");
    plan.properties = {"workloads"};
    plan.layers = find_model(model, std::max<int64_t>(ranks, 1));
  }
  if (!dtypes.empty()) plan.where += " dtype=" + join(dtypes, ",");
  if (!time.empty()) plan.seconds = parse_seconds("--time", time);
  if (!shrink_time.empty()) plan.shrink_seconds = parse_seconds("--shrink-time", shrink_time, true);
  if (!shard.empty()) parse_shard(shard, plan);
  return plan;
}

std::string own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

}  // namespace attncheck
