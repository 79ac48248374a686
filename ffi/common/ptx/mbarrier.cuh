// A barrier in shared memory at which some threads arrive and others wait. It opens in numbered phases.
#pragma once

#include <cstdint>

#include "common/ptx/instructions.cuh"

namespace jax_ssm::ptx {

class MBarrier {
 public:
  // Each phase ends after `arrivals`. One thread calls this, and a barrier of the block follows.
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  // Arrives, and keeps the phase from ending until the copies of tma.cuh have brought `bytes` more. Hopper only.
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&state_)), "r"(bytes)
                 : "memory");
  }

  // Returns at once, and arrives when the copies that this thread has started have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  // Waits for the end of a phase, counted from 0, which is the current one or the one before it.
  __device__ __forceinline__ void wait(uint32_t phase) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }" ::"r"(
            shared_address(&state_)),
        "r"(phase % 2)
        : "memory");
#else  // older cards cannot suspend a thread at the barrier
    for (int ended;; __nanosleep(20)) {
      asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(shared_address(&state_)), "r"(phase % 2)
                   : "memory");
      if (ended) break;
    }
    __syncwarp();
#endif
  }

 private:
  uint64_t state_;
};

}  // namespace jax_ssm::ptx
