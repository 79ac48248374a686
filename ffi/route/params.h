// One call of the router.
#pragma once

#include "common/device.h"
#include "route/rule.h"

namespace jax_ssm::route {

// A bin is an expert, or after the last of them, the padding.
struct Params {
  Rule rule;
  int tokens, blocks;
  const float* logits;  // [tokens, count]
  const bool* real;     // [tokens], or null if none is padding
  int* experts;         // [tokens, top_k]
  float* weights;       // [tokens, top_k]
  int* places;          // [tokens, top_k]
  int* sizes;           // [count]
  int* counts;          // [blocks, count + 1], scratch: the choices that each block puts in each bin
};

struct Gradient {
  Rule rule;
  int tokens;
  const float* logits;     // [tokens, count]
  const int* experts;      // [tokens, top_k], distinct within a token
  const float* d_weights;  // [tokens, top_k]
  float* d_logits;         // [tokens, count]
};

void forward(const Params& params, const Device& device);
void backward(const Gradient& params, const Device& device);

}  // namespace jax_ssm::route
