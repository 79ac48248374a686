// Single elements of a floating array, whose type `T` is void where it is known only at run time.
#pragma once

#include "common/dtype.h"

namespace jax_ssm {

// An element, or zero. It is loaded now and converted where it is used, so that many loads can be in flight at once.
template <typename T = void>
struct Element {
  T element = {};

  __device__ __forceinline__ static Element load(const Floats& array, int64_t i, bool present = true) {
    return {present ? static_cast<const T*>(array.data)[i] : T{}};
  }
  __device__ __forceinline__ float value(const Floats&) const { return static_cast<float>(element); }

  __device__ __forceinline__ static void store(const Floats& array, int64_t i, float value) {
    static_cast<T*>(array.data)[i] = static_cast<T>(value);
  }

  // The nearest value that the array can hold.
  __device__ __forceinline__ static float rounded(const Floats&, float value) {
    return static_cast<float>(static_cast<T>(value));
  }
};

template <>
struct Element<void> {
  // Loads into one register would wait for each other, even where only one of them runs.
  float wide = 0.f;
  uint16_t narrow = 0;

  __device__ __forceinline__ static Element load(const Floats& array, int64_t i, bool present = true) {
    const bool is_wide = array.dtype == DType::kFloat32;
    return {present && is_wide ? static_cast<const float*>(array.data)[i] : 0.f,
            present && !is_wide ? static_cast<const uint16_t*>(array.data)[i] : uint16_t{0}};
  }

  __device__ __forceinline__ float value(const Floats& array) const {
    const float half = __half2float(__ushort_as_half(narrow));
    return array.dtype == DType::kFloat16 ? half : __uint_as_float(__float_as_uint(wide) | uint32_t{narrow} << 16);
  }

  __device__ __forceinline__ static void store(const Floats& array, int64_t i, float value) { array.store(i, value); }

  __device__ __forceinline__ static float rounded(const Floats& array, float value) {
    const float brain = Element<bfloat16>::rounded(array, value), half = Element<float16>::rounded(array, value);
    return array.dtype == DType::kFloat32 ? value : array.dtype == DType::kBfloat16 ? brain : half;
  }
};

// Whether each array, if present, has that type.
template <typename... Arrays>
bool have_type(DType dtype, const Arrays&... arrays) {
  return ((!arrays || arrays.dtype == dtype) && ...);
}

}  // namespace jax_ssm
