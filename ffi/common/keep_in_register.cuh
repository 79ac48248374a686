// Values that stay in registers. Near its limit of registers the compiler rebuilds an address from the thread's index
// wherever it is used, which in a loop can cost more than the loop's own work. It cannot rebuild a shuffle's result.
#pragma once

#include "common/ptx/instructions.cuh"

namespace jax_ssm {

// The whole warp calls these.
__device__ __forceinline__ int keep_in_register(int x) { return __shfl_xor_sync(~0u, x, 0); }

// `pointer` is to shared memory, and the same across the warp.
__device__ __forceinline__ char* keep_in_register(char* pointer) {
  return ptx::shared_pointer(__shfl_sync(~0u, ptx::shared_address(pointer), 0));
}

}  // namespace jax_ssm
