// The runner's side of a worker: the process in which a kernel runs, so that it can crash or hang.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "fixtures/case.hpp"
#include "harness/process.hpp"

namespace attncheck::inline harness {

// A refusal or an exception, as the worker describes it. properties/refusal.hpp judges it.
struct Raised {
  std::string message;
  std::string traceback;
  bool stated = false;      // by `supports`, `Unsupported` or a declared pattern
  bool check = false;       // by an `assert` or `raise` of the kernel, or of the operator it wraps
  bool of_values = false;   // that check tests a tensor for NaNs or infinities
  bool tile_limit = false;  // Triton cannot make a tile of that size
  bool absent = false;      // it may mean that there is no backward pass
};

struct Reply {
  // As the worker says it: ok, unsupported, out_of_memory, exception, error or fault. Or crash, or
  // hang, when it says nothing.
  std::string status;
  std::string message;
  std::string json;              // the whole reply
  std::string output;            // what the kernel printed
  double seconds = 0;            // until it came, after any compiling
  std::optional<Raised> raised;  // beside the status ok, it comes from the backward pass
};

// The case lines that a worker has run, the newest first.
struct History {
  std::string line;
  std::shared_ptr<History> earlier;

  ~History();
};

class Worker {
 public:
  // Waits for its declaration. Throws UsageError and EnvironmentError as the worker asks.
  explicit Worker(const std::vector<std::string>& command);

  [[nodiscard]] const std::string& declaration() const { return declaration_; }
  Reply call(const std::string& line, const std::string& request, const Fd& memory, double seconds);
  // False after a crash, a fault or a hang.
  [[nodiscard]] bool usable() const { return usable_; }
  [[nodiscard]] const std::shared_ptr<History>& history() const { return history_; }
  Process& process() { return process_; }

  std::optional<Case> smallest_taken;  // of the ordinary calls that it ran, without their gradients

 private:
  Process process_;
  std::string declaration_;
  int64_t kills_at_start_;
  bool usable_ = true;
  std::shared_ptr<History> history_;
};

// Keeps workers between cases, and replaces those that broke.
class WorkerPool {
 public:
  WorkerPool(std::vector<std::string> command, int size)
      : command_(std::move(command)), free_slots_(size) {}

  // Waits for a worker, which returns to the pool with the last copy of the pointer.
  std::shared_ptr<Worker> lease();
  // Takes over the idle workers of another pool of the same kernel.
  void adopt(WorkerPool& other);

  struct Closed {};
  // From now on `lease` throws Closed, also where it is waiting.
  void close();

 private:
  void give_back(std::unique_ptr<Worker> worker);

  std::vector<std::string> command_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<Worker>> idle_;
  int free_slots_;
  bool closed_ = false;
};

}  // namespace attncheck::inline harness
