// The device's side of upcoming.h.
#pragma once

#include "common/ptx/prefetch.cuh"
#include "common/upcoming.h"

namespace jax_ssm {

// Starts to bring this warp's share into L2. Memory would otherwise be idle from now until the next kernel has started.
__device__ __forceinline__ void prefetch_share(const Upcoming& upcoming) {
  if (upcoming.bytes == 0 || threadIdx.x % 32) return;
  const uint32_t warps = blockDim.x / 32, share = (upcoming.bytes / (gridDim.x * warps) | 127) + 1;
  const int begin = (blockIdx.x * warps + threadIdx.x / 32) * share;
  if (begin < upcoming.bytes)
    ptx::prefetch_bulk(upcoming.data + begin, min(static_cast<int>(share), upcoming.bytes - begin));
}

}  // namespace jax_ssm
