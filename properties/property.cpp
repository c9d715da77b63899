// The list of properties.
#include "properties/property.hpp"

#include "fixtures/errors.hpp"

namespace attncheck::inline properties {

extern const Property kAccuracy, kDeterminism, kMemory, kMixedDtype, kLimits, kLayout, kInvariance,
    kRange, kDropout, kHistory, kCombinations, kWorkloads, kGraph, kSanitizer;

std::span<const Property> all_properties() {
  static const std::array all{kAccuracy,     kDeterminism, kMemory, kMixedDtype, kLimits,
                              kLayout,       kInvariance,  kRange,  kDropout,    kHistory,
                              kCombinations, kWorkloads,   kGraph,  kSanitizer};
  return all;
}

const Property& find_property(std::string_view name) {
  return find_named(all_properties(), "property", name);
}

Result check(const Property& property, Trial& trial) {
  trial.result.property = property.name;
  try {
    property.check(trial);
  } catch (const Trial::Ended&) {
    return trial.result;
  } catch (const std::bad_alloc&) {
    if (trial.result.findings.empty()) {
      trial.result.outcome = Outcome::out_of_memory;
      trial.result.reason = "this machine has too little memory to check the case";
    }
  }
  return trial.result;
}

}  // namespace attncheck::inline properties
