// A block's passes over one row of logits, and its reductions of integers. The whole block must call each function.
#pragma once

#include <climits>
#include <cstdint>

#include "common/math.cuh"

namespace jax_ssm::sample {

constexpr int kThreads = 1024;  // it decides which token a seed gives, and equals GROUPS in the XLA implementation

// Calls `use(load(id), id)` for `kCount` of this thread's ids, from `done` on. Unless `kWhole`, some may be past
// `size`.
template <int kCount, bool kWhole, typename Load, typename Use>
__device__ __forceinline__ void for_batch(int done, int size, Load load, Use use) {
  const int first = done + threadIdx.x;
  decltype(load(0)) loaded[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    loaded[i] = load(kWhole ? int64_t{first} + i * kThreads : min(first + i * kThreads, size - 1));
  }
  __syncwarp();  // or the compiler moves each load to its use, where it is waited for alone
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (kWhole || first + i * kThreads < size) use(loaded[i], first + i * kThreads);
  }
}

// The same for all this thread's ids below `size`, in rising order.
template <int kInFlight, typename Load, typename Use>
__device__ __forceinline__ void for_own_ids(int size, Load load, Use use) {
  constexpr int kAtEnd = 4;
  int done = 0;
#pragma unroll 1
  for (; done + kInFlight * kThreads <= size; done += kInFlight * kThreads) {
    for_batch<kInFlight, true>(done, size, load, use);
  }
#pragma unroll 1
  for (; done < size; done += kAtEnd * kThreads) for_batch<kAtEnd, false>(done, size, load, use);
}

// An integer in the order of the floats, in which -0 equals 0, and NaN lies beyond the infinities.
__device__ __forceinline__ uint32_t key_of(float x) {
  const int bits = __float_as_int(__fadd_rn(x, 0.f));
  return bits ^ (bits >> 31 | INT_MIN);
}

__device__ __forceinline__ float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & INT_MAX : ~key); }

// Gives lane w of every warp the `value` of warp w's last lane.
__device__ __forceinline__ uint32_t gather_warps(uint32_t value) {
  __shared__ uint32_t of_warps[kThreads / 32];
  __syncthreads();  // an earlier call has been read
  if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return of_warps[threadIdx.x % 32];
}

__device__ __forceinline__ uint32_t block_max(uint32_t value) {
  return __reduce_max_sync(~0u, gather_warps(__reduce_max_sync(~0u, value)));
}

struct PrefixSum {
  uint32_t before, total;  // over the threads before this one, and over all
};

__device__ __forceinline__ PrefixSum block_prefix_sum(uint32_t value) {
  const uint32_t within = warp_prefix_sum(value), of_warp = gather_warps(within);
  const uint32_t earlier = __reduce_add_sync(~0u, threadIdx.x % 32 < threadIdx.x / 32 ? of_warp : 0u);
  return {earlier + within - value, __reduce_add_sync(~0u, of_warp)};
}

// The highest key that has been offered, and the lowest id that has it.
struct Best {
  uint32_t key = 0;
  int id = INT_MAX;

  // A thread offers its ids in rising order. A key of 0 is never taken.
  __device__ __forceinline__ void offer(uint32_t other, int its_id) {
    if (other > key) key = other, id = its_id;
  }

  __device__ __forceinline__ Best of_block() const {
    const uint32_t highest = block_max(key);
    return {highest, static_cast<int>(~block_max(key == highest ? ~id : 0))};
  }
};

// The ends of a set of logits.
struct Range {
  uint32_t lowest = UINT32_MAX;  // key
  Best best;

  __device__ __forceinline__ void add(float x, int id) {
    lowest = min(lowest, key_of(x));
    best.offer(key_of(x), id);
  }

  __device__ __forceinline__ Range of_block() const { return {~block_max(~lowest), best.of_block()}; }
};

struct Row : Range {
  const float* logits;
  int size;

  // Calls `use(logit, id)` for this thread's tokens.
  template <typename Use>
  __device__ __forceinline__ void for_each(Use use) const {
    for_own_ids<16>(size, [&](int64_t id) { return logits[id]; }, use);
  }

  __device__ __forceinline__ bool is_finite() const {
    return lowest > key_of(-INFINITY) && best.key < key_of(INFINITY);
  }

  // A token's probability at a temperature of 1 / `coldness`, relative to the likeliest token's.
  __device__ __forceinline__ float weight(float x, float coldness) const {
    return ptx::exp2((x - value_of(best.key)) * (kLog2E * coldness));
  }
};

}  // namespace jax_ssm::sample
