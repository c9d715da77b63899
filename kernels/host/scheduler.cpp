// Decides from the schedule seed which block, warp and lane runs next.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <span>

#include "kernels/host/executor.hpp"
#include "kernels/host/machine.hpp"

namespace attncheck::host {

constinit thread_local Machine* current_machine = nullptr;

namespace {

constinit thread_local Launches* recording = nullptr;

constexpr Stop kBarrier{.name = "a block barrier"};
constexpr Stop kEnd{.name = "the end of the kernel"};
constexpr size_t kStackBytes = 4 * Mapping::kGuardBytes;

// SplitMix64. With std::shuffle, a seed's meaning would depend on the standard library.
struct Random {
  uint64_t state;

  uint64_t below(uint64_t bound) {
    uint64_t x = state += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return (x ^ (x >> 31)) % bound;
  }
};

std::vector<int64_t> identity_order(int64_t size) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

void shuffle(std::span<int64_t> order, Random& random) {
  for (size_t n = order.size(); n > 1; --n) std::swap(order[n - 1], order[random.below(n)]);
}

// Lends a thread's own stack to its fibre. The tops are staggered across cache sets.
struct BorrowedStack {
  const Thread* thread;

  boost::context::stack_context allocate() const {
    const size_t stagger = static_cast<size_t>(thread->index % 64) * 17 * 256;
    boost::context::stack_context stack;
    stack.size = kStackBytes - stagger % (kStackBytes / 4);
    stack.sp = thread->stack->begin() + stack.size;
    return stack;
  }
  void deallocate(boost::context::stack_context& /*stack*/) const {}
};

// A fibre serves the same thread index in one block after another.
void start_fibres(Machine& machine) {
  while (std::ssize(machine.threads) < machine.shape.threads) {
    Thread thread{.index = static_cast<int>(machine.threads.size())};
    thread.stack = std::make_unique<Mapping>(kStackBytes);
    const auto serve = [&machine](boost::context::fiber&& from) -> boost::context::fiber {
      machine.suspended->context = std::move(from);
      for (;;) {
        machine.running->copies.clear();
        (*machine.body)();
        arrive(machine, kEnd);
      }
    };
    thread.context = {std::allocator_arg, BorrowedStack{&thread}, serve};
    machine.threads.push_back(std::move(thread));
  }
}

void record_error(Machine& machine, const std::string& what) {
  const auto [x, y, z] = machine.block;
  machine.failed = true;
  machine.error = what + " (block " + std::to_string(x) + ", " + std::to_string(y) + ", " +
                  std::to_string(z) + ")";
}

std::string disagreement(const Thread& one, const Thread& other) {
  return "thread " + std::to_string(one.index) + " reached " + one.stop->name + " but thread " +
         std::to_string(other.index) + " reached " + other.stop->name;
}

// Runs a warp up to its next block barrier or its end, with its lanes in rising or falling order.
void run_warp(Machine& machine, int warp, bool rising) {
  machine.lanes = std::min(kWarpSize, machine.shape.threads - warp * kWarpSize);
  machine.first_lane = nullptr;
  for (int i = 0; i < machine.lanes; ++i) {
    Thread& lane = machine.threads[warp * kWarpSize + (rising ? machine.lanes - 1 - i : i)];
    lane.next = std::exchange(machine.first_lane, &lane);
  }
  switch_to(machine, *machine.first_lane);
}

void run_block(Machine& machine, std::span<int64_t> warps, Random& random) {
  std::memset(machine.shared.begin(), 0xff, machine.shape.shared_bytes);  // NaN in every dtype
  const Thread& leader = machine.threads[0];
  do {
    shuffle(warps, random);
    for (const int64_t warp : warps) {
      run_warp(machine, static_cast<int>(warp), random.below(2) == 0);
      if (machine.failed) return;
    }
    for (const int64_t warp : warps) {
      const Thread& other = machine.threads[warp * kWarpSize];
      if (other.stop != leader.stop) {
        return record_error(machine, "divergent barrier: " + disagreement(leader, other));
      }
    }
  } while (leader.stop == &kBarrier);
}

[[noreturn]] void abandon_launch(Machine& machine) {
  switch_to(machine, machine.scheduler);
  std::abort();  // The scheduler unwinds this fibre and never resumes it.
}

}  // namespace

void fail(Machine& machine, const std::string& what) {
  record_error(machine, what + " in thread " + std::to_string(machine.running->index));
  abandon_launch(machine);
}

void fail_diverged_warp(Machine& machine) {
  const Thread* other = machine.first_lane;
  while (other->stop == machine.first_lane->stop) other = other->next;
  record_error(machine, "divergent warp: " + disagreement(*machine.first_lane, *other));
  abandon_launch(machine);
}

void attncheck_record_launches(Launches* launches) { recording = launches; }

const char* run_grid(const LaunchShape& shape, uint64_t schedule,
                     const std::function<void()>& body) {
  if (const char* limit = broken_limit(shape)) return limit;
  if (recording != nullptr) {
    recording->emplace_back([=] { return run_grid(shape, schedule, body); });
    return nullptr;
  }
  thread_local const auto owned = std::make_unique<Machine>();
  Machine& machine = *(current_machine = owned.get());
  machine.shape = shape;
  machine.body = &body;
  machine.running = &machine.scheduler;
  machine.failed = machine.diverged = false;
  start_fibres(machine);

  Random random{schedule};
  const Grid& grid = shape.grid;
  std::vector<int64_t> warps = identity_order((shape.threads + kWarpSize - 1) / kWarpSize);
  std::vector<int64_t> blocks = identity_order(grid.x * grid.y * grid.z);
  shuffle(blocks, random);
  for (const int64_t block : blocks) {
    machine.block = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    run_block(machine, warps, random);
    if (machine.failed) {
      machine.threads.clear();  // Their fibres stand in the middle of the kernel.
      return machine.error.c_str();
    }
  }
  return nullptr;
}

int thread_index() { return current_machine->running->index; }
Grid block_index() { return current_machine->block; }
void block_barrier() { arrive(*current_machine, kBarrier); }

}  // namespace attncheck::host
