// Lets a block wait for a state from an earlier block of the same launch. Long walks can then be cut into legs, which
// fill the card's last wave, at no cost in work. Blocks start in the order of their indices, so none waits for ever.
#pragma once

#include "common/relay.h"

namespace jax_ssm {

// The whole block calls this before it reads what was handed on.
__device__ __forceinline__ void await(const Relay& relay, int64_t leg) {
  if (threadIdx.x == 0) {
    while (!static_cast<const volatile int*>(relay.ready)[leg]) __nanosleep(100);
    __threadfence();
  }
  __syncthreads();
}

// The whole block calls this once it has written what that leg starts from.
__device__ __forceinline__ void hand_on(const Relay& relay, int64_t leg) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    static_cast<volatile int*>(relay.ready)[leg] = 1;
  }
}

}  // namespace jax_ssm
