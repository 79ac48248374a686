// One call of the projection for decoding.
#pragma once

#include <initializer_list>

#include "common/call.h"
#include "common/device.h"
#include "common/dtype.h"
#include "common/upcoming.h"

namespace jax_ssm::project {

constexpr int kMaxRows = 8;  // of forward.cu; many_rows.cu serves up to 64
constexpr int kMaxMatrices = 8;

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
  float* partials;     // [partial_count, rows, 128], scratch for more than kMaxRows rows, where `prepared` is [rows, k]
  int partial_count;
  float multiplier;  // of a product, once it is rounded
  Floats residual;   // [rows, columns]
  DType rounding;    // what a product is rounded to before the residual is added
  int count;
  Matrix matrices[kMaxMatrices];  // all of one type
  Pdl pdl;                        // after an early start, only the matrices are read at first
  int prefetch_bytes;             // how much more of them than the stages hold is then brought into L2
  Upcoming upcoming;              // brought into L2 once the kernel has read its own matrices
};

void serve(const Call& call, Pdl pdl);

// The first and the last projection of a custom call that holds a whole layer. Their operands' names start with "in_"
// and "out_". `outputs` are the names of the results that the first writes, and `input` and `gate` of those that the
// last reads. On Hopper, the kernels between them must start early, and let their dependents do so.
// `leaves_room` is as in Pdl, and `prefetch_bytes` as in Params.
void serve_first(const Call& call, std::initializer_list<std::string_view> outputs, bool leaves_room = false);
void serve_last(const Call& call, std::string_view input, std::string_view gate = {}, int prefetch_bytes = 0);

void forward(const Params& params, const Device& device);
void forward_many_rows(const Params& params, const Device& device);
void prepare(const Params& params, Pdl pdl, const Device& device);  // writes `prepared`, and empties `exchange`

}  // namespace jax_ssm::project
