// Summarises the ranges of each 64 tokens, so that the other kernels can tell in one load which tiles they may skip and
// which need no mask.
//
// Grid: a warp for each summary, those of the queries first.
// Warps: all alike. A lane reads two tokens.
// Shared memory: none.
#include "common/launch.cuh"
#include "flash_attention/ranges.cuh"

namespace jax_ssm::flash_attention {
namespace {

constexpr int kWarps = 4;

struct SummaryParams {
  Inputs in;
  int* job_counters;
  int count;
};

__host__ __device__ int64_t count_summaries(const Inputs& in, const Side& side) {
  return int64_t{in.rows} * side.summaries_per_row();
}

__global__ void __launch_bounds__(32 * kWarps) flash_attention_summarize(const SummaryParams p) {
  if (blockIdx.x == 0 && static_cast<int>(threadIdx.x) < p.count) p.job_counters[threadIdx.x] = 0;
  int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const bool of_keys = index >= count_summaries(p.in, p.in.queries);
  if (of_keys) index -= count_summaries(p.in, p.in.queries);
  const Side side = of_keys ? p.in.keys : p.in.queries, other = of_keys ? p.in.queries : p.in.keys;
  if (index >= count_summaries(p.in, side)) return;

  const int row = index / side.summaries_per_row(), first = index % side.summaries_per_row() * kSummaryTokens;
  Range any = {INT_MAX, 0}, all = {0, INT_MAX};
  uint64_t real = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Range range = range_of(side, other, row, first + 32 * half + threadIdx.x % 32);
    if (!range.empty()) any = {min(any.low, range.low), max(any.high, range.high)};
    if (range.low >= 0) all = all & range;
    real |= uint64_t{__ballot_sync(~0u, range.low >= 0)} << 32 * half;
  }
  any = {__reduce_min_sync(~0u, any.low), __reduce_max_sync(~0u, any.high)};
  all = {__reduce_max_sync(~0u, all.low), __reduce_min_sync(~0u, all.high)};
  if (threadIdx.x % 32 == 0) side.summaries[index] = {any, all, real};
}

}  // namespace

void summarize(const Inputs& in, int* job_counters, int count, const Device& device) {
  const int64_t warps = count_summaries(in, in.queries) + count_summaries(in, in.keys);
  launch(flash_attention_summarize, {ceil_div(warps, kWarps), 32 * kWarps}, device,
         SummaryParams{in, job_counters, count});
}

}  // namespace jax_ssm::flash_attention
