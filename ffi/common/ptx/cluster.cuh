// A cluster is neighbouring blocks that run at the same time and reach each other's shared memory. Hopper has them.
#pragma once

#include "common/ptx/wgmma.cuh"

namespace jax_ssm::ptx {

constexpr bool kHasClusters = kHasWarpgroups;

// The halves of a barrier of all the cluster's threads. What a thread wrote before it arrived shows after the wait.
__device__ __forceinline__ void cluster_arrive() {
  if constexpr (kHasClusters) asm volatile("barrier.cluster.arrive;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() {
  if constexpr (kHasClusters) asm volatile("barrier.cluster.wait;" ::: "memory");
}

// An arrival that says only that the block has started.
__device__ __forceinline__ void cluster_announce() {
  if constexpr (kHasClusters) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`, which must have started.
template <typename T>
__device__ __forceinline__ T* in_block(T* shared, int rank) {
  if constexpr (kHasClusters) asm("mapa.u64 %0, %1, %2;" : "=l"(shared) : "l"(shared), "r"(rank));
  return shared;
}

}  // namespace jax_ssm::ptx
