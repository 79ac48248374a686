// Activations and warp reductions, in float32.
#pragma once

#include "common/ptx/instructions.cuh"

namespace jax_ssm {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fc00000u); }

__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(1.f + ptx::exp2(-kLog2E * x)); }

// Keeps a NaN, as fmaxf would not.
__device__ __forceinline__ float relu(float x) { return x < 0.f ? 0.f : x; }

__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

__device__ __forceinline__ float silu_slope(float x) {
  const float s = sigmoid(x);
  return s * (1.f + x * (1.f - s));
}

// log(1 + e) for e in [0, 1], within 2e-7 of its value. A polynomial, because exponentials keep the other unit busy.
__device__ __forceinline__ float log1p_of_fraction(float e) {
  constexpr float kMinimax[] = {-0.00853913782f, 0.0440893804f, -0.107681357f, 0.177452159f,
                                -0.244954531f,   0.332754779f,  -0.499974052f, 0.999999806f};
  float sum = kMinimax[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) sum = fmaf(sum, e, kMinimax[i]);
  return sum * e;
}

// Accurate relative to its result, however small that is.
__device__ __forceinline__ float softplus(float x) {
  return fmaxf(x, 0.f) + log1p_of_fraction(ptx::exp2(-kLog2E * fabsf(x)));
}

// The sum over each aligned run of `lanes` lanes, a power of two, in all of them. The whole warp must call it.
__device__ __forceinline__ float warp_sum(float x, int lanes = 32) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    if (step < lanes) x += __shfl_xor_sync(~0u, x, step);
  }
  return x;
}

// In all lanes. Ignores NaN.
__device__ __forceinline__ float warp_max(float x) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

// The sum over this lane and those before it.
template <typename T>
__device__ __forceinline__ T warp_prefix_sum(T x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T before = __shfl_up_sync(~0u, x, step);
    if (static_cast<int>(threadIdx.x % 32) >= step) x += before;
  }
  return x;
}

}  // namespace jax_ssm
