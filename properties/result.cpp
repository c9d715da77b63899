// The names of outcomes.
#include "properties/result.hpp"

#include <array>

#include "fixtures/errors.hpp"

namespace attncheck::inline properties {
namespace {

constexpr std::array kOutcomes{"pass", "fail", "unsupported", "known", "out_of_memory"};
}  // namespace

std::string to_string(Outcome outcome) { return kOutcomes.at(static_cast<size_t>(outcome)); }

Outcome parse_outcome(const std::string& name) {
  return parse_enum<Outcome>(kOutcomes, "outcome", name);
}

}  // namespace attncheck::inline properties
