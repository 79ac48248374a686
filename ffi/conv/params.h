// The arguments of the convolution's kernels. docs/kernels/conv.md explains how they divide the work.
#pragma once

#include "common/device.h"
#include "common/dtype.h"
#include "common/sequences.h"

namespace jax_ssm::conv {

constexpr int kMaxWidth = 8;

struct Inputs {
  Sequences sequences;
  int width, channels;  // k and d
  int stride;           // of x, from one token to the next
  bool silu;
  Floats x;       // [token, d], from the first column of the window on
  Floats weight;  // [k, d]
  Floats bias;    // [d], or absent
  Floats state;   // [m, k - 1, d], or absent
};

struct ForwardParams {
  Inputs in;
  Floats y;      // [token, d], in the type of x; `step` can do without
  Floats state;  // [m, k - 1, d], or absent; may be in.state
};

struct BackwardParams {
  Inputs in;
  Floats d_y;       // [token, d], in the type of x
  Floats d_final;   // [sequence, k - 1, d], or absent
  Floats d_x;       // [token, d], in the type of x; absent, as are d_weight and d_bias, if only d_state is wanted
  Floats d_state;   // [sequence, k - 1, d], or absent
  int parts;        // how many partial sums a row has; any positive number will do
  float* d_weight;  // [b, parts, k, d]
  float* d_bias;    // [b, parts, d], or null
};

// For a few tokens, or for the final state alone. Only this kernel can store a state after each token.
void step(const ForwardParams& params, const Device& device);

// For any number of tokens.
void forward(const ForwardParams& params, const Device& device);
void backward(const BackwardParams& params, const Device& device);

}  // namespace jax_ssm::conv
