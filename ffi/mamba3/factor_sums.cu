// Sums each head's gradients of B and C in one pass: over a group's heads for the factors, and over tokens for the
// biases.
#include "mamba3/chunk.cuh"

namespace jax_ssm::mamba3 {
namespace {

constexpr int kColumns = 32, kTokens = kRows / 8;  // of a warp, and of a lane

__host__ __device__ int column_blocks(const Extents& extents) {
  return ceil_div(extents.rank * extents.n, kWarps * kColumns);
}

// Grid: a block for each run of 64 tokens, group, factor and 128 of a token's `rank * n` columns.
// Warps: all alike and independent. A lane has eight columns of eight tokens, and loops over the heads.
// Shared memory: none.
template <typename T>
__global__ void __launch_bounds__(32 * kWarps, 4) mamba3_factor_sums(const __grid_constant__ Params params) {
  const Extents& extents = params.extents;
  const int width = extents.rank * extents.n, per_group = extents.heads / extents.groups;
  const int outer = blockIdx.x / column_blocks(extents), side = outer % 2;
  const int group = outer / 2 % extents.groups, run = outer / 2 / extents.groups;
  const int column = (blockIdx.x % column_blocks(extents) * kWarps + threadIdx.x / 32) * kColumns + octet_column(0);
  int tokens[kTokens] = {-1, -1, -1, -1, -1, -1, -1, -1};
  if (const Chunk chunk = Chunk::numbered(params.sequences, run); !chunk.unused() && column < width)
    chunk.find_tokens(lane_id() / 4, 8, tokens);

  const T* by_head = static_cast<const T*>(params.d_factors_by_head[side]) + column;
  const int64_t stride = int64_t{extents.heads} * extents.p_slices * width;
  float sums[kTokens][8] = {};
  for (int head = group * per_group; head < (group + 1) * per_group; ++head) {
    for (int p_slice = 0; p_slice < extents.p_slices; ++p_slice) {
      const T* first = by_head + (int64_t{head} * extents.p_slices + p_slice) * width;
      Vector<T, 8> octets[kTokens];
#pragma unroll
      for (int k = 0; k < kTokens; ++k)
        octets[k] = tokens[k] >= 0 ? Vector<T, 8>::load(first + tokens[k] * stride) : Vector<T, 8>{};
      float over_tokens[8] = {};
#pragma unroll
      for (int k = 0; k < kTokens; ++k) {
        float values[8];
        octets[k].to(values);
#pragma unroll
        for (int e = 0; e < 8; ++e) sums[k][e] += values[e], over_tokens[e] += values[e];
      }
      const float sum = column_sum(over_tokens);
      const int64_t row = (int64_t{run} * extents.p_slices + p_slice) * extents.heads + head;
      if (column < width) params.d_biases[side][row * width + column + lane_id() / 4] = sum;
    }
  }

#pragma unroll
  for (int k = 0; k < kTokens; ++k) {
    const int64_t row = (int64_t{tokens[k]} * extents.rank + column / extents.n) * extents.groups + group;
    T* target = static_cast<T*>(params.d_factors[side]) + row * extents.n + column % extents.n;
    if (tokens[k] >= 0) Vector<T, 8>::from(sums[k]).store(target);
  }
}

}  // namespace

void sum_factor_gradients(const Params& params, const Device& device) {
  const int64_t runs = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(kRows);
  const Grid grid = {runs * params.extents.groups * 2 * column_blocks(params.extents), 32 * kWarps};
  dispatch(params.dtype, [&]<typename T>(T) { launch(mamba3_factor_sums<T>, grid, device, params); });
}

}  // namespace jax_ssm::mamba3
