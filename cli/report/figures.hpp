// Adds up a kernel's results into tolerances, error curves and coverage. Their size does not grow
// with the number of results.
#pragma once

#include "cli/report/recommendation.hpp"
#include "runner/results/summary.hpp"

namespace attncheck {

// Inputs that are alike enough to share a tolerance.
struct InputClass {
  // In the order of every report.
  enum Rank {
    normal,
    ordinary,
    other_option,
    very_large,
    extreme,
    gain,
    mixed,
    saved
  } rank = normal;
  std::string name;
  std::string description;

  auto operator<=>(const InputClass&) const = default;
};

struct ToleranceKey {
  InputClass inputs;
  DType dtype;
  int64_t operand;  // its place in the signature
  std::string tensor;

  auto operator<=>(const ToleranceKey&) const = default;
};

// The worst of each figure over cases that passed.
struct Tolerance {
  int64_t cases = 0;
  int64_t overflowed = 0;  // cases with a legitimate NaN or infinity, which no tolerance passes
  double max_abs = 0;
  double max_rel = 0;
  double rms = 0;
  double max_ulps = 0;
  double share = 0;
  double atol = 0;
  double rtol = 0;
  Recommendation recommendation;
  SizeRanges sizes;
};

// The cases whose size lies in one octave. Errors are RMS, relative to the RMS of the reference.
struct CurvePoint {
  int64_t cases = 0;
  int64_t failed = 0;
  double log_size = 0;  // these three are sums over the cases
  double log_error = 0;
  double log_bound = 0;
  double worst = 0;
};

// By the top of the octave.
using Curve = std::map<int64_t, CurvePoint>;

struct Figures {
  std::map<ToleranceKey, Tolerance> tolerances;
  std::map<std::array<std::string, 3>, Curve> curves;  // by dtype, tensor and dimension
  // For each feature, its values: the top of an octave, or a word.
  std::map<std::string, std::map<std::pair<int64_t, std::string>, Tally>> coverage;

  // A case that was added before can raise a maximum, but is not counted again.
  void add(const Result& result, bool repeated);
};

// As in "b 1-5, tq 1-4097".
std::string describe_sizes(const Signature& signature, const SizeRanges& sizes);

}  // namespace attncheck
