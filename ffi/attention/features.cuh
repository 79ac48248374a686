// Eight neighbouring features of a head, the unit in which every type is read and written.
#pragma once

#include <cuda_fp8.h>

#include "common/math.cuh"
#include "common/vector.cuh"

namespace jax_ssm::attention {

constexpr int kFeatures = 8;

struct Features {
  float at[kFeatures];

  template <typename F>
  __device__ __forceinline__ static Features of(F f) {
    Features x;
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) x.at[i] = f(i);
    return x;
  }
};

// Converts the two lowest bytes from float8. Older cards have no instruction for this, and CUDA's fallback is a slow
// loop.
__device__ __forceinline__ __half2 from_float8(uint32_t two) {
#if __CUDA_ARCH__ >= 890 && !defined(JAX_SSM_EMULATED)  // so that tests reach both ways
  return __nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3);
#else
  // Shifted into a float16, a byte's exponent and mantissa give 2^-8 of its value. The addition carries into the
  // float16's top exponent bit only for NaN, which so stays NaN.
  const uint32_t bytes = __byte_perm(two, 0, 0x1404), size = bytes & 0x7f007f00;
  const uint32_t bits = (bytes ^ size) | (size | ((size + 0x01000100) & 0x80008000)) >> 1;
  return __hmul2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(256.f));
#endif
}

// Loads eight elements from `i` on, which is a multiple of eight.
__device__ __forceinline__ Features load_features(const void* array, DType dtype, int64_t i) {
  Features x;
  if (dtype == DType::kFloat32) {
    Vector<float, kFeatures>::load(static_cast<const float*>(array) + i).to(x.at);
  } else if (dtype == DType::kBfloat16) {
    Vector<bfloat16>::load(static_cast<const bfloat16*>(array) + i).to(x.at);
  } else if (dtype == DType::kFloat16) {
    Vector<float16>::load(static_cast<const float16*>(array) + i).to(x.at);
  } else {
    const uint64_t bytes = static_cast<const uint64_t*>(array)[i / kFeatures];
    if (dtype == DType::kInt8) return Features::of([&](int j) { return static_cast<int8_t>(bytes >> 8 * j); });
#pragma unroll
    for (int j = 0; j < kFeatures; j += 2) {
      const float2 pair = __half22float2(from_float8(bytes >> 8 * j));
      x.at[j] = pair.x, x.at[j + 1] = pair.y;
    }
  }
  return x;
}

// Rounds to nearest even and saturates. Int8 takes NaN to zero.
template <bool kMayBeFloat8>
__device__ __forceinline__ void store_bytes(const Features& x, void* target, DType dtype) {
  uint64_t bytes = 0;
  if (kMayBeFloat8 && dtype == DType::kFloat8) {
#pragma unroll
    for (int j = 0; j < kFeatures; j += 2) {
      bytes |= uint64_t{__nv_cvt_float2_to_fp8x2({x.at[j], x.at[j + 1]}, __NV_SATFINITE, __NV_E4M3)} << 8 * j;
    }
  } else {
#pragma unroll
    for (int j = 0; j < kFeatures; ++j) {
      bytes |= uint64_t{static_cast<uint8_t>(min(max(__float2int_rn(x.at[j]), -128), 127))} << 8 * j;
    }
  }
  *static_cast<uint64_t*>(target) = bytes;
}

template <bool kMayBeFloat8>
__device__ __forceinline__ void store_features(const Features& x, void* array, DType dtype, int64_t i) {
  if (dtype == DType::kFloat32) {
    Vector<float, kFeatures>::from(x.at).store(static_cast<float*>(array) + i);
  } else if (dtype == DType::kBfloat16) {
    Vector<bfloat16>::from(x.at).store(static_cast<bfloat16*>(array) + i);
  } else if (dtype == DType::kFloat16) {
    Vector<float16>::from(x.at).store(static_cast<float16*>(array) + i);
  } else {
    store_bytes<kMayBeFloat8>(x, static_cast<char*>(array) + i, dtype);
  }
}

__device__ __forceinline__ Features rounded(Features x, DType dtype) {
  if (dtype == DType::kBfloat16) Vector<bfloat16>::from(x.at).to(x.at);
  if (dtype == DType::kFloat16) Vector<float16>::from(x.at).to(x.at);
  return x;
}

}  // namespace jax_ssm::attention
