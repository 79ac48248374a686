// A head's features in registers: how many tiles they take, and how they are stored.
#pragma once

#include <stdexcept>

#include "common/mma/tile.cuh"
#include "flash_attention/params.h"

namespace jax_ssm::flash_attention {

// Calls f<T, kWidth>() with the call's type, and the number of tiles that hold a head's features: 1, 2 or 4.
template <typename F>
void dispatch_heads(const Inputs& in, F f) {
  if (in.dtype == DType::kFloat32 || in.head_size % 8 || in.head_size > 4 * kTile) {
    throw std::invalid_argument("attention's kernels take 16-bit heads of up to 256 features, in multiples of 8");
  }
  dispatch(in.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (in.head_size <= kTile) return f.template operator()<T, 1>();
      if (in.head_size <= 2 * kTile) return f.template operator()<T, 2>();
      f.template operator()<T, 4>();
    }
  });
}

// Two features of an output or a gradient. A factor of 0 gives zeros even from NaN.
template <typename T>
__device__ __forceinline__ Pair<T> normalize(float2 sums, float factor) {
  return factor == 0.f ? 0 : pack<T>({factor * sums.x, factor * sums.y});
}

// Writes the head of the lane's token `i` straight from registers, unless `target` is null. Neighbouring lanes first
// swap pairs of features, so that each lane stores 8 bytes and a token's four lanes fill a 32-byte sector.
template <typename T, int kFragments>
__device__ __forceinline__ void store_output(const Fragment<float> (&sums)[kFragments], int i, float factor, T* target,
                                             int head_size) {
  const bool odd = lane_id() % 2;
  const int feature = fragment_column(odd) - 2 * odd, features = target ? head_size - feature : 0;
#pragma unroll
  for (int k = 0; k < kFragments; ++k) {
    const uint32_t left = normalize<T>(sums[k].pairs[0][i], factor), right = normalize<T>(sums[k].pairs[1][i], factor);
    const uint32_t theirs = __shfl_xor_sync(~0u, odd ? left : right, 1);
    if (16 * k < features) {
      *reinterpret_cast<uint2*>(target + feature + 16 * k) = odd ? uint2{theirs, right} : uint2{left, theirs};
    }
  }
}

}  // namespace jax_ssm::flash_attention
