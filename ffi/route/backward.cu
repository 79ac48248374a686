// The gradient of the logits, from that of the chosen experts' weights.
//
// A weight is a score over a divisor: the sum of the chosen scores, that of all the scores, or 1. So its logarithm
// moves with the logarithm of its own score, and against each score in the divisor by that score's share of it.
//
// Grid: a warp for each token. Warps share nothing.
#include "common/index.h"
#include "common/launch.cuh"
#include "route/choose.cuh"
#include "route/params.h"

namespace jax_ssm::route {
namespace {

constexpr int kGradientWarps = 8;

__global__ void __launch_bounds__(32 * kGradientWarps) route_backward(const __grid_constant__ Gradient params) {
  const int lane = threadIdx.x % 32, token = blockIdx.x * kGradientWarps + threadIdx.x / 32;
  if (token >= params.tokens) return;
  Rule rule = params.rule;
  rule.scale = 1.f;
  const bool chosen = lane < rule.top_k, over_all = !rule.sigmoid && !rule.normalize;
  const int64_t pair = flat(token, rule.top_k, lane);
  const int expert = chosen ? min(max(params.experts[pair], 0), rule.count - 1) : 0;
  const float* logits = params.logits + flat(token, rule.count, 0);
  float* d_logits = params.d_logits + flat(token, rule.count, 0);

  const float share = weigh(rule, logits, expert);
  const float own = chosen ? params.rule.scale * params.d_weights[pair] * share : 0.f, total = warp_sum(own);
  const Softmax softmax = over_all ? Softmax(logits, rule.count) : Softmax();
  for (int i = lane; i < rule.count; i += 32) d_logits[i] = over_all ? -total * softmax(logits[i]) : 0.f;
  __syncwarp();
  const float d_log_score = over_all || rule.normalize ? own - total * share : own;
  if (chosen) d_logits[expert] = rule.sigmoid ? d_log_score * sigmoid(-logits[expert]) : d_log_score;
}

}  // namespace

void backward(const Gradient& params, const Device& device) {
  launch(route_backward, {ceil_div(params.tokens, kGradientWarps), 32 * kGradientWarps}, device, params);
}

}  // namespace jax_ssm::route
