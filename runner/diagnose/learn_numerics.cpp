// Finds the base of a kernel's LSE, and the tightest profile that explains its errors.
#include <algorithm>
#include <numbers>

#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "runner/diagnose/learn.hpp"
#include "runner/diagnose/rounding_fit.hpp"
#include "runner/variants/compiler.hpp"

namespace attncheck::inline runner {
namespace {

using Words = std::vector<std::string>;

// For what the runner alone needs to know, so that the workers can stay.
void note_learned(Kernel& kernel, const std::string& declaration) {
  kernel.learned.push_back(declaration);
  kernel.flags.insert(kernel.flags.end(), {"--declare", declaration});
}

// The tightest first. Each way of computing is tried as it is, and then with fp32 inputs in tf32.
Words profiles_to_try(const Kernel& kernel) {
  // Framework code that stores its scores has seldom just that rounding.
  const std::string scores = kernel.is_function ? "unfused" : "default+scores";
  const Words ways{"default",
                   "default+polynomial_exp",
                   "default+rounded_sum",
                   "default+scaled_query",
                   scores,
                   "default+scaled_query+polynomial_exp",
                   "default+scaled_query+rounded_sum",
                   "unfused",
                   "unfused+rounded_sum",
                   "default+block_sums",
                   "default+scaled_query+block_sums",
                   "unfused+rounded_sum+block_sums",
                   "default+bf16_operands",
                   "unfused+bf16_operands",
                   "default+half_sums",
                   "half_accumulate"};
  Words profiles{"default+polynomial_exp"};
  for (const std::string& way : ways) {
    const std::string in_tf32 = way.starts_with("default")
                                    ? "tf32" + way.substr(std::string_view("default").size())
                                    : way + "+tf32_operands";
    for (const auto& profile : {way, in_tf32}) {
      if (profile != "default" && !contains(profiles, profile)) profiles.push_back(profile);
    }
  }
  return profiles;
}

// The host is slow, and a kernel that compiles may do so for each number of heads.
Case with_fewer_heads(const Sampler& sampler, const Case& plain) {
  if (sampler.kernel.device != "host" || sampler.kernel.compiles) return plain;
  Case c = plain;
  for (const auto& dimension : c.signature->dimensions) {
    if (dimension.axis != Axis::batch && dimension.axis != Axis::head) continue;
    c = c.with(dimension.name, (plain.integer(dimension.name) + 1) / 2);
  }
  return sampler.is_open(c) ? c : plain;
}

// On all cores, where a call would compile one piece after the other.
void compile_ahead(const Sampler& sampler, const Case& plain,
                   std::vector<std::vector<Sample>>& planned) {
  Compiler compiler(sampler.kernel, sampler.execution.timeout, sampler.execution.threads);
  const DryCall call = compiler.ask(plain);
  if (!call.ran() || !names_its_code(call.compiler)) return;
  if (call.compiler == "flashinfer") {
    // One more module would hold the run up for a minute, so the plain case's has to do.
    for (auto& samples : planned)
      std::erase_if(samples,
                    [&](const Sample& x) { return !compiler.ask(x.c).runs_on(call.code); });
    return;
  }
  std::vector<Case> cases;
  for (const auto& samples : planned)
    std::ranges::transform(samples, std::back_inserter(cases), &Sample::c);
  compiler.build(cases);
}

// The samples of each dtype cost a kernel that compiles one build, so they are taken side by side.
std::vector<Sample> samples_of_all_dtypes(const Sampler& sampler, const Case& plain,
                                          const Where& where, int workers) {
  const Signature& signature = *plain.signature;
  const bool gradients = sampler.kernel.has_backward && allows(where, signature, "grad", "all");
  std::vector<std::vector<Sample>> by_dtype;
  for (const char* dtype : {"fp16", "bf16", "fp32"}) {
    Case c = plain.with("dtype", dtype);
    if (gradients && sampler.is_open(c.without("grad"))) c = c.without("grad");
    if (sampler.is_open(c) && allows(where, signature, "dtype", dtype))
      by_dtype.push_back(plan_samples(sampler, c, /*with_long_sums=*/by_dtype.empty()));
  }
  if (sampler.kernel.compiles) compile_ahead(sampler, plain, by_dtype);
  parallel_for(std::ssize(by_dtype), workers,
               [&](int64_t i) { by_dtype[i] = take_samples(sampler, std::move(by_dtype[i])); });
  std::vector<Sample> all;
  for (auto& samples : by_dtype) std::ranges::move(samples, std::back_inserter(all));
  return all;
}

// If every sample's LSE is in base 2, they are all changed to natural logarithms.
void learn_lse_base(Kernel& kernel, const Sampler& sampler, const Operand& lse,
                    std::vector<Sample>& samples) {
  std::vector<Array> natural;
  for (const Sample& sample : samples) {
    const Array& got = sample.outputs.values.at(lse.name);
    const Array right =
        sampler.right_values(sample, sample.c.with("grad", "none")).at(lse.name).value;
    Array& converted = natural.emplace_back(got);
    for (double& x : converted.values) x *= std::numbers::ln2;
    if (!shows_convention(distance(converted, right), distance(got, right))) return;
  }
  if (samples.empty()) return;
  for (size_t i = 0; i < samples.size(); ++i) samples[i].outputs.values[lse.name] = natural[i];
  kernel.lse_to_natural = std::numbers::ln2;
  note_learned(kernel, "lse_base=2");
}

}  // namespace

void learn_numerics(Kernel& kernel, const KernelRequest& request, const Case& plain,
                    const Where& where) {
  const auto& operands = plain.signature->operands;
  const auto lse = std::ranges::find(operands, Role::statistic, &Operand::role);
  const bool has_lse = kernel.has_lse && lse != operands.end();
  const bool wants_base = has_lse && !contains(kernel.declared, "lse_base");
  const bool wants_profile = !contains(kernel.declared, "profile");
  if (!wants_base && !wants_profile) return;

  const Phase phase("learning", "the roundings of " + kernel.name);
  const int workers = kernel.compiles ? std::min(request.threads, kernel.max_workers) : 1;
  WorkerPool pool(kernel.command, workers);
  // A function's worker that was started before its LSE was found does not store it.
  if (kernel.spare && !(has_lse && kernel.is_function)) pool.adopt(*kernel.spare);
  const Sampler sampler{kernel, pool, {.timeout = request.timeout, .threads = request.threads}};
  const Case c = with_fewer_heads(sampler, plain);
  std::vector<Sample> samples;
  if (wants_profile) samples = samples_of_all_dtypes(sampler, c, where, workers);
  if (samples.empty()) {
    for (const char* pattern : {"normal", "peaked"}) {
      samples.push_back(sampler.take(c.with("inputs", pattern)));
      if (!samples.back().ran()) return;
    }
    if (wants_base) learn_lse_base(kernel, sampler, *lse, samples);
    return;
  }
  if (wants_base) learn_lse_base(kernel, sampler, *lse, samples);
  const auto profile = tightest_fit(sampler, samples, profiles_to_try(kernel));
  if (!profile) {
    // The run starts with a case that is known to fail, since its own might miss the fault.
    const auto failed = std::ranges::find_if(samples, [&](const Sample& x) {
      return !judge_under(kernel.profile, x, request.threads).findings.empty();
    });
    kernel.suspects.push_back(failed->c);
  } else if (profile != kernel.profile) {
    kernel.profile = *profile;
    note_learned(kernel, "profile=" + *profile);
  }
}

}  // namespace attncheck::inline runner
