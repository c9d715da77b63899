// A device's clock, and what can be seen of the memory that a kernel takes on it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

namespace attncheck::inline harness {

class Device;

class Meter {
 public:
  virtual ~Meter() = default;

  // Leaves nothing of earlier calls in the L2 cache.
  virtual void flush() {}
  // Notes when the stream gets here. It holds two marks for each repeat of a pass.
  virtual void mark() = 0;
  // Waits for the marks, gives the seconds within each pair, and forgets them.
  virtual std::vector<double> take_spans() = 0;
  // The most bytes that were allocated at once within `work`, which waits for the device.
  virtual double allocated_by(const std::function<void()>& work) = 0;
  // The bytes that the process holds between calls, the workspace among them. 0 where they cannot
  // be told from a driver's modules.
  virtual double in_use() { return 0; }
  // On the stream, within the device's memory.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
};

// With `cpu_time`, the time that other processes took is left out from within each pair of marks.
std::unique_ptr<Meter> host_meter(bool cpu_time);
std::unique_ptr<Meter> cuda_meter(Device& device);

}  // namespace attncheck::inline harness
