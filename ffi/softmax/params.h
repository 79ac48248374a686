// The arguments of the softmax kernels. docs/kernels/softmax.md explains how they divide the work.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"

namespace jax_ssm::softmax {

constexpr int kMaxAxes = 8;

// The arrays [row, width] of a call all have `dtype`, and start at a multiple of 16 bytes.
struct Rows {
  int count, width;  // below 2^30
  DType dtype;
  int parts;        // how many blocks share a row; any positive number will do
  float* partials;  // [row, part, 2], scratch; null if a row has one part
};

// Where a row finds its mask and its slope. A stride is 0 along an axis that broadcasts.
struct Broadcast {
  struct Axis {
    uint32_t extent, slope_stride;
    int64_t mask_stride;
  };
  int rank;
  Axis axes[kMaxAxes];  // innermost first
};

struct Mask {
  const void* data;  // or null
  DType dtype;       // floating or boolean
  int step;          // from one column to the next: 1, or 0 if they broadcast
};

struct ForwardParams {
  Rows rows;
  const void* x;
  void* y;
  float scale;
  Mask mask;
  Floats slopes;  // or absent
  Broadcast broadcast;
};

struct BackwardParams {
  Rows rows;
  const void *y, *d_y;
  void* d_x;
  float scale;
};

void forward(const ForwardParams& params, const Device& device);
void backward(const BackwardParams& params, const Device& device);

}  // namespace jax_ssm::softmax
