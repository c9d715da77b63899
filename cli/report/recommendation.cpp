// Recommends an atol from the bounds of a row's cases. The measured errors alone will not do: over
// a few cases they often stay inside the rtol, and the least atol that passes is then 0.
#include "cli/report/recommendation.hpp"

#include <algorithm>
#include <cmath>

#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

constexpr double kStepsPerOctave = 4;
// Some cases have hardly any error, as with one key. Fewer cases than this may all be of that kind.
constexpr int64_t kLeastCases = 5;
// The largest bounds are those of long sums, and up to a thousand times their errors. So the
// bound of this share of the cases is taken, and a multiple of the measured atol covers the rest.
constexpr double kShareOfCases = 0.9;
constexpr double kTimesMeasured = 8;
// With n cases the bound is widened by 1 + this / n, for the shapes that were not drawn.
constexpr double kFewCasesMargin = 8;

// A bound covers the worst order of summation, and roundings that this kernel may not make. It is
// narrowed where its RMS is over kMostSlack times that of the error, but never past kLeastKept.
constexpr double kMostSlack = 64;
constexpr double kLeastKept = 1e-3;

double narrowed_bound(const TensorError& error) {
  return error.bound_atol * std::clamp(kMostSlack * error.rms / error.rms_bound, kLeastKept, 1.0);
}

std::map<std::string, std::string> magnitudes_of(const Case& c) {
  auto keys = c.keys;
  std::erase_if(keys, [](const auto& entry) {
    const std::string& key = entry.first;
    return key != "inputs" && key != "scale" && !key.ends_with("gain") && !key.ends_with(".dtype");
  });
  keys["dtype"] = c.text("dtype");
  return keys;
}

}  // namespace

void Recommendation::add(const Case& c, const TensorError& error) {
  // A weak bound lets a guess pass. A result from a release that recorded no bound has 0.
  const double bound = narrowed_bound(error);
  if (error.weak || !std::isnormal(bound) || bound < 0) return;
  if (cases_++ == 0) magnitudes_ = magnitudes_of(c);
  alike_ = alike_ && magnitudes_ == magnitudes_of(c);
  ++bounds_[int(std::ceil(kStepsPerOctave * std::log2(bound)))];
}

std::string Recommendation::atol(double measured) const {
  if (cases_ == 0) return "no bounds";
  if (!alike_) return "varied inputs";
  if (cases_ < kLeastCases) return "few cases";
  auto step = bounds_.begin();
  for (int64_t covered = step->second; double(covered) < kShareOfCases * double(cases_);) {
    covered += (++step)->second;
  }
  const double bound = std::exp2(step->first / kStepsPerOctave);
  return rounded_up(
      std::max(bound * (1 + kFewCasesMargin / double(cases_)), kTimesMeasured * measured));
}

}  // namespace attncheck
