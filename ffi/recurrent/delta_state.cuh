// One token of the gated delta rule, on a state in registers. `delta_recurrent` and `delta_step_mixer` share it.
#pragma once

#include "recurrent/matrix_state.cuh"

namespace jax_ssm {

// A thread's columns of a token's key and query, which are zero past `n`. The whole warp must call each function.
struct KeyAndQuery {
  float values[2 * kStateColumns];

  __device__ __forceinline__ float* key() { return values; }
  __device__ __forceinline__ float* query() { return values + kStateColumns; }

  __device__ __forceinline__ void normalize(int thread_group_bits) {
    constexpr float kEpsilon = 1e-6f;
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kStateColumns; ++i) squares[i / kStateColumns] += values[i] * values[i];
#pragma unroll
    for (float& sum : squares) sum = thread_group_total<1>(sum, thread_group_bits);
    const float factors[] = {rsqrtf(squares[0] + kEpsilon), rsqrtf(squares[1] + kEpsilon)};
#pragma unroll
    for (int i = 0; i < 2 * kStateColumns; ++i) values[i] *= factors[i / kStateColumns];
  }

  // S = decay * S, then S += beta * (v - S . k) (x) k. Returns S . q. `v` and the result are of the thread's own row.
  template <typename S>
  __device__ __forceinline__ float advance(StatePart<S>& state, float decay, float beta, float v) {
    return state.advance(decay, beta * (v - decay * state.dot(key())), key(), query());
  }
};

}  // namespace jax_ssm
