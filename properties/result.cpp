// The names of outcomes and symptoms.
#include "properties/result.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"

namespace attncheck {
namespace {

constexpr std::array kOutcomes{"pass", "fail", "unsupported", "known", "out_of_memory"};
constexpr std::array kSymptoms{
    "crash",     "hang",       "error",        "sanitizer",        "stray_write", "input_changed",
    "unwritten", "not_finite", "out_of_bound", "nondeterministic", "dependence",  "systematic"};

template <class Enum>
Enum parse(const auto& names, const char* what, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw unknown_name(what, name, {names.begin(), names.end()});
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string to_string(Outcome outcome) { return kOutcomes.at(static_cast<size_t>(outcome)); }
std::string to_string(Symptom symptom) { return kSymptoms.at(static_cast<size_t>(symptom)); }

Outcome parse_outcome(const std::string& name) {
  return parse<Outcome>(kOutcomes, "outcome", name);
}

Symptom parse_symptom(const std::string& name) {
  return parse<Symptom>(kSymptoms, "symptom", name);
}

}  // namespace attncheck
