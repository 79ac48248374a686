// Moves a chunk scan's state between a warpgroup's accumulators and an array [m, h, p, n] of any floating type.
#pragma once

#include "common/mma/mma.cuh"
#include "common/sequences.h"

namespace jax_ssm {

// A sequence's rows of a scan's initial and final states, or kNoRow. Backwards, these are gradients.
struct Ends {
  int read, write;
  float blank;  // the starting state if `read` names no row
  bool erase;   // whether zeros are written instead: a state that was reset gets no gradient

  __device__ Ends(const Floats& initial, const Floats& final, bool backwards, const Sequence& sequence, int index)
      : read(!initial    ? kNoRow
             : backwards ? index
                         : sequence.read),
        write(!final      ? kNoRow
              : backwards ? index
                          : sequence.write),
        blank(backwards ? 0.f : sequence.blank()),
        erase(backwards && sequence.read == kNoRow) {}
};

template <int kSlices, typename F>
__device__ __forceinline__ void each_element(WarpTile<float> (&state)[kSlices], F f) {
#pragma unroll
  for (int s = 0; s < kSlices; ++s)
    for_each_pair([&](int j, int i) { f(state[s].pair(j, i).x), f(state[s].pair(j, i).y); });
}

// A tile's rows of one head's state, and as many columns as the accumulators hold. What lies past `p` or `n` is
// skipped.
struct StateSlice {
  int heads, p, n;
  int head, first_row, first_column;

  template <int kSlices>
  __device__ __forceinline__ void load(WarpTile<float> (&state)[kSlices], const Floats& array, int row) const {
    // All loads start before any is converted.
    match(state, array, row, []<typename S>(float& value, const S& stored) {
      value = sizeof(S) == 4 ? float(stored) : __uint_as_float(stored);
    });
    if (array.dtype == DType::kFloat32) return;
    each_element(state, [&](float& value) {
      const uint32_t bits = __float_as_uint(value);
      value = array.dtype == DType::kBfloat16 ? unpack<bfloat16>(bits).x : unpack<float16>(bits).x;
    });
  }

  template <int kSlices>
  __device__ __forceinline__ void store(WarpTile<float> (&state)[kSlices], const Floats& array, int row) const {
    match(state, array, row, [&]<typename S>(float& value, S& stored) {
      if constexpr (sizeof(S) == 4) {
        stored = value;
      } else {
        stored = array.dtype == DType::kBfloat16 ? pack<bfloat16>({value, 0.f}) : pack<float16>({value, 0.f});
      }
    });
  }

 private:
  // Calls f(in registers, in memory) for each of this lane's elements of one row of the array.
  template <int kSlices, typename F>
  __device__ __forceinline__ void match(WarpTile<float> (&state)[kSlices], const Floats& array, int row, F f) const {
    const int top = first_row + warp_tile_row() + fragment_row(0), left = first_column + fragment_column(0);
    const int64_t first = ((int64_t{row} * heads + head) * p + top) * n + left;
    const auto in_type = [&]<typename S>(S) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        S* elements = static_cast<S*>(array.data) + first + 8 * i * n;
        const int count = top + 8 * i < p ? n - left : 0;
#pragma unroll
        for (int j = 0; j < 8 * kSlices; ++j) {
          if (8 * j < count) f(state[j / 8].pair(j % 8, i).x, elements[8 * j]);
          if (8 * j + 1 < count) f(state[j / 8].pair(j % 8, i).y, elements[8 * j + 1]);
        }
      }
    };
    array.dtype == DType::kFloat32 ? in_type(float{}) : in_type(uint16_t{});
  }
};

}  // namespace jax_ssm
