// Lets a warp wait for a state from a warp of an earlier block of the same launch. Long walks can then be cut into
// legs, which fill the card's last wave, at no cost in work. Blocks start in the order of their indices, so none waits
// for ever.
#pragma once

#include "common/relay.h"

namespace jax_ssm {

// The whole warp calls this before it reads what was handed on.
__device__ __forceinline__ void await(const Relay& relay, int64_t flag) {
  while (!static_cast<const volatile int*>(relay.ready)[flag]) __nanosleep(100);
  __threadfence();
}

// The whole warp calls this once it has written what the next leg starts from.
__device__ __forceinline__ void hand_on(const Relay& relay, int64_t flag) {
  __threadfence();
  __syncwarp();
  if (threadIdx.x % 32 == 0) static_cast<volatile int*>(relay.ready)[flag] = 1;
}

}  // namespace jax_ssm
