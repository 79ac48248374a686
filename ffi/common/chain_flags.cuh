// Lets a warp wait for a state from a warp of an earlier block of the same launch. Long walks can then be cut into
// legs, which fill the card's last wave, at no cost in work. Blocks start in the order of their indices, so none waits
// for ever.
#pragma once

#include "common/chain_flags.h"

namespace jax_ssm {

// The whole warp calls this before it reads what was handed on.
__device__ __forceinline__ void wait_for_flag(const ChainFlags& chain, int64_t flag) {
  while (!static_cast<const volatile int*>(chain.ready)[flag]) __nanosleep(100);
  __threadfence();
}

// The whole warp calls this once it has written what the next leg starts from.
__device__ __forceinline__ void signal_flag(const ChainFlags& chain, int64_t flag) {
  __threadfence();
  __syncwarp();
  if (threadIdx.x % 32 == 0) static_cast<volatile int*>(chain.ready)[flag] = 1;
}

}  // namespace jax_ssm
