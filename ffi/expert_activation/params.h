// One call of the experts' activation, forward or backward.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"

namespace jax_ssm::expert_activation {

struct Params {
  int rows, hidden;
  bool gated;
  const int* places;     // [rows], a permutation: the row of each choice; any other value is skipped
  const float* weights;  // [rows], by choice
  Floats x;              // [rows, hidden], or if gated [rows, hidden, 2]: a gate, and what it gates
  Floats y;              // [rows, hidden], of the same type; the backward pass reads its cotangent here
  Floats d_x;            // as x; only in the backward pass
  float* d_weights;      // as weights
};

void serve(const Params& params, const Device& device);

}  // namespace jax_ssm::expert_activation
