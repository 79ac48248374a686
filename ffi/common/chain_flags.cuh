// Chained blocks: a sequence is split across blocks of one launch, and each waits for the state that the one before it
// leaves in global memory. Nothing is computed twice, and the shorter blocks fill the card's last wave.
//
// CUDA may start blocks in any order, so blocks that wait could fill the card before the ones that they wait for have
// started. A chained block therefore takes its index from a counter, and waits only for lower indices. Those belong to
// blocks that are already running, as in Merrill and Garland's scan with decoupled look-back.
#pragma once

#include <cuda/atomic>

#include "common/chain_flags.h"

namespace jax_ssm {

using DeviceAtomic = cuda::atomic_ref<int, cuda::thread_scope_device>;

// Returns the number of blocks that have called it before this one, and leaves that in `shared`, a word of shared
// memory. The whole block calls it, once.
__device__ __forceinline__ uint32_t take_block_index(const ChainFlags& chain, uint32_t& shared) {
  if (threadIdx.x == 0) {
    // A card deals its first blocks in rounds, one to each multiprocessor. Letting earlier rounds go first spreads the
    // blocks that can start at once over all of them. It only saves time, so the wait is bounded.
    constexpr int kMostPolls = 16;
    const DeviceAtomic counter(chain.words[0]);
    const int earlier = chain.round ? blockIdx.x - blockIdx.x % chain.round : 0;
    for (int i = 0; i < kMostPolls && earlier && counter.load(cuda::memory_order_relaxed) < earlier; ++i)
      __nanosleep(100);
    shared = counter.fetch_add(1, cuda::memory_order_relaxed);
  }
  __syncthreads();
  return shared;
}

// The whole warp calls this before it reads what the earlier block wrote.
__device__ __forceinline__ void wait_for_flag(const ChainFlags& chain, int64_t flag) {
  // An acquiring load would empty the multiprocessor's L1 cache at every poll.
  while (!DeviceAtomic(chain.words[1 + flag]).load(cuda::memory_order_relaxed)) __nanosleep(100);
  cuda::atomic_thread_fence(cuda::memory_order_acquire, cuda::thread_scope_device);
}

// The whole warp calls this once it has written what the next block starts from.
__device__ __forceinline__ void signal_flag(const ChainFlags& chain, int64_t flag) {
  __syncwarp();  // orders every lane's writes before the release
  if (threadIdx.x % 32 == 0) DeviceAtomic(chain.words[1 + flag]).store(1, cuda::memory_order_release);
}

}  // namespace jax_ssm
