// Turns a failing result into a failure that someone can act on: confirmed in a fresh worker,
// shrunk, explained, and with the command that reproduces it.
#pragma once

#include "properties/property.hpp"

namespace attncheck::inline runner {

// How a kernel's cases are run and shrunk.
struct Setting {
  const Kernel& kernel;
  Execution execution;
  Where where;
  double shrink_seconds = 30;  // 0: the case stays as it is
};

// Checks one case in a fresh worker, after plain calls of the cases in `after`.
Result replay(const Setting& setting, const Property& property, const Case& c,
              const std::vector<Case>& after = {});

// `history` is what the worker had run before the failing case.
Failure triage(const Setting& setting, const Result& failed, const History* history);

// Adds what a result of `replay` needs to be printed: hints and the command.
Failure explain(const Setting& setting, Failure failure);

}  // namespace attncheck::inline runner
