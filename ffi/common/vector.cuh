// Packed elements: pairs in a register, and 16-byte vectors for loads and stores.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace jax_ssm {

// Two neighbouring elements.
template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, float>, float2, uint32_t>;

template <typename T>
__device__ __forceinline__ Pair<T> pack(float2 v) {
  if constexpr (std::is_same_v<T, float>) {
    return v;
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    const __nv_bfloat162 pair = __float22bfloat162_rn(v);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __float22half2_rn(v);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T>
__device__ __forceinline__ float2 unpack(Pair<T> pair) {
  if constexpr (std::is_same_v<T, float>) {
    return pair;
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

// `kSize` neighbouring elements, an even number, that move as one access: 16 bytes unless said otherwise.
template <typename T, int kCount = 16 / sizeof(T)>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Vector {
  static constexpr int kSize = kCount;
  Pair<T> pairs[kSize / 2];

  __device__ __forceinline__ static Vector from(const float* values) {
    Vector v;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) v.pairs[i] = pack<T>({values[2 * i], values[2 * i + 1]});
    return v;
  }

  __device__ __forceinline__ void to(float* values) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      const float2 pair = unpack<T>(pairs[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }

  // `source` is aligned to the vector.
  __device__ __forceinline__ static Vector load(const T* source) { return *reinterpret_cast<const Vector*>(source); }
  __device__ __forceinline__ void store(T* target) const { *reinterpret_cast<Vector*>(target) = *this; }

  // The first `count` elements, one by one, at any alignment. The rest load as zero.
  __device__ __forceinline__ static Vector load_some(const T* source, int count) {
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = i < count ? static_cast<float>(source[i]) : 0.f;
    return from(values);
  }

  __device__ __forceinline__ void store_some(T* target, int count) const {
    float values[kSize];
    to(values);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) target[i] = static_cast<T>(values[i]);
    }
  }
};

// A lone element, so that one kernel can serve arrays that are aligned and arrays that are not.
template <typename T>
struct Vector<T, 1> {
  static constexpr int kSize = 1;
  T element;

  __device__ __forceinline__ static Vector from(const float* values) { return {static_cast<T>(values[0])}; }
  __device__ __forceinline__ void to(float* values) const { values[0] = static_cast<float>(element); }
  __device__ __forceinline__ static Vector load(const T* source) { return {*source}; }
  __device__ __forceinline__ void store(T* target) const { *target = element; }
};

// Whether `data`, and every address that is a sum of multiples of `elements` past it, is aligned to 16 bytes.
template <typename T, typename... Counts>
__host__ __device__ bool is_aligned(const T* data, Counts... elements) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && ((elements * sizeof(T) % 16 == 0) && ...);
}

}  // namespace jax_ssm
