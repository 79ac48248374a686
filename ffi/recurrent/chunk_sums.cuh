// Sums over a chunk's rows and columns, from which the gradients of its decays are made.
#pragma once

#include "common/math.cuh"
#include "common/mma/mma.cuh"

namespace jax_ssm {

// For this warp's 16 rows of two tiles or their transposes, the product of each row of one with the same row of the
// other. That of row fragment_row(i) is the sum of element i over the row's four lanes.
template <Layout kLayout, typename T>
__device__ __forceinline__ float2 row_products(const Tile<T>& a, const Tile<T>& b) {
  Fragment<float> all = {};
#pragma unroll
  for (int k = 0; k < kTile; k += 16)
    mma(all, load_fragment<kLayout>(a, warp_tile_row(), k), load_fragment<kLayout>(b, warp_tile_row(), k));
  const int offset = fragment_row(0) - fragment_column(0);
  const auto pick = [&](float2 pair) { return offset == 0 ? pair.x : offset == 1 ? pair.y : 0.f; };
  return {pick(all.pairs[0][0]), pick(all.pairs[1][1])};
}

// The tensor cores would double the error in float32.
template <Layout kLayout>
__device__ __forceinline__ float2 row_products(const Tile<float>& a, const Tile<float>& b) {
  float sums[2] = {};
#pragma unroll 1
  for (int k = 0; k < kTile; k += 16) {
    const Fragment<float> x = load_fragment<kLayout>(a, warp_tile_row(), k),
                          y = load_fragment<kLayout>(b, warp_tile_row(), k);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto dot = [&](int j) { return x.pairs[j][i].x * y.pairs[j][i].x + x.pairs[j][i].y * y.pairs[j][i].y; };
      sums[i] += dot(0) + dot(1);
    }
  }
  return {sums[0], sums[1]};
}

// Sums each of a warp tile's columns over the warp, given each lane's sums over its own two rows. At each step a lane
// hands half of its columns to another, and lane l ends with columns fragment_column(l / 4) and the next.
__device__ __forceinline__ float2 column_sums(float2 (&sums)[8]) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane_id() & 4 * half;
#pragma unroll
    for (int j = 0; j < half; ++j) {
      const float2 kept = upper ? sums[j + half] : sums[j], given = upper ? sums[j] : sums[j + half];
      sums[j] = {kept.x + __shfl_xor_sync(~0u, given.x, 4 * half), kept.y + __shfl_xor_sync(~0u, given.y, 4 * half)};
    }
  }
  return sums[0];
}

// The gradients of the log-decays at positions 2 * lane and the next. The whole warp calls it.
//
// A step's decay scales every term that is written before the step and read at or after it. Of the terms that are read
// within the chunk, `from_here` has those read at a position less those written at it. Of the terms that leave in the
// outgoing state, `before` has those written at a position, and `passed` those that came with the incoming state.
__device__ __forceinline__ float2 log_decay_gradients(const float (&from_here)[2], const float (&before)[2],
                                                      float passed) {
  float later = from_here[0] + from_here[1];
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const float after = __shfl_down_sync(~0u, later, step);
    if (lane_id() + step < 32) later += after;
  }
  const float after = __shfl_down_sync(~0u, later, 1),
              up_to = __shfl_up_sync(~0u, warp_prefix_sum(before[0] + before[1]), 1);
  const float earlier = passed + (lane_id() > 0 ? up_to : 0.f);
  return {later + earlier, (lane_id() < 31 ? after : 0.f) + from_here[1] + (earlier + before[0])};
}

}  // namespace jax_ssm
