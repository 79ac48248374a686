// Reductions over a thread group: an aligned run of a warp's lanes, or the whole block.
#pragma once

#include "common/dtype.h"

namespace jax_ssm {

// Shared memory for reducing `kCount` values at once.
template <int kCount>
using ThreadGroupScratch = float[kCount][32];

// For kernels that may have static shared memory.
template <int kCount>
__device__ __forceinline__ ThreadGroupScratch<kCount>& static_scratch() {
  __shared__ ThreadGroupScratch<kCount> scratch;
  return scratch;
}

// Combines each of `values` over a thread group, in a fixed order, and leaves the results in all its threads. `size` is
// a power of two up to 32, or else the size of the block, a multiple of 32. The whole block must call it.
template <int kCount, typename Combine>
__device__ __forceinline__ void thread_group_reduce(float (&values)[kCount], int size,
                                                    ThreadGroupScratch<kCount>& of_warps, float identity,
                                                    Combine combine) {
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
__device__ __forceinline__ void thread_group_sums(float (&values)[kCount], int size,
                                                  ThreadGroupScratch<kCount>& scratch = static_scratch<kCount>()) {
  thread_group_reduce(values, size, scratch, 0.f, [](float a, float b) { return a + b; });
}

__device__ __forceinline__ float thread_group_sum(float value, int size,
                                                  ThreadGroupScratch<1>& scratch = static_scratch<1>()) {
  float values[] = {value};
  thread_group_sums(values, size, scratch);
  return values[0];
}

// Ignores NaN.
__device__ __forceinline__ float thread_group_max(float value, int size,
                                                  ThreadGroupScratch<1>& scratch = static_scratch<1>()) {
  float values[] = {value};
  thread_group_reduce(values, size, scratch, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  return values[0];
}

}  // namespace jax_ssm
