#include "common/chain_flags.h"

#include "common/dtype.h"
#include "common/launch.cuh"

namespace jax_ssm {
namespace {

constexpr int kThreads = 256;

// Grid: a thread for each word.
// Warps: all alike.
// Shared memory: none.
__global__ void __launch_bounds__(kThreads) clear_chain_flags(const ChainFlags chain) {
  if (const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < chain.size) chain.words[i] = 0;
}

}  // namespace

void clear(const ChainFlags& chain, const Device& device) {
  if (chain) launch(clear_chain_flags, {ceil_div(chain.size, kThreads), kThreads}, device, chain);
}

}  // namespace jax_ssm
