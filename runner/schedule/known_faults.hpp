// The faults that a run has found so far: which failures they explain, and how later cases go
// round them.
#pragma once

#include <set>

#include "runner/schedule/case_order.hpp"

namespace attncheck::inline runner {

class KnownFaults {
 public:
  // Adds a shrunk failure, as a new fault or as a further sighting of a known one. `found` is the
  // result from which it was shrunk.
  void add(Failure failure, const Result& found);
  // Counts a failed case for each fault that shows in it.
  void count(const Result& result);

  [[nodiscard]] bool has_cause_of(const Failure& failure) const;
  // Whether a known fault shows as the result's first finding does, under whatever conditions.
  [[nodiscard]] bool has_look_of(const Result& result) const;
  [[nodiscard]] bool has_flaky_one() const;
  // The result without the findings that known faults explain. If none is left, its outcome is
  // `known`, or `pass` where those faults hide nothing else. A fault that needs earlier calls, or
  // that comes and goes, explains nothing in a `fresh` worker: the case may fail by itself too.
  [[nodiscard]] Result unexplained(Result result, bool fresh = false) const;
  // The case at that index, or another in its place if it would only show a known fault again.
  [[nodiscard]] std::optional<GivenCase> case_at(const CaseOrder& order, int64_t index) const;
  // Why more cases would show nothing more; empty: they may.
  [[nodiscard]] std::string dead_end(int64_t cases) const;

  // The gravest first.
  [[nodiscard]] std::vector<Failure> ranked() const;

 private:
  // One fault can have several, since it can shrink to different cases.
  struct Sighting {
    std::optional<Where> trigger;  // unset: it is not known, so any case may show the fault
    std::set<std::string> marks;   // of its findings. See `mark_of`
    bool gross;
    std::optional<Symptom> only;  // the one that it explains, where its trigger is a guess
  };

  struct Fault {
    Failure failure;
    std::vector<Sighting> sightings;

    [[nodiscard]] bool explains(const Result& result, const Finding& finding) const;
  };

  std::vector<Fault> faults_;
  int sightings_ = 0;
};

}  // namespace attncheck::inline runner
