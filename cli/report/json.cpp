// The report for programs, the Python package among them. docs/results.md gives the keys.
#include <nlohmann/json.hpp>

#include "cli/report/report.hpp"

namespace attncheck {

std::string to_json(const Report& report) {
  using json = nlohmann::ordered_json;
  json all{{"format", kResultsFormat},
           {"verdict", recorded_name(report.verdict())},
           {"kernels", json::array()}};
  for (const auto& [kernel, domain, summary, figures] : report.kernels) {
    const Tally& cases = summary.cases;
    json failures = json::array();
    for (const Failure& failure : summary.failures)
      failures.push_back(json::parse(failure_line(failure)));
    all["kernels"].push_back({{"name", kernel.name},
                              {"device", kernel.device},
                              {"device_name", kernel.device_name},
                              {"verdict", recorded_name(summary.verdict())},
                              {"gap", summary.verdict() == Verdict::unchecked ? summary.gap() : ""},
                              {"counts",
                               {{"pass", cases.passed},
                                {"weak", cases.weak},
                                {"fail", cases.failed},
                                {"known", cases.known},
                                {"unsupported", cases.unsupported},
                                {"out_of_memory", cases.out_of_memory}}},
                              {"failures", failures}});
  }
  return all.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace attncheck
