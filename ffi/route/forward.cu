// Chooses each token's experts, and sorts the choices by expert with a stable counting sort.
//
// Both kernels give a block the same run of tokens. The atomics work on integers, so their order changes no result.
#include "common/index.h"
#include "common/launch.cuh"
#include "common/ptx/pdl.cuh"
#include "route/choose.cuh"
#include "route/params.h"

namespace jax_ssm::route {
namespace {

constexpr int kWarps = 32, kThreads = 32 * kWarps;
static_assert(kMaxExperts < kThreads, "a thread for each bin");

struct TokenRange {
  int begin, end;

  __device__ __forceinline__ explicit TokenRange(const Params& params) {
    const int each = kWarps * ceil_div(params.tokens, kWarps * params.blocks);
    begin = min(static_cast<int>(blockIdx.x) * each, params.tokens);
    end = min(begin + each, params.tokens);
  }
};

__device__ __forceinline__ bool is_real(const Params& params, int token) { return !params.real || params.real[token]; }

// Writes `experts`, `weights` and `counts`, and in `places` how many of the block's choices come earlier in the bin.
//
// Warps: each routes one token of a round. A token chooses an expert at most once, so a bit for each warp says who
//   chose it.
// Shared memory: for each bin those bits and the tokens of earlier rounds, and each warp's keys.
__global__ void __launch_bounds__(kThreads) route_choose(const __grid_constant__ Params params) {
  const Rule& rule = params.rule;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own_bin = threadIdx.x, bins = rule.count + 1;
  uint32_t* choosers = reinterpret_cast<uint32_t*>(shared_memory());
  uint32_t* earlier = choosers + bins;
  uint32_t* keys = earlier + bins + warp * rule.count;
  ptx::pdl_launch_dependents();
  if (own_bin < bins) choosers[own_bin] = earlier[own_bin] = 0;

  const TokenRange range(params);
  for (int first = range.begin; first < range.end; first += kWarps) {
    const int token = first + warp, pair = token * rule.top_k + lane;
    const bool writes = token < range.end && lane < rule.top_k;
    int bin = rule.count;
    if (token < range.end) {
      const float* logits = params.logits + flat(token, rule.count, 0);
      const int expert = choose(rule, logits, keys);
      const float weight = weigh(rule, logits, expert);
      if (writes) params.experts[pair] = expert, params.weights[pair] = weight;
      if (is_real(params, token)) bin = expert;
    }
    __syncthreads();
    if (writes) atomicOr(choosers + bin, 1u << warp);
    __syncthreads();
    if (writes) {
      const int rank = earlier[bin] + __popc(choosers[bin] & ((1u << warp) - 1));
      params.places[pair] = bin < rule.count ? rank : rank * rule.top_k + lane;
    }
    __syncthreads();
    if (own_bin < bins) earlier[own_bin] += __popc(choosers[own_bin]), choosers[own_bin] = 0;
  }
  if (own_bin < bins) {
    params.counts[blockIdx.x * bins + own_bin] = earlier[own_bin] * (own_bin < rule.count ? 1 : rule.top_k);
  }
}

// Writes `sizes`, and adds to `places` the choices of lower bins and those of earlier blocks in the same bin.
//
// Warps: each sums some rows of `counts`. Then a thread has a bin, and last a choice.
// Shared memory: two sums for each bin.
__global__ void __launch_bounds__(kThreads) route_place(const __grid_constant__ Params params) {
  __shared__ int totals[kMaxExperts + 1], starts[kMaxExperts + 1], of_warps[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own_bin = threadIdx.x, bins = params.rule.count + 1;
  if (own_bin < bins) totals[own_bin] = starts[own_bin] = 0;
  __syncthreads();
  ptx::pdl_wait();

  for (int bin = lane; bin < bins && warp < params.blocks; bin += 32) {
    int total = 0, before = 0;
#pragma unroll 4
    for (int block = warp; block < params.blocks; block += kWarps) {
      const int count = params.counts[block * bins + bin];
      total += count;
      before += block < static_cast<int>(blockIdx.x) ? count : 0;
    }
    atomicAdd(totals + bin, total);
    atomicAdd(starts + bin, before);
  }
  __syncthreads();

  const int total = own_bin < bins ? totals[own_bin] : 0, through_own = warp_prefix_sum(total);
  if (blockIdx.x == 0 && own_bin < params.rule.count) params.sizes[own_bin] = total;
  if (lane == 31) of_warps[warp] = through_own;
  __syncthreads();
  const int lower_warps = __reduce_add_sync(~0u, lane < warp ? of_warps[lane] : 0);
  if (own_bin < bins) starts[own_bin] += lower_warps + through_own - total;
  __syncthreads();

  const TokenRange range(params);
  const int k = params.rule.top_k;
  for (int pair = range.begin * k + threadIdx.x; pair < range.end * k; pair += kThreads) {
    params.places[pair] += starts[is_real(params, pair / k) ? params.experts[pair] : params.rule.count];
  }
}

}  // namespace

void forward(const Params& params, const Device& device) {
  const int words = 2 * (params.rule.count + 1) + kWarps * params.rule.count;
  launch(route_choose, {params.blocks, kThreads, 4 * words}, device, params);
  launch(route_place, {.blocks = params.blocks, .threads = kThreads, .starts_early = device.hopper}, device, params);
}

}  // namespace jax_ssm::route
