// How the warps of a Hopper block wait for each other and for the copy engine.
#pragma once

#include "kernels/device/primitives.hpp"

namespace attncheck::hopper {

inline constexpr int kGroupWarps = 4;  // of a warpgroup
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;

// From lane 0, which tells the compiler that all lanes agree.
ATTNCHECK_DEVICE int uniform(int x) { return __shfl_sync(0xffffffffU, x, 0); }

// Each is called by a whole warpgroup, with the registers that each of its threads is to have.
template <int Registers>
ATTNCHECK_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
ATTNCHECK_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Shows this thread's writes to shared memory to the copy engine.
ATTNCHECK_DEVICE void fence_for_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, are in.
struct Barrier {
  uint64_t state;

  ATTNCHECK_DEVICE void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  ATTNCHECK_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  ATTNCHECK_DEVICE void arrive_for_warp() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "n"(kWarpSize)
                 : "memory");
  }

  ATTNCHECK_DEVICE void arrive_and_expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // For the end of a phase of this parity. The phase before the first counts as odd, and as ended.
  ATTNCHECK_DEVICE void wait(int parity) {
    uint32_t ended = 0;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    } while (ended == 0);
  }
};

// Guards slots that one thread fills, and every reading warp then reads, in the same order.
template <int Slots>
struct Ring {
  Barrier full[Slots];
  Barrier empty[Slots];

  // A thread's place in that order.
  struct Cursor {
    int slot = 0;
    int lap = 0;  // modulo 2

    ATTNCHECK_DEVICE int advance() {
      const int passed = slot;
      if (++slot == Slots) {
        slot = 0;
        lap ^= 1;
      }
      return passed;
    }
  };

  // By one thread, before a block barrier.
  ATTNCHECK_DEVICE void start(int reading_warps) {
    for (int slot = 0; slot < Slots; ++slot) {
      full[slot].start(1);
      empty[slot].start(reading_warps * kWarpSize);
    }
    fence_for_copies();
  }

  ATTNCHECK_DEVICE int next_empty(Cursor& cursor) {
    empty[cursor.slot].wait(cursor.lap ^ 1);
    return cursor.advance();
  }

  ATTNCHECK_DEVICE void wait_until_full(const Cursor& cursor) {
    full[cursor.slot].wait(cursor.lap);
  }

  ATTNCHECK_DEVICE int next_full(Cursor& cursor) {
    wait_until_full(cursor);
    return cursor.advance();
  }

  // By a whole warp, once its products have read the slot.
  ATTNCHECK_DEVICE void release(int slot) {
    __syncwarp();
    if (lane_index() == 0) empty[slot].arrive_for_warp();
  }

  // By each lane that has read the slot itself. Racecheck does not let lane 0 speak for those.
  ATTNCHECK_DEVICE void release_own(int slot) { empty[slot].arrive(); }
};

}  // namespace attncheck::hopper
