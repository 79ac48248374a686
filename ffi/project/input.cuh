// The input of a projection: how its features are loaded, gated and scaled, and how a prepared input is laid out.
#pragma once

#include "common/any_vector.cuh"
#include "common/index.h"
#include "common/math.cuh"
#include "common/ptx/prefetch.cuh"
#include "project/params.h"

namespace jax_ssm::project {

constexpr int kInputVector = 8;  // the features that a thread prepares at a time

// The place of a feature in `Params::prepared`. Sixteen features of all the rows are contiguous.
__device__ __forceinline__ int64_t prepared_place(int row, int feature) {
  return flat(feature / kInputVector, kMaxRows * kInputVector, row * kInputVector + feature % kInputVector);
}

// Eight features of the input, not yet converted, or zeros.
struct InputVector {
  AnyVector<kInputVector> x = {}, gate = {}, scale = {};

  __device__ __forceinline__ static InputVector load(const Params& params, int row, int feature, bool present) {
    InputVector vector;
    if (!present) return vector;
    vector.x = AnyVector<kInputVector>::load(params.x, flat(row, params.k, feature));
    if (params.gate) vector.gate = AnyVector<kInputVector>::load(params.gate, flat(row, params.k, feature));
    if (params.scale) vector.scale = AnyVector<kInputVector>::load(params.scale, feature);
    return vector;
  }

  // A kernel that waits for its input calls this first, so that afterwards no load has to go past L2.
  __device__ __forceinline__ static void prefetch_scale(const Params& params, int feature, bool present) {
    const int size = params.scale.dtype == DType::kFloat32 ? 4 : 2;
    if (present && params.scale) ptx::prefetch(static_cast<const char*>(params.scale.data) + flat(feature, size, 0));
  }

  // Writes x * silu(gate) * (offset + scale), and returns the sum of the squares before the scale.
  __device__ __forceinline__ float to(const Params& params, float* values) const {
    float factors[kInputVector], squares = 0.f;
    x.to(params.x.dtype, values);
    if (params.gate) {
      gate.to(params.gate.dtype, factors);
#pragma unroll
      for (int i = 0; i < kInputVector; ++i) values[i] *= silu(factors[i]);
    }
    if (params.scale) {
      scale.to(params.scale.dtype, factors);
#pragma unroll
      for (int i = 0; i < kInputVector; ++i) {
        squares = fmaf(values[i], values[i], squares);
        values[i] *= params.offset + factors[i];
      }
    }
    return squares;
  }
};

}  // namespace jax_ssm::project
