// Element types, and dispatch from a run-time type to a template.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <stdexcept>
#include <type_traits>

namespace jax_ssm {

using bfloat16 = __nv_bfloat16;
using float16 = __half;

enum class DType : int { kFloat32, kBfloat16, kFloat16, kFloat8, kInt8, kInt32, kBool };

__host__ __device__ constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kBfloat16 || dtype == DType::kFloat16 ? 2 : 1;
}

// Calls `f` with a value of the floating type that `dtype` names: dispatch(dtype, [&]<typename T>(T) { ... }).
template <typename F>
void dispatch(DType dtype, F&& f) {
  if (dtype == DType::kFloat32) return f(float{});
  if (dtype == DType::kBfloat16) return f(bfloat16{});
  if (dtype == DType::kFloat16) return f(float16{});
  throw std::invalid_argument("expected float32, bfloat16 or float16");
}

// A floating array whose type is known only at run time, for operands that stay out of inner loops. Null if absent.
struct Floats {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  __device__ float operator[](int64_t i) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    if (dtype == DType::kBfloat16) return __bfloat162float(static_cast<const bfloat16*>(data)[i]);
    return __half2float(static_cast<const float16*>(data)[i]);
  }

  __device__ void store(int64_t i, float value) const {
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[i] = value;
    } else if (dtype == DType::kBfloat16) {
      static_cast<bfloat16*>(data)[i] = __float2bfloat16_rn(value);
    } else {
      static_cast<float16*>(data)[i] = __float2half_rn(value);
    }
  }
};

template <typename A, typename B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

}  // namespace jax_ssm
