// Reductions over a team of threads: an aligned run of a warp's lanes, or the whole block.
#pragma once

#include "common/dtype.h"

namespace jax_ssm {

// Shared memory for reducing `kCount` values at once.
template <int kCount>
using TeamScratch = float[kCount][32];

// For kernels that may have static shared memory.
template <int kCount>
__device__ __forceinline__ TeamScratch<kCount>& static_scratch() {
  __shared__ TeamScratch<kCount> scratch;
  return scratch;
}

// Combines each of `values` over a team, in a fixed order, and leaves the results in all its threads. `size` is a power
// of two up to 32, or else the size of the block, a multiple of 32. The whole block must call it.
template <int kCount, typename Combine>
__device__ __forceinline__ void team_reduce(float (&values)[kCount], int size, TeamScratch<kCount>& of_warps,
                                            float identity, Combine combine) {
  const auto across_lanes = [&] {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      if (step >= size) continue;
#pragma unroll
      for (float& value : values) value = combine(value, __shfl_xor_sync(~0u, value, step));
    }
  };
  across_lanes();
  if (size <= 32) return;

  const int lane = threadIdx.x % 32;
  __syncthreads();  // an earlier call has been read
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane == 0) of_warps[i][threadIdx.x / 32] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = 32 * lane < size ? of_warps[i][lane] : identity;
  across_lanes();
}

template <int kCount>
__device__ __forceinline__ void team_sums(float (&values)[kCount], int size,
                                          TeamScratch<kCount>& scratch = static_scratch<kCount>()) {
  team_reduce(values, size, scratch, 0.f, [](float a, float b) { return a + b; });
}

__device__ __forceinline__ float team_sum(float value, int size, TeamScratch<1>& scratch = static_scratch<1>()) {
  float values[] = {value};
  team_sums(values, size, scratch);
  return values[0];
}

// Ignores NaN.
__device__ __forceinline__ float team_max(float value, int size, TeamScratch<1>& scratch = static_scratch<1>()) {
  float values[] = {value};
  team_reduce(values, size, scratch, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  return values[0];
}

}  // namespace jax_ssm
