// Writes a run's folder.
#include "runner/results/results_file.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck::inline runner {
namespace {

using json = nlohmann::ordered_json;

std::string dump(const json& value, int indent = -1) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace) + "\n";
}

// Four digits, never less than the figure itself: a tolerance that is read from it still holds.
double brief(double x) {
  const auto nearest = [](double y) { return parse_real(fmt::format("{:.4g}", y)).value_or(y); };
  return nearest(x) >= x ? nearest(x) : nearest(x * 1.001);
}

json to_json(const TensorError& t) {
  json object{{"dtype", info(t.dtype).name},   {"elements", t.elements},
              {"checked", t.checked},          {"weak", t.weak},
              {"share", brief(t.share)},       {"systematic_share", brief(t.systematic_share)},
              {"max_abs", brief(t.max_abs)},   {"max_rel", brief(t.max_rel)},
              {"max_ulps", brief(t.max_ulps)}, {"rms", brief(t.rms)},
              {"rms_want", brief(t.rms_want)}, {"rms_bound", brief(t.rms_bound)},
              {"atol", brief(t.atol)},         {"bound_atol", brief(t.bound_atol)}};
  if (t.not_finite > 0) object["not_finite"] = t.not_finite;
  return object;
}

json to_json(const std::vector<Remark>& remarks) {
  json list = json::array();
  for (const auto& [kind, text] : remarks) list.push_back({{"kind", kind}, {"text", text}});
  return list;
}

json to_json(const Finding& finding, bool with_heat) {
  json object{{"symptom", to_string(finding.symptom)},
              {"tensor", finding.tensor},
              {"message", finding.message},
              {"where", finding.where}};
  if (!with_heat) return object;
  for (const auto& row : finding.heat) {
    json& cells = object["heat"].emplace_back(json::array());
    for (const float cell : row) cells.push_back(brief(cell));
  }
  return object;
}

json to_json(const Result& result, bool with_heat) {
  json line{{"format", kResultsFormat}, {"kernel", result.kernel},
            {"device", result.device},  {"property", result.property},
            {"case", result.c.line()},  {"outcome", to_string(result.outcome)},
            {"index", result.index}};
  if (result.weak) line["weak"] = true;
  if (!result.reason.empty()) line["reason"] = result.reason;
  if (!result.backward_refusal.empty()) line["backward_refusal"] = result.backward_refusal;
  if (result.backward_raised) line["backward_raised"] = true;
  if (!result.varied.empty()) line["varied"] = result.varied;
  for (const Case& earlier : result.after) line["after"].push_back(earlier.line());
  if (result.shortened) line["shortened"] = true;
  for (const auto& finding : result.findings)
    line["findings"].push_back(to_json(finding, with_heat));
  for (const auto& tensor : result.tensors) line["tensors"][tensor.name] = to_json(tensor);
  return line;
}

json to_json(const Timing& timing) {
  json object{{"median", timing.median()},
              {"seconds", json::array()},
              {"flops", timing.flops},
              {"bytes", timing.bytes},
              {"tensor_bytes", timing.tensor_bytes}};
  for (const double seconds : timing.seconds) object["seconds"].push_back(seconds);
  if (timing.peak_bytes) object["peak_bytes"] = *timing.peak_bytes;
  return object;
}

json to_json(const Measurement& m) {
  json line{{"format", kResultsFormat},
            {"kernel", m.kernel},
            {"device", m.device},
            {"case", m.c.line()},
            {"cell", to_string(m.cell)}};
  if (!m.reason.empty()) line["reason"] = m.reason;
  if (!m.reproduce.empty()) line["reproduce"] = m.reproduce;
  if (m.cell != Cell::timed) return line;
  line.update(
      {{"clock", m.clock}, {"tokens", m.tokens}, {"compared", m.compared}, {"zeroed", m.zeroed}});
  if (m.copy_bandwidth > 0) line["copy_bandwidth"] = m.copy_bandwidth;
  if (m.forward) line["forward"] = to_json(*m.forward);
  if (m.backward) line["backward"] = to_json(*m.backward);
  if (!m.backward_gap.empty()) line["backward_gap"] = m.backward_gap;
  return line;
}

}  // namespace

const char* recorded_name(Verdict verdict) {
  return verdict == Verdict::passed ? "pass" : verdict == Verdict::failed ? "fail" : "unchecked";
}

std::string failure_line(const Failure& failure) {
  json line = to_json(failure.result, true);
  std::vector<std::string> after(failure.after.size());
  std::ranges::transform(failure.after, after.begin(), &Case::line);
  line["failure"] = {{"original", failure.original.line()},
                     {"cases", failure.cases},
                     {"failed_runs", failure.failed_runs},
                     {"runs", failure.runs},
                     {"after", after},
                     {"passing", failure.passing},
                     {"hints", failure.hints},
                     {"reproduce", failure.reproduce}};
  return dump(line);
}

