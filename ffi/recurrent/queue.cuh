// Orders work of uneven lengths with the long items first, so that the last blocks of a launch are short.
#pragma once

#include "common/math.cuh"

namespace jax_ssm {

// A block's counting sort by the logarithm of the length, so the order within a rank varies. `each(f)` calls
// f(item, length) for this thread's items. Returns how many the block has.
template <typename Item, typename Each>
__device__ int queue_longest_first(Item* queue, Each each) {
  constexpr int kRanks = 32;
  __shared__ int places[kRanks];
  const auto take_place = [&](int length) { return atomicAdd(places + __clz(length | 1), 1); };

  if (threadIdx.x < kRanks) places[threadIdx.x] = 0;
  __syncthreads();
  each([&](Item, int length) { take_place(length); });
  __syncthreads();
  if (threadIdx.x < kRanks) places[threadIdx.x] = warp_prefix_sum(places[threadIdx.x]) - places[threadIdx.x];
  __syncthreads();
  each([&](Item item, int length) { queue[take_place(length)] = item; });
  __syncthreads();
  return places[kRanks - 1];
}

}  // namespace jax_ssm
