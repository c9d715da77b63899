// How long a kernel's calls take, so that a slow kernel gets cases that it can finish, and is not
// taken for a hung one.
#pragma once

#include <map>
#include <mutex>

#include "properties/trial.hpp"

namespace attncheck::inline properties {

// The quickest call of each size. Threads may share it.
class CallTimes {
 public:
  void record(const Case& c, double seconds);
  // The seconds that it takes if time grows with the square of the length, as it does for a Python
  // loop over tokens under autograd. Infinite where no call says anything.
  [[nodiscard]] double estimate(const Case& c) const;

 private:
  struct Size {
    double work;
    double length;
    double rows;  // sequences times heads
    bool backward;

    auto operator<=>(const Size&) const = default;
  };
  static Size size_of(const Case& c);

  mutable std::mutex mutex_;
  std::map<Size, double> quickest_;
};

struct Shortened {
  Case c;
  bool too_slow = false;  // for the next larger case
};

// The largest of the case and its halves that the kernel should finish in that many seconds. It
// calls the kernel on ever larger halves to find out. It stops at a half on which the kernel has a
// fault, and gives the whole case if a half is refused. `execution.times` must be set, and the
// halves meet `execution.where`.
Shortened largest_in_time(const Kernel& kernel, WorkerPool& pool, const Case& c,
                          const Execution& execution, double seconds);

}  // namespace attncheck::inline properties
