// The shared memory of one call: every tensor between guard bands, with poison wherever a kernel
// has no business to read.
#pragma once

#include <memory>

#include "fixtures/placement.hpp"
#include "harness/kernel.hpp"
#include "harness/outputs.hpp"
#include "harness/shared_file.hpp"

namespace attncheck::inline harness {

inline constexpr uint8_t kNanFill = 0xff;   // a NaN in every dtype
inline constexpr uint8_t kHugeFill = 0x7b;  // 61280 in fp16, 1.3e36 in bf16 and fp32

struct Call {
  Case c;
  const Arrays* inputs;
  uint64_t schedule = 0;
  bool contend = false;  // other work runs on the GPU at the same time
  uint8_t fill = kNanFill;
  bool sanitized = false;  // one exact allocation for each tensor, and no poison
  bool dry = false;        // the worker only says what the call would compile, and launches nothing
  // With storage=same: "capture" records the call and runs nothing, and "replay" runs what was last
  // recorded on this call's tensors, which must lie where those did.
  const char* graph = "";
  // Where set, it gives the rows of each input as they are stored, in place of `inputs`.
  std::function<RowReader(const Operand&)> stored;
};

class Arena {
 public:
  Arena(const Call& call, const Kernel& kernel, int threads);

  [[nodiscard]] const Fd& file() const { return shared_->file; }
  [[nodiscard]] const std::string& line() const { return line_; }
  // The message that asks a worker to run the call.
  [[nodiscard]] const std::string& request() const { return request_; }
  // Reads the outputs and, once, looks for writes to anything else.
  Outputs collect(std::vector<Finding>& findings);

  // For a call too large to collect: an output's rows as they are stored, which last until
  // `inspect` looks for writes to anything else. If it found none, `reset` readies the same call.
  [[nodiscard]] RowReader output(const Operand& operand) const;
  void inspect(std::vector<Finding>& findings);
  void reset();

 private:
  struct Slot {
    const Operand* operand;
    const Operand* result;  // what the kernel writes here: itself, an update in place, or null
    Placement placement;
    int64_t start;                // of its storage, in bytes
    std::vector<Extent> extents;  // in bytes, guard bands included
    bool solid = false;           // there is no gap between its elements
    bool view = false;            // it lies in another slot's memory, and has no extents
  };

  [[nodiscard]] std::byte* storage(const Slot& slot) const {
    return shared_->memory.data() + slot.start;
  }
  [[nodiscard]] RowReader rows(const Slot& slot) const;
  [[nodiscard]] static std::vector<Extent> surroundings(const Slot& slot);
  [[nodiscard]] std::vector<std::array<int64_t, 2>> extents() const;
  [[nodiscard]] std::string write_request() const;
  void store(const Slot& slot) const;
  void check_input(const Slot& slot, std::vector<Finding>& findings) const;
  void check_surroundings(const Slot& slot, std::vector<Finding>& findings) const;

  Call call_;
  const Kernel& kernel_;
  int threads_;
  std::vector<Slot> slots_;
  int64_t bytes_ = 0;
  std::shared_ptr<const SharedFile> shared_;
  // Written beforehand, so that no worker waits for them.
  std::string line_;
  std::string request_;
};

// The rows of a tensor in memory, which must outlive the reader.
RowReader rows_in(const Placement& p, const std::byte* storage);

// An input that a kernel has written to. `appended`: it is a cache, whose new tokens were left out.
Finding changed_input(const std::string& name, const std::string& axes, const Index& shape,
                      const Mismatch& change, bool appended);

// The bytes of this machine's memory that checking a case takes.
double memory_needed(const Case& c);
double memory_available();

}  // namespace attncheck::inline harness
