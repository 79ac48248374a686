// The product of each group of rows with a matrix of its own, and its gradients.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"

namespace jax_ssm::grouped_matmul {

enum class Kind {
  kProduct,            // out[rows, out_width] = x * other[groups, x_width, out_width]
  kTransposedProduct,  // the same with other[groups, out_width, x_width], which gives the gradient of the rows
  kWeightsGradient,    // out[groups, x_width, out_width] = transpose(x) * other[rows, out_width]
};

// Consecutive rows of one group. Rows past the last group have the group `Params::groups`.
struct alignas(16) RowRange {
  int group, first, count;
};

// The work of a call. `RowRange`s follow it in memory: for a product the tiles of rows, and otherwise the groups.
struct alignas(16) Queue {
  int ranges;
  int claimed_jobs;
};

struct Params {
  Kind kind;
  DType dtype;  // of x, other and out
  int rows, groups, x_width, out_width;
  const void* x;  // [rows, x_width]
  const void* other;
  void* out;
  const int* group_sizes;  // [groups], of any values
  Queue* queue;            // scratch, with room for `most_ranges`
  int most_ranges;
};

// A block computes this much of `out` at a time.
struct TileShape {
  int rows, columns;
};

// Fills the queue, and returns a bound on the number of jobs.
int64_t fill_queue(const Params& params, TileShape tile, const Device& device);

void multiply_sm80(const Params& params, const Device& device);

// For 16-bit arrays whose rows are aligned to 16 bytes.
void product_sm90(const Params& params, const Device& device);
void weights_gradient_sm90(const Params& params, const Device& device);

}  // namespace jax_ssm::grouped_matmul
