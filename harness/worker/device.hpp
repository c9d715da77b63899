// Where a worker keeps a call's tensors: in the shared memory itself, or in a copy on the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "harness/worker/meter.hpp"
#include "kernels/host/executor.hpp"

namespace attncheck::inline harness {

// The kernel's fault, after which this process cannot use the device again. Any function of a
// device or of its meter may be the first to meet it. For a failure of their own they throw
// EnvironmentError.
struct DeviceFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Starts the launches of a graph. Returns the error of one that was refused.
using Replay = std::function<std::string()>;

class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::map<std::string, std::string> versions() const { return {}; }
  // Whether kernels can use the shared memory as it is.
  [[nodiscard]] virtual bool is_host() const = 0;
  [[nodiscard]] virtual void* stream() const { return nullptr; }
  // Picks `stream`, which fills, copies and new meters use too. A blocking one waits for the
  // default stream, so that work launched there is timed, or ends a capture. Otherwise that hides a
  // race.
  virtual void choose_stream(bool /*blocking*/) {}

  // Aligned to 256 bytes. With `exact`, an allocation of its own of just that size, so that a
  // sanitizer sees its ends. Throws std::bad_alloc.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes, bool exact) = 0;
  virtual void fill(std::byte* memory, uint8_t byte, size_t bytes) = 0;
  // In either direction.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  // Starts other work that takes some of the device away from the next launches.
  virtual void contend(uint64_t /*seed*/) {}
  // Waits for all work. Returns the error of a launch that was refused.
  virtual std::string synchronise() { return ""; }
  [[nodiscard]] virtual bool can_capture() const = 0;
  // Records what `launches` starts, and runs none of it. After an exception the device may still
  // be recording, so the worker must not be used again.
  virtual Replay capture(const std::function<void()>& launches) = 0;
  // Throws std::bad_alloc.
  virtual std::unique_ptr<Meter> meter(bool cpu_time) { return host_meter(cpu_time); }
};

// `record` belongs to the host executor on which the kernel runs, if it does.
using RecordLaunches = decltype(&host::attncheck_record_launches);
std::unique_ptr<Device> open_host(RecordLaunches record = nullptr);
// Null on a machine with no GPU. Throws EnvironmentError for a GPU that cannot be used.
std::unique_ptr<Device> open_cuda();

// Whether the driver has made a GPU's device file, and the user has not hidden it.
bool gpu_is_installed();

}  // namespace attncheck::inline harness
