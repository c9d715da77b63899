// Adds up one kernel's results, and says what verdict they earn.
#pragma once

#include <map>
#include <set>

#include "runner/results/coverage.hpp"

namespace attncheck::inline runner {

struct Measurement;

// The values are the command's exit statuses.
enum class Verdict { passed = 0, failed = 1, unchecked = 3 };

// Of two verdicts the one to report: a failure before a gap before a pass.
Verdict worse(Verdict a, Verdict b);

bool is_failure(const Measurement& measurement);

struct Tally {
  int64_t passed = 0;  // not counting the weak ones
  int64_t weak = 0;
  int64_t failed = 0;
  int64_t known = 0;
  int64_t unsupported = 0;
  int64_t out_of_memory = 0;

  void add(const Result& result);
  [[nodiscard]] int64_t total() const {
    return passed + weak + failed + known + unsupported + out_of_memory;
  }
};

// Something about a kernel's run as a whole, as in {"growth", "the error of dq grew ..."}.
struct Remark {
  std::string kind;
  std::string text;

  bool operator==(const Remark&) const = default;
};

// What a plan names, and so must have been compared.
struct Asked {
  std::vector<std::string> properties;
  std::vector<std::string> dtypes;
  bool gradients = false;
  std::vector<std::string> layers;  // of --model
};

// The passing cases in which a formula's tensor was compared, and those where its bound was weak.
struct Boundedness {
  int64_t cases = 0;
  int64_t too_large = 0;                // for the formula, so that nothing of them was checked
  std::map<std::string, int64_t> weak;  // the others, by input pattern
};

struct Summary {
  Tally cases;
  std::map<std::string, Tally> properties;
  std::map<std::string, int64_t> refusals;           // by reason
  std::map<std::string, int64_t> backward_refusals;  // by reason
  // The largest share of its bound that a passing tensor used, by dtype and name.
  std::map<DType, std::map<std::string, double>> shares;
  double systematic_share = 0;
  std::map<std::string, bool> evidence;  // for each tensor that was judged: once without being weak
  std::map<std::string, Boundedness> boundedness;  // by tensor; empty for a built-in operator
  std::set<std::string> varied;
  Coverage coverage;
  int64_t shortened = 0;     // cases
  double least_checked = 1;  // share of an output's elements, in a sampled case
  std::map<std::string, std::set<std::string>> values_passed;  // up to two for each key of a case
  std::vector<std::string> inapplicable;  // properties for which there was no case
  std::vector<std::string> required;      // properties that were asked for by name
  std::vector<Failure> failures;
  std::vector<Remark> alarms;  // each fails the kernel, although no case need have failed
  std::vector<Remark> remarks;
  std::vector<std::string> omissions;  // each keeps the run from being a pass
  Asked asked;
  bool backward_raised = false;
  double seconds = 0;

  void add(const Result& result);
  // A case that was timed has passed.
  void add(const Measurement& measurement);
  // Turns what was asked for and not compared into a gap, and so a run that compared too little.
  void hold_to_asked(const Signature& signature);
  // Why the lack of any compared gradient is a gap; empty when it is none.
  [[nodiscard]] std::string gradient_gap(const Signature& signature) const;
  // Why a run with no failure is still no pass; empty when it is one.
  [[nodiscard]] std::string gap() const;
  [[nodiscard]] Verdict verdict() const;
  // As in "causal=none" and "tk=tq".
  [[nodiscard]] std::vector<std::string> never_varied() const;
};

}  // namespace attncheck::inline runner
