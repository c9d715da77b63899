// The constants of the stopwatch, which the workers for C and for Python share. docs/bench.md gives
// the method.
#pragma once

#include <cstddef>

namespace attncheck::inline harness {

// Times are in seconds.
struct TimingMethod {
  int least_repeats = 5;        // enough for a median and quartiles
  int most_repeats = 200;       // each holds two of the device's events
  int probes = 3;               // calls that show how to time the rest
  double long_probe = 0.5;      // after one this long, noise is nothing, and no other is made
  double idle_wait = 3e-5;      // more than waiting for an idle device takes
  double clock_error = 0.05;    // the share of a call that may seem to outlast its stream
  double slow_launch = 0.25;    // the share of a call above which the GPU would wait for the launch
  double flush_seconds = 4e-5;  // less than a flush takes the device
  int most_flushes = 50;        // they cover a launch of 2 ms
  size_t flushed_caches = 4;    // a flush reads this many times the L2 cache, to leave no line
  size_t least_flushed_bytes = 256 << 20;  // so that it lasts for flush_seconds
  double warm_up = 0.5;                    // as a share of the time of the repeats
  int warm_up_batches = 8;  // it looks at the clock this often for each set of repeats
  // The copy whose bandwidth is measured is larger than a cache.
  size_t host_copy_bytes = 64 << 20;
  size_t gpu_copy_bytes = 1 << 30;
};

inline constexpr TimingMethod kTiming;

}  // namespace attncheck::inline harness
