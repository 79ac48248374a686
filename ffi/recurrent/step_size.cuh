// The step size of a scan: delta = clip(softplus(dt + bias), low, high), with each part only if asked for.
#pragma once

#include "common/math.cuh"
#include "recurrent/step_size.h"

namespace jax_ssm {

// `biased` is dt + bias. NaN stays NaN.
__device__ __forceinline__ float step_size(const StepSize& rule, float biased) {
  const float delta = rule.softplus ? softplus(biased) : biased;
  return delta < rule.low ? rule.low : delta > rule.high ? rule.high : delta;
}

// The derivative of step_size. On a limit itself, it is that of the unclipped side.
__device__ __forceinline__ float step_size_slope(const StepSize& rule, float biased) {
  const float delta = rule.softplus ? softplus(biased) : biased;
  if (delta < rule.low || delta > rule.high) return 0.f;
  return rule.softplus ? sigmoid(biased) : 1.f;
}

}  // namespace jax_ssm
