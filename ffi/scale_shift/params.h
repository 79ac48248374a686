// The arguments of the kernel that computes y = x * scale + shift.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"

namespace jax_ssm::scale_shift {

struct Params {
  int64_t size;
  Floats x, y;                 // [size], of one type
  const float *scale, *shift;  // scalars
};

void forward(const Params& params, const Device& device);

}  // namespace jax_ssm::scale_shift
