// Values that the compiler knows to be the same across a warp. It keeps them in uniform registers, and a branch or a
// loop on one does not diverge. The whole warp calls these.
#pragma once

#include "common/dtype.h"

namespace jax_ssm {

// `x` must be the same in all lanes.
template <typename T>
__device__ __forceinline__ T uniform(T x) {
  return __shfl_sync(~0u, x, 0);
}

// The warp's index in the block.
__device__ __forceinline__ int warp_id() { return uniform(threadIdx.x / 32); }

}  // namespace jax_ssm
