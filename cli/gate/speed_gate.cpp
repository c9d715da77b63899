// Holds a kernel's time and memory against those of its previous build.
#include "cli/gate/speed_gate.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include "cli/bench/sweep.hpp"
#include "cli/gate/default_timed_cases.hpp"
#include "cli/gate/previous.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/timing/measure.hpp"

namespace attncheck {
namespace {

// A bare 0.1 could mean either 10% or 0.1%.
double parse_growth(const char* flag, const std::string& text, double fallback) {
  if (text.empty()) return fallback;
  const double percent =
      text.ends_with('%') ? parse_real(text.substr(0, text.size() - 1)).value_or(-1) : -1;
  if (percent < 0) throw UsageError(fmt::format("{} {}: give a percentage, as in 10%", flag, text));
  return 1 + percent / 100;
}

std::string under(const Case& c, const std::string& text) {
  return c.line() + "\n  " + join(split(text, "\n"), "\n  ");
}

}  // namespace

SpeedGate::SpeedGate(const GateArguments& arguments, const std::vector<Kernel>& kernels)
    : arguments_(arguments),
      allowance_{.time = parse_growth("--max-slowdown", arguments.max_slowdown, Allowance{}.time),
                 .memory = parse_growth("--max-memory-growth", arguments.max_memory_growth,
                                        Allowance{}.memory)} {
  if (arguments.previous.empty()) {
    if (arguments.timed_cases.empty() &&
        (arguments.max_slowdown + arguments.max_memory_growth).empty())
      return;
    throw UsageError("time and memory are compared only with a build that --previous names");
  }
  check_previous(arguments.previous, kernels, arguments.kernel);
  for (const auto& line : arguments.timed_cases) {
    const bool named = named_operator(line) != nullptr;
    if (!named && std::ranges::count(kernels, kernels[0].op, &Kernel::op) < std::ssize(kernels)) {
      throw UsageError(fmt::format(
          "--timed-case '{}': name its operator, since the gated kernels have several", line));
    }
    const Case& c = cases_.emplace_back(named ? parse_case(line)
                                              : parse_case(kernels[0].op->signature, split(line)));
    require_timeable(c);
    const auto computes = [&](const Kernel& k) { return &k.op->signature == c.signature; };
    if (std::ranges::none_of(kernels, computes))
      throw UsageError(fmt::format("--timed-case '{}': no gated kernel computes it", line));
  }
}

void SpeedGate::judge(const CostComparison& costs, bool named, Summary& found) const {
  const Measurement& own = costs.own;
  const Case& c = own.c;
  if (is_failure(own))
    found.alarms.push_back({"failure", under(c, own.reason + "\n" + own.reproduce)});
  for (const auto& [kind, text] : costs.alarms) found.alarms.push_back({kind, under(c, text)});
  auto figures = costs.figures;
  // Nobody asked for a default case that the previous build does not take.
  const bool excused =
      !named && (costs.peer.cell == Cell::unsupported || costs.peer.cell == Cell::out_of_memory);
  if (const std::string gap = costs.gap(); !gap.empty()) {
    excused ? figures.push_back(gap) : found.omissions.push_back(under(c, gap));
  }
  if (costs.memory_unknown) {
    const std::string gap = "memory was not compared: nothing shows its peak";
    arguments_.max_memory_growth.empty()
        ? figures.push_back(gap)
        : found.omissions.push_back(under(c, gap + "; leave --max-memory-growth out"));
  }
  if (!figures.empty()) found.remarks.push_back({"speed", under(c, join(figures, "\n"))});
}

std::function<void(Summary&)> SpeedGate::run(const Kernel& kernel, ResultsFolder& folder) const {
  if (arguments_.previous.empty()) return [](Summary&) {};
  Summary found;
  std::vector<Measurement> measurements;
  const Peer peer = find_previous(arguments_.previous, kernel, arguments_.kernel);
  bool compared = false;
  if (peer.gap.empty()) {
    auto cases = cases_;
    std::erase_if(cases, [&](const Case& c) { return c.signature != &kernel.op->signature; });
    const bool named = !cases.empty();
    // From the previous build's domain, so that a narrower one shows.
    for (const Case& c : named ? cases : default_timed_cases(peer.kernel)) {
      spdlog::info("timing {} against {} at {}", printable(kernel.name),
                   printable(peer.kernel.name), c.line());
      folder.open();
      const CostComparison costs =
          compare_costs(kernel, peer, c, allowance_, arguments_.kernel.execution());
      folder.add_peer(kernel, costs.peer);
      folder.add(measurements.emplace_back(costs.own));
      compared |= costs.timed();
      judge(costs, named, found);
    }
  }
  if (!compared && found.alarms.empty() && found.omissions.empty()) {
    found.omissions.push_back(
        "time and memory were not compared: " +
        (peer.gap.empty() ? "no default case suits both; give --timed-case" : peer.gap));
  }
  return [found, measurements](Summary& summary) {
    const auto append = [](auto& all, const auto& more) {
      all.insert(all.end(), more.begin(), more.end());
    };
    // A case that was timed must not stand in for those that were drawn.
    if (summary.omissions.empty() && summary.verdict() == Verdict::unchecked)
      summary.omissions.push_back(summary.gap());
    for (const Measurement& measurement : measurements) summary.add(measurement);
    append(summary.alarms, found.alarms);
    append(summary.remarks, found.remarks);
    append(summary.omissions, found.omissions);
  };
}

}  // namespace attncheck
