// The report for programs, the Python package among them. docs/results.md gives the keys.
#include <nlohmann/json.hpp>

#include "cli/report/tolerance_table.hpp"

namespace attncheck {
namespace {

using json = nlohmann::ordered_json;

// The rows of the CSV. A cell that is a word there is a string here.
json list_of(const std::map<ToleranceKey, Tolerance>& tolerances) {
  json list = json::array();
  for (const auto& [key, tolerance] : tolerances) {
    json& row = list.emplace_back(json{{"inputs", key.inputs.name}});
    const Row cells = tolerance_cells(key, tolerance);
    for (size_t i = 0; i < cells.size(); ++i) {
      const json number = json::parse(cells[i], nullptr, false);
      row[tolerance_columns()[i]] = number.is_number() ? number : json(cells[i]);
    }
    for (const auto& [name, range] : tolerance.sizes)
      row["sizes"][name] = {range.least, range.most};
  }
  return list;
}

}  // namespace

std::string to_json(const Report& report) {
  json all{{"format", kResultsFormat},
           {"verdict", recorded_name(report.verdict())},
           {"remarks", as_json(report.remarks)},
           {"kernels", json::array()}};
  for (const auto& [kernel, domain, summary, figures] : report.kernels) {
    const Tally& cases = summary.cases;
    json failures = json::array();
    for (const Failure& failure : summary.failures) failures.push_back(as_json(failure));
    all["kernels"].push_back({{"name", kernel.name},
                              {"device", kernel.device},
                              {"device_name", kernel.device_name},
                              {"verdict", recorded_name(summary.verdict())},
                              {"gap", summary.verdict() == Verdict::unchecked ? summary.gap() : ""},
                              {"learned", kernel.learned},
                              {"counts",
                               {{"pass", cases.passed},
                                {"weak", cases.weak},
                                {"fail", cases.failed},
                                {"known", cases.known},
                                {"unsupported", cases.unsupported},
                                {"out_of_memory", cases.out_of_memory}}},
                              {"failures", failures},
                              {"alarms", as_json(summary.alarms)},
                              {"remarks", as_json(summary.remarks)},
                              {"tolerances", list_of(figures.tolerances)},
                              {"measurements", json::array()}});
  }
  for (const Measured& measured : report.measurements) {
    json& kernel = all["kernels"][measured.kernel];
    json line = as_json(MeasurementRecord{measured.measurement});
    if (measured.peer) line["peer"] = measured.measurement.kernel;
    line["kernel"] = kernel["name"];
    line["folder"] = measured.folder;
    kernel["measurements"].push_back(std::move(line));
  }
  return json_text(all);
}

}  // namespace attncheck
