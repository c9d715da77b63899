// What one property found for one case of one kernel. docs/results.md gives the stored form.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fixtures/case.hpp"
#include "harness/outputs.hpp"

namespace attncheck::inline properties {

enum class Outcome { pass, fail, unsupported, known, out_of_memory };

std::string to_string(Outcome outcome);
// Throws UsageError.
Outcome parse_outcome(const std::string& name);

// One tensor against the reference, over the elements that were finite and checked.
struct TensorError {
  std::string name;
  DType dtype;
  int64_t elements = 0;
  int64_t checked = 0;
  int64_t not_finite = 0;  // checked elements that are NaN or infinite where the reference is not
  bool weak = false;  // the bound is so wide that a guess would pass, or overflow is legitimate
  double share = 0;   // of the bound, beyond the last rounding: above 1 fails
  double systematic_share = 0;  // of the limit of the tests over many elements
  double max_abs = 0;
  double max_rel = 0;   // over elements larger than their own bound
  double max_ulps = 0;  // likewise
  double rms = 0;
  double rms_want = 0;
  double rms_bound = 0;
  double atol = 0;        // the least that passes beside an rtol of 2u, the dtype's epsilon
  double bound_atol = 0;  // one that covers every element's bound, less the last rounding
};

// In place of a property, where the inputs came from a file and not from the case line.
inline constexpr const char* kSavedTensors = "compare";

struct Result {
  std::string kernel;
  std::string device;  // "cuda" or "host"
  std::string property;
  Case c;
  int64_t index = 0;  // among the cases of this kernel in its run
  Outcome outcome = Outcome::pass;
  bool weak = false;
  std::string reason;             // for an outcome other than pass and fail
  std::string backward_refusal;   // the forward verdict stands, and no gradient was checked
  bool backward_raised = false;   // by an exception that may be a bug and no refusal
  std::vector<Finding> findings;  // the gravest first
  std::vector<TensorError> tensors;
  std::vector<std::string> varied;  // tensors whose bits differed between reruns
  // Where a property's later call failed: `c` is that call, and these came just before it.
  std::vector<Case> after;
  bool shortened = false;    // from the case that was drawn, which the kernel would be too slow for
  std::string layer;         // for a workload: the layer of a real model whose heads the case has
  bool exact_layer = false;  // it has that layer's head dims and options too
};

// A failure after it was confirmed, shrunk and explained.
struct Failure {
  Result result;  // of the smallest case
  Case original;
  std::string found_by;  // the property, where `result` is that of another until it is explained
  int64_t cases = 1;     // of this run that failed in the same way
  int failed_runs = 1;
  int runs = 1;
  std::vector<Case> after;           // calls that must come first, in the same process
  std::vector<std::string> passing;  // changes to the case with which it passes
  // The conditions under which it shows, as in "scale<=0", or "always". Empty where they could not
  // be found: it was not shrunk, comes and goes, or needs earlier calls.
  std::string trigger;
  // Its search lacked time or compilations, so the trigger is partly a guess. This is not stored.
  bool is_hurried = false;
  std::vector<Case> examples;  // some of its failing cases, unshrunk. They are not stored
  std::vector<std::string> hints;
  std::string reproduce;  // a shell command
};

}  // namespace attncheck::inline properties