std::string measurement_line(const Measurement& measurement) { return dump(to_json(measurement)); }

ResultsFolder::ResultsFolder(std::filesystem::path folder, RunInfo info,
                             std::vector<Kernel> kernels)
    : folder_(std::move(folder)), info_(std::move(info)), kernels_(std::move(kernels)) {}

void ResultsFolder::open() {
  if (folder_.empty() || results_.is_open()) return;
  if (!write_new_file(folder_ / kResultsFile, "")) throw folder_in_use(folder_);
  write_run();
  results_.open(folder_ / kResultsFile);
}

void ResultsFolder::append(std::ofstream& file, const char* name, const std::string& line) {
  open();
  if (!file.is_open()) file.open(folder_ / name);
  if (!(file << line << std::flush)) {
    throw EnvironmentError(
        fmt::format("cannot write {}: {}", (folder_ / name).string(), std::strerror(errno)));
  }
}

void ResultsFolder::add(const Result& result) {
  has_failure_ |= result.outcome == Outcome::fail;
  if (folder_.empty()) return;
  Tally& written = written_[result.kernel];
  written.add(result);
  // Heat maps are large. The first failure has its own, as the run may not live to shrink it.
  append(results_, kResultsFile,
         dump(to_json(result, result.outcome == Outcome::fail && written.failed == 1)));
}

void ResultsFolder::add(const Failure& failure) {
  if (folder_.empty()) return;
  append(results_, kResultsFile, failure_line(failure));
}

void ResultsFolder::add(const Measurement& measurement) {
  has_failure_ |= is_failure(measurement);
  if (folder_.empty()) return;
  ++measured_[measurement.kernel];
  append(measurements_, kMeasurementsFile, measurement_line(measurement));
}

void ResultsFolder::add_peer(const Kernel& kernel, const Measurement& measurement) {
  if (folder_.empty()) return;
  json line = to_json(measurement);
  line["kernel"] = kernel.name;
  line["peer"] = measurement.kernel;
  ++measured_[kernel.name];
  append(measurements_, kMeasurementsFile, dump(line));
}

void ResultsFolder::finish(const Kernel& kernel, const Summary& summary) {
  has_failure_ |= summary.verdict() == Verdict::failed;
  if (folder_.empty()) return;
  open();
  finished_[kernel.name] = summary;
  write_run();
}

void ResultsFolder::abandon(const std::string& cause) {
  info_.remarks.push_back({"error", cause});
  write_run();
}

void ResultsFolder::write_run() {
  json run{{"format", kResultsFormat},     {"attncheck", info_.version},
           {"command", info_.command},     {"seed", info_.seed},
           {"shard", info_.shard + 1},     {"shards", info_.shards},
           {"selection", info_.selection}, {"remarks", to_json(info_.remarks)},
           {"kernels", json::array()}};
  for (const Kernel& kernel : kernels_) {
    std::vector<std::string> domain(kernel.domain.size());
    std::ranges::transform(kernel.domain, domain.begin(), &Clause::text);
    json entry{{"name", kernel.name},         {"op", kernel.op->signature.name},
               {"device", kernel.device},     {"device_name", kernel.device_name},
               {"versions", kernel.versions}, {"profile", kernel.profile},
               {"domain", join(domain, " ")}, {"options", kernel.options},
               {"notes", kernel.notes},       {"flags", kernel.flags},
               {"verdict", "unfinished"}};
    if (const auto done = finished_.find(kernel.name); done != finished_.end()) {
      const Summary& summary = done->second;
      const Verdict verdict = summary.verdict();
      entry["verdict"] = recorded_name(verdict);
      entry["gap"] = verdict == Verdict::unchecked ? summary.gap() : "";
      if (info_.shards > 1) {
        entry["asked"] = {{"properties", summary.asked.properties},
                          {"dtypes", summary.asked.dtypes},
                          {"gradients", summary.asked.gradients}};
        entry["omissions"] = summary.omissions;
      }
      entry["inapplicable"] = summary.inapplicable;
      entry["alarms"] = to_json(summary.alarms);
      entry["remarks"] = to_json(summary.remarks);
      entry["results"] = written_[kernel.name].total();
      if (measured_.contains(kernel.name)) entry["measurements"] = measured_.at(kernel.name);
      entry["seconds"] = brief(summary.seconds);
    }
    run["kernels"].push_back(std::move(entry));
  }
  write_atomically(folder_ / kRunFile, dump(run, 2));
}

UsageError folder_in_use(const std::filesystem::path& folder) {
  return UsageError{fmt::format(
      "another attncheck is writing to {}: give each run or shard its own --out", folder.string())};
}

}  // namespace attncheck::inline runner
