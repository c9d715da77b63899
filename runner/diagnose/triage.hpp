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
  bool may_compile = true;     // whether it may run cases whose code is not compiled yet
  // Takes from a result what known faults explain, so that shrinking does not end at one of those.
  std::function<Result(Result)> unexplained = [](Result result) { return result; };
  bool beside_flaky = false;  // a known fault comes and goes, so any case may fail once
  // Whether it is a further sighting of a known fault, which need not be shrunk.
  std::function<bool(const Failure&)> is_known = [](const Failure&) { return false; };
};

// Checks one case in a fresh worker, after plain calls of the cases in `after`.
Result replay(const Setting& setting, const Property& property, const Case& c,
              const std::vector<Case>& after = {});

// Confirms and shrinks it, and finds its trigger. `history` is what the worker had run before.
Failure isolate(const Setting& setting, const Result& failed, const History* history);

// The same, and then `explain`.
Failure triage(const Setting& setting, const Result& failed, const History* history);

// Adds what a result of `replay` needs to be printed: hints and the command.
Failure explain(const Setting& setting, Failure failure);

}  // namespace attncheck::inline runner
