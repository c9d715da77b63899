// The report as one page: the template of page/, with the figures that its script draws.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/common/verdict_screen.hpp"
#include "cli/report/sweeps.hpp"
#include "fixtures/text.hpp"
#include "runner/results/fault_words.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

using nlohmann::json;

const std::map<std::string, std::string> kPageParts{
#include "page.inc"
};

double brief(double x) { return parse_real(rounded_up(x)).value_or(0); }

json pairs(const std::vector<Remark>& remarks) {
  json list = json::array();
  for (const auto& [kind, text] : remarks) list.push_back(json::array({kind, text}));
  return list;
}

json counts(const Tally& tally) {
  return {tally.passed, tally.weak, tally.failed, tally.known,
          tally.unsupported + tally.out_of_memory};
}

// A heat map's cells as letters: share 2^(k/2 - 8) or less is the kth after A.
Row heat_letters(const Finding& finding) {
  Row rows;
  for (const auto& cells : finding.heat) {
    std::string& row = rows.emplace_back();
    for (const float share : cells)
      row += char('A' + std::ceil(2 * std::log2(std::clamp(share, 0x1p-8F, 0x1p12F)) + 16));
  }
  return rows;
}

json failure_data(const Failure& failure) {
  const Case& c = failure.result.c;
  json findings = json::array();
  for (const Finding& finding : failure.result.findings) {
    json& one = findings.emplace_back(json{{"symptom", to_string(finding.symptom)},
                                           {"tensor", finding.tensor},
                                           {"message", finding.message},
                                           {"where", finding.where}});
    if (finding.heat.empty()) continue;
    const Index shape = c.shape(c.operand(finding.tensor));
    one["heat"] = {{"cells", heat_letters(finding)}, {"rows", shape[1]}, {"columns", shape[3]}};
  }
  Row after(failure.after.size());
  std::ranges::transform(failure.after, after.begin(), &Case::line);
  return {{"property", failure.result.property},
          {"summary", describe_fault(failure)},
          {"atEdge", rank_of(failure) >= Rank::silent_at_edge},
          {"trigger", failure.trigger},
          {"case", c.line()},
          {"original", failure.original.line()},
          {"after", after},
          {"findings", findings},
          {"cases", failure.cases},
          {"runs", failure.runs},
          {"failedRuns", failure.failed_runs},
          {"passing", failure.passing},
          {"hints", failure.hints},
          {"reproduce", failure.reproduce}};
}

json curves_data(const Figures& figures) {
  json curves = json::array();
  for (const auto& [key, curve] : figures.curves) {
    json points = json::array();
    for (const auto& [top, p] : curve) {
      const auto mean = [&, cases = p.cases](double sum) { return std::exp(sum / double(cases)); };
      points.push_back({std::llround(mean(p.log_size)), brief(mean(p.log_error)), brief(p.worst),
                        brief(mean(p.log_bound)), p.cases, p.failed});
    }
    curves.push_back(
        {{"dtype", key[0]}, {"tensor", key[1]}, {"dimension", key[2]}, {"points", points}});
  }
  return curves;
}

json kernel_data(const KernelReport& entry) {
  const auto& [kernel, domain, summary, figures] = entry;
  json data{{"name", kernel.name},
            {"place", kernel.place()},
            {"versions", kernel.versions},
            {"profile", kernel.profile},
            {"domain", domain},
            {"verdict", verdict_word(summary.verdict())},
            {"tally", format_tally(summary.cases) + timed_only_note(entry)},
            {"counts", counts(summary.cases)},
            {"gap", format_gap(summary)},
            {"learned", kernel.learned},
            {"alarms", pairs(summary.alarms)},
            {"remarks", pairs(summary.remarks)},
            {"notes", kernel.notes},
            {"neverVaried", summary.never_varied()},
            {"covered", summary.coverage.describe()},
            {"missingPairs", summary.coverage.pairs.missing()},
            {"refusals", summary.refusals},
            {"backwardRefusals", summary.backward_refusals},
            {"curves", curves_data(figures)}};
  for (const char* list : {"failures", "tables", "coverage", "tensors"}) data[list] = json::array();
  for (const Failure& failure : summary.failures) data["failures"].push_back(failure_data(failure));
  for (const auto& [inputs, rows, sizes] : tolerance_tables(entry)) {
    data["tables"].push_back({{"rank", inputs.rank},
                              {"name", inputs.name},
                              {"description", inputs.description},
                              {"sizes", sizes},
                              {"rows", rows}});
  }
  const Signature& signature = kernel.op->signature;
  for (const auto& operand : signature.operands) data["tensors"].push_back(operand.name);
  for (const auto& dimension : signature.dimensions)
    data["dimensions"].push_back(
        json::array({dimension.name, std::string(1, char(dimension.axis))}));
  for (const auto& [feature, values] : figures.coverage) {
    for (const auto& [value, tally] : values)
      data["coverage"].push_back({feature, value.first, value.second, counts(tally)});
  }
  return data;
}

// In the order of the table's columns, in seconds and bytes.
json figures_data(const Measurement& m, const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  const double seconds = timing->median();
  return {seconds, timing->flops / seconds, m.tokens / seconds, timing->bytes / seconds,
          timing->peak_bytes.value_or(0)};
}

json sweep_data(const Sweep& sweep) {
  json rows = json::array();
  for (const SweepRow& row : sweep.rows) {
    const Measurement& m = row.measured->measurement;
    rows.push_back({{"batch", row.batch},
                    {"length", row.length},
                    {"index", row.series},
                    {"name", row.name},
                    {"failed", is_failure(m)},
                    {"cells", sweep.cells(row)},
                    {"forward", figures_data(m, m.forward)},
                    {"backward", figures_data(m, m.backward)}});
  }
  return {{"title", sweep.title},
          {"columns", sweep.columns()},
          {"rows", rows},
          {"notes", sweep.notes()}};
}

}  // namespace

std::string to_html(const Report& report) {
  json data{{"verdict", verdict_word(report.verdict())},
            {"headline", report.headline() + timed_only_note(report)},
            {"commands", report.commands},
            {"remarks", pairs(report.remarks)},
            {"meaning", kToleranceMeaning},
            {"call", kToleranceCall},
            {"speedMeaning", kSpeedMeaning},
            {"sweeps", json::array()},
            {"kernels", json::array()}};
  for (const Sweep& sweep : sweeps(report)) data["sweeps"].push_back(sweep_data(sweep));
  for (const KernelReport& entry : report.kernels) data["kernels"].push_back(kernel_data(entry));
  // Without a '<', no text can end the script element that holds it.
  std::string text;
  for (const char c : data.dump(-1, ' ', false, json::error_handler_t::replace))
    text += c == '<' ? "\\u003c" : std::string(1, c);
  std::string page = kPageParts.at("page.html");
  const auto fill = [&](std::string_view slot, const std::string& value) {
    page.replace(page.find(slot), slot.size(), value);
  };
  for (const auto& [name, part] : kPageParts) {
    if (name != "page.html") fill("/* " + name + " */", part);
  }
  fill("{{verdict}}", verdict_word(report.verdict()) + ": " + report.headline());
  fill("{{data}}", text);
  return page;
}

}  // namespace attncheck
