// Shares a plan's cases out among the properties, and gives each its index.
#pragma once

#include <compare>

#include "runner/runner.hpp"

namespace attncheck::inline runner {

// When a case comes up. It rises with the index, and is the same for the same draw of a property
// even between kernels to which different properties apply.
struct Turn {
  enum class Stage { given, suspected, sanitized, drawn };
  Stage stage;
  int64_t round;
  int64_t repeat = 0;  // a property has as many turns in a round as its weight
  const Property* property = nullptr;

  auto operator<=>(const Turn&) const = default;
};

bool is_asked(const Property& property, const Plan& plan);

class CaseOrder {
 public:
  // The arguments must outlive it. Throws UsageError where no case of the operator meets `where`,
  // or one is too large.
  CaseOrder(const Kernel& kernel, const Plan& plan);

  // Indices run over the given cases, those on which probing met an accident, the sanitized ones
  // and then the drawn ones.
  [[nodiscard]] int64_t end() const { return first_drawn() + drawn_; }
  [[nodiscard]] int64_t first_drawn() const {
    return std::ssize(plan_.given) + std::ssize(suspects_) + plan_.sanitized_cases;
  }
  [[nodiscard]] Turn turn(int64_t index) const;
  // Nothing where no draw met the conditions, which are the plan's and `further`.
  [[nodiscard]] std::optional<GivenCase> at(int64_t index, Where further = {}) const;

  const Where where;
  std::vector<std::string> inapplicable;  // properties for which there is no case

 private:
  const Kernel& kernel_;
  const Plan& plan_;
  std::vector<Case> suspects_;
  std::vector<Turn> round_;
  int64_t drawn_;
};

}  // namespace attncheck::inline runner
