// Writes a run's folder.
#include "runner/results/results_file.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"

namespace attncheck::inline runner {

ResultsFolder::ResultsFolder(std::filesystem::path folder, RunInfo info,
                             std::vector<Kernel> kernels)
    : folder_(std::move(folder)), info_(std::move(info)), kernels_(std::move(kernels)) {}

void ResultsFolder::open() {
  if (folder_.empty() || results_.is_open()) return;
  if (!write_new_file(folder_ / kResultsFile, "")) throw folder_in_use(folder_);
  write_run();
  results_.open(folder_ / kResultsFile);
}

void ResultsFolder::append(std::ofstream& file, const char* name,
                           const nlohmann::ordered_json& line) {
  if (folder_.empty()) return;
  open();
  if (!file.is_open()) file.open(folder_ / name);
  if (!(file << json_text(line) << std::flush)) {
    throw EnvironmentError(
        fmt::format("cannot write {}: {}", (folder_ / name).string(), std::strerror(errno)));
  }
}

void ResultsFolder::add(const Result& result) {
  has_failure_ |= result.outcome == Outcome::fail;
  if (folder_.empty()) return;
  ++endings_[result.kernel].results;
  Result written = result;
  // Heat maps are large. The first failure has its own, as the run may not live to shrink it.
  if (result.outcome != Outcome::fail || !failed_.insert(result.kernel).second) {
    for (Finding& finding : written.findings) finding.heat.clear();
  }
  append(results_, kResultsFile, as_json(std::move(written)));
}

void ResultsFolder::add(const Failure& failure) {
  append(results_, kResultsFile, as_json(failure));
}

void ResultsFolder::add(const Measurement& measurement) {
  has_failure_ |= is_failure(measurement);
  ++endings_[measurement.kernel].measurements;
  append(measurements_, kMeasurementsFile, as_json(MeasurementRecord{measurement}));
}

void ResultsFolder::add_peer(const Kernel& kernel, const Measurement& measurement) {
  MeasurementRecord record{.measurement = measurement, .peer = measurement.kernel};
  record.measurement.kernel = kernel.name;
  ++endings_[kernel.name].measurements;
  append(measurements_, kMeasurementsFile, as_json(record));
}

void ResultsFolder::finish(const Kernel& kernel, const Summary& summary) {
  const Verdict verdict = summary.verdict();
  has_failure_ |= verdict == Verdict::failed;
  if (folder_.empty()) return;
  open();
  // Its run may have added to them, as by choosing which variants to compile.
  for (Kernel& listed : kernels_) {
    if (listed.name == kernel.name) listed.notes = kernel.notes;
  }
  Ending& ending = endings_[kernel.name];
  ending.verdict = recorded_name(verdict);
  ending.gap = verdict == Verdict::unchecked ? summary.gap() : "";
  if (info_.shards > 1) ending.asked = summary.asked;
  ending.summary = summary;
  write_run();
}

void ResultsFolder::abandon(const std::string& cause) {
  info_.remarks.push_back({"error", cause});
  write_run();
}

void ResultsFolder::write_run() {
  RunRecord run{.info = info_};
  for (const auto& [name, seconds] : Phase::seconds())
    run.info.phases[name] = std::round(1000 * seconds) / 1000;
  for (const Kernel& kernel : kernels_) {
    std::vector<std::string> domain(kernel.domain.size());
    std::ranges::transform(kernel.domain, domain.begin(), &Clause::text);
    run.kernels.push_back({kernel, join(domain, " "), endings_[kernel.name]});
  }
  write_atomically(folder_ / kRunFile, json_text(as_json(std::move(run)), 2));
}

UsageError folder_in_use(const std::filesystem::path& folder) {
  return UsageError{fmt::format(
      "another attncheck is writing to {}: give each run or shard its own --out", folder.string())};
}

}  // namespace attncheck::inline runner
