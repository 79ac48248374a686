// Angles, and the order in which a warp holds them.
#pragma once

#include <numbers>

#include "common/launch.cuh"
#include "common/math.cuh"
#include "mamba3/chunked.h"
#include "recurrent/chunk.cuh"
#include "recurrent/octet.cuh"

namespace jax_ssm::mamba3 {

static_assert(kRows == kTile && 32 * kWarps == kWarpgroup);

constexpr float kTurn = 2 * std::numbers::pi_v<float>;

// An angle is a fraction of a turn in fixed point, as wide as the elements that it rotates. Its sums wrap exactly.
template <typename T>
using Angle = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;

// Features reach a warp tile by octets. A row of angles has each lane's eight pairs side by side, and this is the
// number, within the slice, of the pair at a position of such a row.
__device__ __forceinline__ int pair_at(int position) { return position % 8 / 4 * 16 + position / 8 * 4 + position % 4; }
__device__ __forceinline__ int first_position() { return 8 * (lane_id() % 4); }

// The angles of a lane's pairs in one row.
template <typename T>
struct alignas(16) Angles {
  uint32_t words[2 * sizeof(T)];

  // The cosine and the sine for pair `j`.
  __device__ __forceinline__ float2 operator[](int j) const {
    const uint32_t word = words[j * sizeof(T) / 4];
    const int32_t fraction = sizeof(T) == 4 ? word : j % 2 ? word & 0xffff0000u : word << 16;
    const float radians = fraction * (kTurn * 0x1p-32f);
    return {__cosf(radians), __sinf(radians)};
  }
};

// One chunk of one head, in one slice of `n`. The state turns by `whole` in every chunk, so the rounding of a 16-bit
// angle there would add up along a sequence.
template <typename T>
struct ChunkAngles {
  Angles<T> rows[kRows][4];
  Angles<float> whole[4];
};

__device__ __forceinline__ float2 rotated(float2 v, float2 by) {
  return {v.x * by.x - v.y * by.y, v.x * by.y + v.y * by.x};
}
__device__ __forceinline__ float2 rotated_back(float2 v, float2 by) { return rotated(v, {by.x, -by.y}); }

// Sums each of eight values over the lanes of a column of a warp tile. Lane l ends with the sum of value l / 4.
__device__ __forceinline__ float column_sum(float (&values)[8]) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane_id() & 4 * half;
#pragma unroll
    for (int j = 0; j < half; ++j) {
      const float kept = upper ? values[j + half] : values[j], given = upper ? values[j] : values[j + half];
      values[j] = kept + __shfl_xor_sync(~0u, given, 4 * half);
    }
  }
  return values[0];
}

}  // namespace jax_ssm::mamba3
