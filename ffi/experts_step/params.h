// One decoding step of a mixture of experts. All scratch is float32.
#pragma once

#include "common/device.h"
#include "common/dtype.h"
#include "common/upcoming.h"
#include "route/rule.h"

namespace jax_ssm::experts_step {

constexpr int kMultiple = 8;  // of every width, and of the number of experts

// A matrix that every token reads, and where its products go.
struct Dense {
  Floats kernel;  // [width, columns]; may be absent
  int columns;
  float* y;  // [tokens, columns], scratch
};

// The first kernel: the norm, and all the products that need no routing.
struct Input {
  int tokens, width;
  Floats x;      // [tokens, width]
  Floats scale;  // [width]; without it there is no norm
  float epsilon;
  float offset;  // added to the scale
  Dense router, shared_gate, shared_up, latent;
  Floats gate_kernel;  // [width], of the sigmoid on the shared expert; may be absent
  float* gate;         // [tokens], scratch: that sigmoid, or 1
  float* normed;       // [tokens, width], scratch
};

// The second: the activations of the chosen experts times their weights, and that of the shared expert times its gate.
struct Up {
  int tokens, width, hidden;
  bool gated;
  route::Rule rule;
  const float* logits;  // [tokens, experts]
  const float* x;       // [tokens, width]
  Floats kernel;        // [experts, width, hidden], or if gated [experts, width, hidden, 2]
  float* y;             // [tokens, stride], of which it writes [top_k, hidden]
  int stride;

  int shared;                                   // the shared expert's inner width, or 0
  const float *shared_gate, *shared_up, *gate;  // as in Input
  float* shared_y;                              // [tokens, shared_stride], of which it writes [shared]
  int shared_stride;
};

// The last: a token's activations times the chosen experts' matrices and the shared one, as one long sum.
struct Down {
  int tokens, width, hidden, shared;
  route::Rule rule;
  const float* logits;   // [tokens, experts]; if null, there is one expert and no choice
  const float* x;        // [tokens, top_k * hidden + shared]
  Floats kernel;         // [experts, hidden, width]
  Floats shared_kernel;  // [shared, width], of the same type
  DType rounding;        // what the sum is rounded to before the residual is added
  float multiplier;      // of the rounded sum
  Floats residual;       // [tokens, width]; may be absent
  Floats y;              // [tokens, stride], of which it writes [width]
  int stride;
  Upcoming upcoming;
};

void run(const Input& params, const Device& device);
void run(const Up& params, const Device& device);
void run(const Down& params, const Device& device);

}  // namespace jax_ssm::experts_step
