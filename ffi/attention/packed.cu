// Prepares a packed call: it counts the long requests' tiles of queries, and gives zeros to the tokens of no request.
//
// Grid: one block for each multiprocessor. The first also counts.
//
// Warps: eight, all alike. Shared memory holds only each warp's part of the running count.
#include "attention/rows.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

struct PackedParams {
  Params p;
  int tile_queries;
};

__device__ __forceinline__ void count_tiles(const Params& p, int tile_queries) {
  __shared__ int of_warps[kWarps];
  const int warp = threadIdx.x / 32;
  int before = 0;
  for (uint32_t row = threadIdx.x; row - threadIdx.x < p.rows; row += kThreads) {
    int end = warp_prefix_sum(row < p.rows ? ceil_div(Span(p, row).queries(p), tile_queries) : 0);
    if (threadIdx.x % 32 == 31) of_warps[warp] = end;
    __syncthreads();
    end += before;
    for (int other = 0; other < kWarps; ++other) before += of_warps[other], end += other < warp ? of_warps[other] : 0;
    if (row < p.rows) p.packing.tile_ends[row] = end;
    __syncthreads();
  }
}

__device__ __forceinline__ void clear_output(const Params& p, Range tokens) {
  const int64_t words = int64_t{p.heads()} * p.head_size * size_of(p.out_dtype) / sizeof(uint64_t);  // of a token
  for (int64_t i = tokens.low * words + blockIdx.x * kThreads + threadIdx.x; i < tokens.high * words;
       i += gridDim.x * kThreads) {
    static_cast<uint64_t*>(p.out)[i] = 0;
  }
}

__global__ void __launch_bounds__(kThreads) attention_prepare_packed(const __grid_constant__ PackedParams params) {
  const Params& p = params.p;
  const Range requests = {Span::offset(p, 0), Span::offset(p, p.rows)};
  if (blockIdx.x == 0 && p.packing.tile_ends) count_tiles(p, params.tile_queries);
  clear_output(p, {0, requests.low});
  clear_output(p, {requests.high, p.packing.tokens});
}

}  // namespace

void prepare_packed(const Params& p, int tile_queries, const Device& device) {
  launch(attention_prepare_packed, {device.multiprocessors, kThreads}, device, PackedParams{p, tile_queries});
}

}  // namespace jax_ssm::attention
