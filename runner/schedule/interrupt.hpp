// Lets a run report the faults that it has found before Ctrl-C or SIGTERM ends the process.
#pragma once

namespace attncheck::inline runner {

// While it lives, those signals only make `interrupted` true, and its destructor raises the one
// that came. A second Ctrl-C ends the process at once. Only one may live at a time.
class DeferredInterrupt {
 public:
  DeferredInterrupt();
  DeferredInterrupt(const DeferredInterrupt&) = delete;
  DeferredInterrupt& operator=(const DeferredInterrupt&) = delete;
  ~DeferredInterrupt();
};

// A run then starts no further case, and neither shrinks nor looks for hints.
bool interrupted();

}  // namespace attncheck::inline runner
