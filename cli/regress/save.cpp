// Turns a failure into a regression file.
#include "cli/regress/save.hpp"

#include <fmt/core.h>

#include "cli/common/read_toml.hpp"
#include "cli/regress/regression.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/results/write_file.hpp"

namespace attncheck {
namespace {

Regression regression_of(const Setting& setting, const Failure& failure) {
  const Kernel& kernel = setting.kernel;
  const Result& result = failure.result;
  const Finding& first = result.findings.front();
  const std::string subject = first.tensor.empty() ? to_string(first.symptom) : first.tensor;
  Regression regression{
      .source = kernel.name + " on " + kernel.place(),
      .symptom = subject + ": " + first.message.substr(0, first.message.find('\n')),
      .property = result.property,
      .cases = {result.c},
      .after = failure.after,
      .schedule = int64_t(setting.execution.schedule)};
  for (const auto& [library, version] : kernel.versions) {
    regression.versions.push_back(library + " " + version);
  }
  // The file keeps the promise that was broken, so that withdrawing it mends nothing.
  if (first.symptom == Symptom::nondeterministic) {
    regression.demands.deterministic = {first.tensor};
  } else if (first.symptom == Symptom::dependence &&
             contains(kernel.batch_invariant, first.tensor)) {
    regression.demands.batch_invariant = {first.tensor};
  } else if (first.symptom >= Symptom::unwritten) {
    const auto tensor = std::ranges::find(result.tensors, first.tensor, &TensorError::name);
    const bool weak = tensor != result.tensors.end() && tensor->weak;
    (weak && first.symptom <= Symptom::not_finite ? regression.demands.finite
                                                  : regression.tensors) = {first.tensor};
  } else {
    // It may have been the backward pass that broke, so a kernel without one must not pass.
    for (const Operand* operand : result.c.operands()) {
      if (operand->role == Role::gradient) regression.demands.finite.push_back(operand->name);
    }
  }
  return regression;
}

std::string entry(const std::string& key, const std::string& text) {
  return key + " = " + in_quotes(text) + "\n";
}

std::string entry(const std::string& key, std::vector<std::string> words) {
  std::ranges::transform(words, words.begin(), in_quotes);
  return words.empty() ? "" : key + " = [" + join(words, ", ") + "]\n";
}

std::string entry(const std::string& key, const std::vector<Case>& cases) {
  std::string lines;
  for (const Case& c : cases) lines += "  " + in_quotes(c.line()) + ",\n";
  return cases.empty() ? "" : key + " = [\n" + lines + "]\n";
}

// The keys that regression_of sets.
std::string to_toml(const Regression& r) {
  const std::string demands = entry("deterministic", r.demands.deterministic) +
                              entry("batch_invariant", r.demands.batch_invariant) +
                              entry("finite", r.demands.finite);
  return fmt::format("format = {}\n", kRegressionFormat) + entry("source", r.source) +
         entry("symptom", r.symptom) + entry("versions", r.versions) +
         entry("property", r.property) + entry("tensors", r.tensors) + entry("cases", r.cases) +
         entry("after", r.after) +
         (r.schedule == 0 ? "" : fmt::format("schedule = {}\n", r.schedule)) +
         (demands.empty() ? "" : "\n[demands]\n" + demands);
}

UsageError exists_already(const std::filesystem::path& path) {
  return UsageError{path.string() + " exists already: choose another name, or remove it"};
}

}  // namespace

std::filesystem::path new_regression_path(const std::string& name) {
  const bool is_file = name.ends_with(".toml");
  if (!is_file && (name.empty() || name[0] == '.' || name.find('/') != std::string::npos)) {
    throw UsageError(fmt::format("'{}' is neither a name nor a path that ends in .toml", name));
  }
  std::filesystem::path path = is_file ? name : "regressions/" + name + ".toml";
  if (std::error_code unreadable; std::filesystem::exists(path, unreadable))
    throw exists_already(path);
  return path;
}

void save_regression(const std::filesystem::path& path, const Setting& setting,
                     const Failure& failure) {
  make_folder(std::filesystem::absolute(path).parent_path());
  if (!write_new_file(path, to_toml(regression_of(setting, failure)))) throw exists_already(path);
}

}  // namespace attncheck
