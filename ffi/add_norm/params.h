// The arguments of the kernels that add to the residual stream and normalise it. docs/kernels/add_norm.md explains
// them.
#pragma once

#include "common/device.h"
#include "common/dtype.h"
#include "common/norm_shape.h"

namespace jax_ssm::add_norm {

constexpr int kMostTerms = 5;  // of the gradient of normed

struct Constants {
  NormShape shape;   // with one group
  Floats scale;      // [n]
  float offset;      // added to scale
  float least;       // takes the place of an offset + scale that is nearer to zero
  float multiplier;  // of y
};

struct ForwardParams {
  Constants in;
  float epsilon;
  Floats x;       // [b, r, n], float32
  Floats y;       // [b, r, n], bfloat16, or absent
  Floats total;   // as x, or absent
  Floats normed;  // as y
  float* factor;  // [b, r]
};

struct BackwardParams {
  Constants in;
  Floats normed;                // [b, r, n], bfloat16
  const float* factor;          // [b, r]
  Floats d_total;               // [b, r, n], float32, or absent
  Floats d_normed[kMostTerms];  // each as normed, or absent; they are added up
  const float* d_factor;        // [b, r], or null
  Floats d_x;                   // as d_total, or absent
  Floats d_y;                   // as normed, or absent
  Floats d_scale;               // [b, parts, n], float32
};

void forward(const ForwardParams& params, const Device& device);
void backward(const BackwardParams& params, const Device& device);

}  // namespace jax_ssm::add_norm
