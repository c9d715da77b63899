// The host executor's state, and how one fibre hands the CPU to the next.
#pragma once

#include <boost/context/fiber.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kernels/device/types.hpp"
#include "kernels/host/mapping.hpp"

namespace attncheck::host {

// An instruction that a warp executes as one. The lanes post their operands to the Exchange, and
// the last to arrive executes it for all.
struct Exchange {
  alignas(64) uint32_t a[4][kWarpSize];
  alignas(64) uint32_t b[2][kWarpSize];
  const void* row[kWarpSize];
  float value[kWarpSize];
  int mask[kWarpSize];
  void* result[kWarpSize];
};

// Where a thread waits for others. Each kind is one object, compared by address.
struct Stop {
  const char* name;
  void (*execute)(const Exchange&);  // NULL where the whole block meets
};

struct AsyncCopy {
  void* shared;
  const void* global;
  int bytes;
  int64_t group;
};

struct Thread {
  int index = 0;
  Thread* next = nullptr;  // the lane that runs after this one; NULL for the warp's last
  const Stop* stop = nullptr;
  std::vector<AsyncCopy> copies;  // issued and not delivered, oldest first
  int64_t committed_groups = 0;
  std::unique_ptr<Mapping> stack;
  boost::context::fiber context;  // empty while it runs
};

struct Machine {
  Exchange exchange{};  // One is enough: a warp keeps the CPU until its next block barrier.
  Thread* running = nullptr;
  Thread* suspended = nullptr;  // who handed over to `running`
  Thread* first_lane = nullptr;
  int lanes = 0;  // in the running warp
  bool diverged = false;
  bool failed = false;

  LaunchShape shape;
  Grid block;
  const std::function<void()>* body = nullptr;

  std::string error;
  Mapping shared{2 * Mapping::kGuardBytes};
  Thread scheduler;
  std::vector<Thread> threads;  // Kept between blocks and launches, fibres included.
};

// The calling CPU thread's machine, once it has launched.
extern constinit thread_local Machine* current_machine;

// Ends the launch with an error that names the running thread.
[[noreturn]] void fail(Machine& machine, const std::string& what);
[[noreturn]] void fail_diverged_warp(Machine& machine);

// Forced inline, because each return after a switch of stacks is a mispredicted branch.
[[gnu::always_inline]] inline void switch_to(Machine& machine, Thread& thread) {
  machine.suspended = std::exchange(machine.running, &thread);
  boost::context::fiber from = std::move(thread.context).resume();
  machine.suspended->context.swap(from);
}

// Returns once the whole warp, or for a barrier the whole block, has reached `stop`.
[[gnu::always_inline]] inline void arrive(Machine& machine, const Stop& stop) {
  Thread& self = *machine.running;
  self.stop = &stop;
  machine.diverged |= machine.first_lane->stop != &stop;
  Thread* next = self.next;
  if (next == nullptr) {
    if (machine.diverged) fail_diverged_warp(machine);
    next = &machine.scheduler;
    if (stop.execute != nullptr) {
      if (machine.lanes != kWarpSize) fail(machine, std::string(stop.name) + " in a partial warp");
      stop.execute(machine.exchange);
      next = machine.first_lane;
    }
  }
  switch_to(machine, *next);
}

}  // namespace attncheck::host
