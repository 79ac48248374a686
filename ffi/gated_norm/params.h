// The arguments of the gated norm's kernels. docs/kernels/gated_norm.md explains how they divide the work.
#pragma once

#include "common/device.h"
#include "common/dtype.h"
#include "common/norm_shape.h"

namespace jax_ssm::gated_norm {

struct Inputs {
  NormShape shape;
  float epsilon;
  bool norm_before_gate;
  Floats x, z;   // [b, r, h, n], of one type
  Floats scale;  // [h, n]
};

struct ForwardParams {
  Inputs in;
  Floats y;  // as x
};

struct BackwardParams {
  Inputs in;
  Floats d_y, d_x, d_z;  // as x
  Floats d_scale;        // [b, parts, h, n], float32
  Floats y;              // as x, or absent: the forward result again
};

void forward(const ForwardParams& params, const Device& device);
void backward(const BackwardParams& params, const Device& device);

}  // namespace jax_ssm::gated_norm
