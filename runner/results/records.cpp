// Reads one line of results.jsonl or measurements.jsonl.
#include "runner/results/records.hpp"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

using nlohmann::json;
using Strings = std::vector<std::string>;

// Without parse_case's checks, which would take longer than all the rest of a report.
Case read_case(const Signature& signature, const std::string& line) {
  const auto words = split(line);
  if (words.empty() || words[0] != signature.name)
    throw UsageError("the case is not one of " + signature.name);
  Case c{.signature = &signature};
  for (const auto& word : words) {
    const size_t equals = word.find('=');
    if (equals != std::string::npos) c.keys[word.substr(0, equals)] = word.substr(equals + 1);
  }
  for (const auto& dimension : signature.dimensions) {
    if (parse_integer(c.text(dimension.name)).value_or(-1) < 0)
      throw UsageError("the case has no size for " + dimension.name);
  }
  return c;
}

TensorError read_tensor(const std::string& name, const json& t) {
  // JSON has null for an infinity.
  const auto figure = [&](const char* key) {
    const json& value = t.at(key);
    return value.is_null() ? INFINITY : value.get<double>();
  };
  return {.name = name,
          .dtype = parse_dtype(t.at("dtype").get<std::string>()),
          .elements = t.at("elements"),
          .checked = t.at("checked"),
          .not_finite = t.value("not_finite", int64_t{0}),
          .weak = t.at("weak"),
          .share = figure("share"),
          .systematic_share = figure("systematic_share"),
          .max_abs = figure("max_abs"),
          .max_rel = figure("max_rel"),
          .max_ulps = figure("max_ulps"),
          .rms = figure("rms"),
          .rms_want = figure("rms_want"),
          .rms_bound = figure("rms_bound"),
          .atol = figure("atol"),
          .bound_atol = t.contains("bound_atol") ? figure("bound_atol") : 0};
}

std::optional<Timing> read_timing(const json& line, const char* pass) {
  if (!line.contains(pass)) return std::nullopt;
  const json& t = line.at(pass);
  Timing timing{.seconds = t.at("seconds"),
                .flops = t.at("flops"),
                .bytes = t.at("bytes"),
                .tensor_bytes = t.at("tensor_bytes")};
  if (t.contains("peak_bytes")) timing.peak_bytes = t.at("peak_bytes").get<double>();
  if (timing.seconds.empty() || timing.median() <= 0)
    throw UsageError(fmt::format("the {} pass has no time", pass));
  return timing;
}

}  // namespace

void check_format(const json& object) {
  const int format = object.at("format");
  if (format < 1 || format > kResultsFormat) {
    throw UsageError(fmt::format("it has format {}, and this attncheck reads formats up to {}",
                                 format, kResultsFormat));
  }
}

Result read_result(const Kernel& kernel, const json& line) {
  Result result{.kernel = kernel.name,
                .device = kernel.device,
                .property = line.at("property"),
                .c = read_case(kernel.op->signature, line.at("case")),
                .index = line.value("index", int64_t{0}),
                .outcome = parse_outcome(line.at("outcome")),
                .weak = line.value("weak", false),
                .reason = line.value("reason", ""),
                .backward_refusal = line.value("backward_refusal", ""),
                .backward_raised = line.value("backward_raised", false),
                .varied = line.value("varied", Strings()),
                .shortened = line.value("shortened", false)};
  for (const json& earlier : line.value("after", json::array()))
    result.after.push_back(read_case(kernel.op->signature, earlier));
  for (const json& finding : line.value("findings", json::array())) {
    result.findings.push_back({.symptom = parse_symptom(finding.at("symptom")),
                               .tensor = finding.at("tensor"),
                               .message = finding.at("message"),
                               .where = finding.at("where"),
                               .heat = finding.value("heat", decltype(Finding::heat)())});
  }
  if (result.findings.empty() && (result.outcome == Outcome::fail || line.contains("failure")))
    throw UsageError("a failure has no findings");
  if (!line.contains("tensors")) return result;
  for (const auto& [name, tensor] : line.at("tensors").items())
    result.tensors.push_back(read_tensor(name, tensor));
  return result;
}

Failure read_failure(const Result& result, const json& object) {
  const Signature& signature = *result.c.signature;
  Failure failure{.result = result,
                  .original = read_case(signature, object.at("original")),
                  .cases = object.at("cases"),
                  .failed_runs = object.at("failed_runs"),
                  .runs = object.at("runs"),
                  .passing = object.at("passing"),
                  .hints = object.at("hints"),
                  .reproduce = object.at("reproduce")};
  for (const json& line : object.at("after")) failure.after.push_back(read_case(signature, line));
  return failure;
}

Measurement read_measurement(const Kernel& kernel, const json& line) {
  Measurement m{.kernel = line.value("peer", kernel.name),
                .device = kernel.device,
                .c = read_case(kernel.op->signature, line.at("case")),
                .cell = parse_cell(line.at("cell")),
                .reason = line.value("reason", ""),
                .reproduce = line.value("reproduce", "")};
  if (m.cell != Cell::timed) return m;
  m.forward = read_timing(line, "forward");
  m.backward = read_timing(line, "backward");
  if (!m.forward) throw UsageError("a timed cell has no forward pass");
  m.backward_gap = line.value("backward_gap", "");
  m.clock = line.at("clock");
  m.tokens = line.at("tokens");
  m.compared = line.at("compared");
  m.zeroed = line.at("zeroed");
  m.copy_bandwidth = line.value("copy_bandwidth", 0.0);
  return m;
}

}  // namespace attncheck
