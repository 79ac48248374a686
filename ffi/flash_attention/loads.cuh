// Copies tokens of q, k, v or an array like them to shared memory, as rows of 64 features in the swizzle of a Tile.
// Features past the head's size become zeros, and so do the tokens that the caller leaves out.
#pragma once

#include "common/mma/tile.cuh"
#include "common/ptx/tma.cuh"
#include "common/ptx/wgmma.cuh"
#include "flash_attention/params.h"

namespace jax_ssm::flash_attention {

// The offset of a token's head in an array of `side`.
__device__ __forceinline__ int64_t head_offset(const Inputs& in, const Side& side, int row, int token, int head) {
  return ((int64_t{row} * side.tokens + token) * side.heads + head) * in.head_size;
}

// Starts cp.async copies of the 64 tokens from `first` on. Only those with a bit in `wanted` are read, and they must
// exist. `kThreads` threads call it, numbered by `thread`.
template <int kThreads, typename T, int kWidth>
__device__ __forceinline__ void copy_tiles(Tile<T> (&tiles)[kWidth], const void* array, const Inputs& in,
                                           const Side& side, int row, int first, int head, uint64_t wanted,
                                           int thread) {
  constexpr int kLanes = kTile / Tile<T>::kVector, kRowsAtOnce = kThreads / kLanes;
  const int own = thread / kLanes, feature = thread % kLanes * Tile<T>::kVector;
  const T* source = static_cast<const T*>(array) + head_offset(in, side, row, first + own, head) + feature;
  const int64_t step = int64_t{kRowsAtOnce} * side.heads * in.head_size;
  wanted >>= own;
#pragma unroll
  for (int i = 0; i < kTile; i += kRowsAtOnce, source += step) {
#pragma unroll
    for (int n = 0; n < kWidth; ++n) {
      const bool valid = (wanted >> i & 1) && feature + n * kTile < in.head_size;
      ptx::copy_async(tiles[n].at(own + i, feature), source + n * kTile, valid);
    }
  }
}

// An array of `side` for TMA, in boxes of `tokens` tokens by `heads` heads. A box's rows go by token, and then by head.
//
// TMA fills with zeros only outside a map, but a box must be able to stop at any token, because the next one may be
// NaN. So the tokens have two axes of the same stride: the first token to copy, and the place in the box. Starting the
// second at a negative index gives a box that begins with zeros and ends with the tokens that are wanted.
struct TokenMap {
  TensorMap map;

  static TokenMap of(const void* array, const Inputs& in, const Side& side, int tokens, int heads,
                     const Device& device) {
    const int64_t stride = int64_t{side.heads} * in.head_size;
    return {make_tensor_map(array, in.head_size,
                            {{side.heads, in.head_size, heads},
                             {tokens, stride, tokens},
                             {side.tokens, stride, 1},
                             {in.rows, side.tokens * stride, 1}},
                            device)};
  }

  // One thread starts the copy of a box of 64 features: `zeros` tokens of zeros, and then those from `first` on, which
  // must exist.
  __device__ __forceinline__ void copy(void* shared, int row, int first, int zeros, int head, int feature,
                                       ptx::MBarrier& barrier) const {
    ptx::copy_box(shared, map, {feature, head, -zeros, first, row}, barrier);
  }
};

// A warp sets to zero those of up to 64 rows that have a bit in `rows`, where wgmma will see it after a barrier.
template <typename T>
__device__ __forceinline__ void clear_rows(T* first_row, uint64_t rows) {
  constexpr int kLanes = kTile / Tile<T>::kVector;
#pragma unroll 1
  for (int i = lane_id(); i < kTile * kLanes; i += 32) {
    if (rows >> i / kLanes & 1) reinterpret_cast<uint4*>(first_row)[i] = {};
  }
  ptx::fence_async_proxy();
}

}  // namespace jax_ssm::flash_attention
