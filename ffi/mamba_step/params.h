// What lies between a Mamba-1 layer's first and last projections, for one token of each row.
#pragma once

#include "common/device.h"
#include "common/dtype.h"
#include "conv/params.h"
#include "recurrent/step_size.h"

namespace jax_ssm::mamba_step {

constexpr int kMaxTaps = 4, kMaxStateSize = 16, kMaxTile = 256;

// The activations and the two matrices have one type. With d channels, `x_proj` has f = rank + 2n columns.
struct Params {
  conv::Inputs conv;     // with the sequences, and the windows, which are updated in place
  int rank, state_size;  // rows of both matrices are whole 16-byte vectors, and n is a multiple of 4
  int tile, tiles;       // the channels of a block, and the blocks of a row
  StepSize step_size;
  bool normalizes;  // whether dt, B and C each pass an RMS norm
  float epsilon;
  Floats scales[3];   // [rank], [n] and [n], of those norms; or absent
  Floats x_proj;      // [d, f]
  Floats dt_proj;     // [rank, d]
  Floats A_log;       // [d, n]
  Floats D, dt_bias;  // [d]
  Floats z;           // [b, d]
  Floats state;       // [m, d, n], updated in place
  Floats convolved;   // [b, d], scratch
  float* partials;    // [b, tiles, f], scratch: each tile's part of the product with `x_proj`
  Floats y;           // [b, d]

  __host__ __device__ int projected() const { return rank + 2 * state_size; }
};

// On Hopper both kernels start early, and let the next kernel do so.
void mix(const Params& params, const Device& device);

}  // namespace jax_ssm::mamba_step
