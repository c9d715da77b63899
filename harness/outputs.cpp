// The names of symptoms and of elements.
#include "harness/outputs.hpp"

#include <fmt/core.h>

namespace attncheck::inline harness {
namespace {

constexpr std::array kSymptoms{
    "crash",     "hang",       "error",        "sanitizer",        "stray_write", "input_changed",
    "unwritten", "not_finite", "out_of_bound", "nondeterministic", "dependence",  "systematic"};

}  // namespace

std::string to_string(Symptom symptom) { return kSymptoms.at(static_cast<size_t>(symptom)); }

Symptom parse_symptom(const std::string& name) {
  return parse_enum<Symptom>(kSymptoms, "symptom", name);
}

std::string describe_element(const std::string& axes, const Index& shape, int64_t flat) {
  const Index at = unflatten(shape, flat);
  std::string text;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    text += fmt::format("{}{}={}", axis > 0 ? " " : "", axes[axis], at[axis]);
  }
  return "[" + text + "]";
}

}  // namespace attncheck::inline harness
