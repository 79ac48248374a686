// Moves a warp tile to and from global memory in whole vectors, without passing through shared memory.
#pragma once

#include "common/mma/tile.cuh"

namespace jax_ssm {

// An octet is eight of a lane's elements in one row of a warp tile. They are not neighbours in the tile, but they go to
// and from global memory as one vector, at octet_column(). That permutes the row's columns, and permuting twice
// restores them.
__device__ __forceinline__ int octet_column(int half) { return 32 * half + 8 * (lane_id() % 4); }

template <typename T>
__device__ __forceinline__ Vector<T, 8> octet(const WarpTile<T>& warp_tile, int half, int i) {
  const int j = 4 * half;
  return {{warp_tile.pair(j, i), warp_tile.pair(j + 1, i), warp_tile.pair(j + 2, i), warp_tile.pair(j + 3, i)}};
}

template <typename T>
__device__ __forceinline__ void set_octet(WarpTile<T>& warp_tile, int half, int i, const Vector<T, 8>& values) {
#pragma unroll
  for (int j = 0; j < 4; ++j) warp_tile.pair(4 * half + j, i) = values.pairs[j];
}

}  // namespace jax_ssm
