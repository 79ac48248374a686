// Picks the kernel for a call's type and head size.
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

}  // namespace jax_ssm::flash_attention
