// The shape of a norm's arrays, [b, r, h, n], and how its work is divided.
#pragma once

namespace jax_ssm {

struct NormShape {
  int batch, rows, groups, width;  // b, r, h, and n up to 16,384
  int parts;                       // how many thread groups share the rows of one b and h; any positive number will do
};

}  // namespace jax_ssm
