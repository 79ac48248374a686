// One call of the few-row projection.
#pragma once

#include "common/call.h"
#include "common/device.h"
#include "common/dtype.h"

namespace jax_ssm::project {

constexpr int kMaxRows = 8, kMaxMatrices = 8;

constexpr uint32_t kNoSum = ~0u;  // a NaN that no block leaves in `exchange`

struct Matrix {
  Floats kernel;  // [k, columns]
  Floats bias;    // [columns]
  Floats y;       // [rows, columns]
  int columns;    // a whole number of 16-byte vectors
};

struct Params {
  int rows, k;     // k is a multiple of 8 * groups
  Floats x, gate;  // [rows, k]
  Floats scale;    // [k]; without it there is no norm
  int groups;      // a divisor of kMaxRows
  float epsilon;
  float offset;        // added to the scale
  Floats prepared;     // [k / 8, kMaxRows, 8], scratch in the type of the matrices; without it each block prepares x
  uint32_t* exchange;  // [rows, columns], scratch in which the halves of a sum meet; or null
  float multiplier;    // of a product, once it is rounded
  Floats residual;     // [rows, columns]
  DType rounding;      // what a product is rounded to before the residual is added
  int count;
  Matrix matrices[kMaxMatrices];  // all of one type
  Pdl pdl;                        // after an early start, only the matrices are read at first
  int prefetch_bytes;             // how much more of them than the stages hold is then brought into L2
};

void serve(const Call& call, Pdl pdl, int prefetch_bytes = 0);
void forward(const Params& params, const Device& device);
void prepare(const Params& params, Pdl pdl, const Device& device);  // writes `prepared`, and empties `exchange`

}  // namespace jax_ssm::project
