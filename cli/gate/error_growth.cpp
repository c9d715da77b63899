// Holds the errors of a run against those of the baseline.
#include "cli/gate/error_growth.hpp"

#include <fmt/core.h>

namespace attncheck {
namespace {

// Another order of summation moves the error of one case far more than that of most cases.
constexpr double kMedianGrowth = 1.25;
constexpr size_t kLeastCases = 5;
constexpr double kSingleGrowth = 2;

// Of the bound. Where a result cancels to 0, this much is the reference's own rounding, which
// differs between processors.
constexpr double kOwnNoise = 1e-6;

struct Change {
  double ratio;
  double before;
  const Spread* now;
  const Case* c;
};

}  // namespace

void widen(Spreads& spreads, const Result& result) {
  for (const TensorError& error : result.tensors) {
    if (error.checked == 0) continue;
    const Format& format = info(error.dtype).format;
    const Spread first{.low = error.rms,
                       .high = error.rms,
                       .floor = format.u() * std::max(error.rms_want, format.min_normal) / 8 +
                                kOwnNoise * error.rms_bound,
                       .elements = error.checked,
                       .weak = error.weak};
    Spread& spread = spreads.try_emplace(error.name, first).first->second;
    spread.low = std::min(spread.low, error.rms);
    spread.high = std::max(spread.high, error.rms);
  }
}

std::vector<std::string> find_growth(const Record& record, const std::vector<Spreads>& now) {
  std::map<std::pair<std::string, std::string>, std::vector<Change>> groups;
  for (size_t i = 0; i < record.passed.size(); ++i) {
    const auto& [given, rms] = record.passed[i];
    for (const auto& [tensor, before] : rms) {
      if (!now[i].contains(tensor)) continue;
      const Spread& spread = now[i].at(tensor);
      groups[{given.c.text("dtype"), tensor}].push_back(
          {spread.ratio(spread.low, before), before, &spread, &given.c});
    }
  }
  std::vector<std::string> lines;
  for (auto& [key, changes] : groups) {
    const auto& [dtype, tensor] = key;
    std::ranges::sort(changes, std::greater(), &Change::ratio);
    const double noise = record.noise.contains(tensor) ? record.noise.at(tensor) : 1;
    const double median = changes[changes.size() / 2].ratio;
    const auto single = std::ranges::find_if(changes, [&](const Change& change) {
      return change.now->elements >= kLeastElements && change.ratio > kSingleGrowth * noise;
    });
    const bool general = changes.size() >= kLeastCases && median > kMedianGrowth;
    if (!general && single == changes.end()) continue;
    const Change& worst = single == changes.end() ? changes.front() : *single;
    lines.push_back(fmt::format(
        "{} in {}: {}RMS error from {:.3g} to {:.3g} in {}", tensor, dtype,
        general ? fmt::format("{:.2f}x in the median of {} cases; ", median, changes.size()) : "",
        worst.before, worst.now->low, worst.c->line()));
  }
  return lines;
}

}  // namespace attncheck
