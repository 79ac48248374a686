// What the two kernels of the products share: how the columns are divided, and how a kernel ends.
#pragma once

#include <algorithm>
#include <climits>

#include "common/element.cuh"
#include "project/params.h"

namespace jax_ssm::project {

// Numbers the runs of `width` columns that cover the matrices.
struct Runs {
  int count = 0;
  int first[kMaxMatrices];  // of each matrix; INT_MAX past the last

  Runs(const Params& params, int width) {
    std::ranges::fill(first, INT_MAX);
    for (int i = 0; i < params.count; ++i) {
      first[i] = count;
      count += ceil_div(params.matrices[i].columns, width);
    }
  }

  struct Found {
    const Matrix& matrix;
    int first_column;
  };

  __device__ __forceinline__ Found find(const Params& params, int run, int width) const {
    int which = 0;
#pragma unroll
    for (int i = 1; i < kMaxMatrices; ++i) which += first[i] <= run;
    return {params.matrices[which], (run - first[which]) * width};
  }
};

__device__ __forceinline__ float with_residual(const Params& params, float product, float residual) {
  return fmaf(params.multiplier, Element<>::rounded({.dtype = params.rounding}, product), residual);
}

}  // namespace jax_ssm::project
