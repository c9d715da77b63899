// The names of outcomes and symptoms.
#include "properties/result.hpp"

namespace attncheck {

std::string to_string(Outcome outcome) {
  constexpr std::array kNames{"pass", "fail", "unsupported", "known", "out_of_memory"};
  return kNames.at(static_cast<size_t>(outcome));
}

std::string to_string(Symptom symptom) {
  constexpr std::array kNames{
      "crash",     "hang",       "error",        "sanitizer",        "stray_write", "input_changed",
      "unwritten", "not_finite", "out_of_bound", "nondeterministic", "dependence",  "systematic"};
  return kNames.at(static_cast<size_t>(symptom));
}

}  // namespace attncheck
