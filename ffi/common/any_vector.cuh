// Vectors of an array whose floating type is known only at run time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/dtype.h"
#include "common/vector.cuh"

namespace jax_ssm {

// The bits of `kSize` neighbouring elements; all zero is zero in every type. Converting is apart from loading, because
// a load that is converted in its own branch is waited for there, and then no two are in flight at once.
template <int kSize>
struct AnyVector {
  uint32_t words[kSize];

  // Element `i` is aligned to the vector.
  __device__ __forceinline__ static AnyVector load(const Floats& array, int64_t i) {
    AnyVector v = {};
    if (array.dtype == DType::kFloat32) {
      float values[kSize];
      Vector<float, kSize>::load(static_cast<const float*>(array.data) + i).to(values);
#pragma unroll
      for (int j = 0; j < kSize; ++j) v.words[j] = __float_as_uint(values[j]);
    } else if constexpr (kSize == 1) {
      v.words[0] = static_cast<const uint16_t*>(array.data)[i];
    } else {
      const auto halves = Vector<float16, kSize>::load(static_cast<const float16*>(array.data) + i);
#pragma unroll
      for (int j = 0; j < kSize / 2; ++j) v.words[j] = halves.pairs[j];
    }
    return v;
  }

  __device__ __forceinline__ void to(DType dtype, float* values) const {
    if (dtype == DType::kFloat32) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) values[j] = __uint_as_float(words[j]);
    } else if (dtype == DType::kBfloat16) {
      unpack_as<bfloat16>(values);
    } else {
      unpack_as<float16>(values);
    }
  }

  __device__ __forceinline__ static void store(const Floats& array, int64_t i, const float* values) {
    if (array.dtype == DType::kFloat32) {
      Vector<float, kSize>::from(values).store(static_cast<float*>(array.data) + i);
    } else if (array.dtype == DType::kBfloat16) {
      Vector<bfloat16, kSize>::from(values).store(static_cast<bfloat16*>(array.data) + i);
    } else {
      Vector<float16, kSize>::from(values).store(static_cast<float16*>(array.data) + i);
    }
  }

 private:
  template <typename T>
  __device__ __forceinline__ void unpack_as(float* values) const {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const float2 pair = unpack<T>(words[j / 2]);
      values[j] = j % 2 ? pair.y : pair.x;
    }
  }
};

// Whether each array, if present, starts where a vector of `size` elements may.
template <typename... Arrays>
bool start_aligned(int size, const Arrays&... arrays) {
  return ((reinterpret_cast<uintptr_t>(arrays.data) % std::min(16, size * size_of(arrays.dtype)) == 0) && ...);
}

}  // namespace jax_ssm
