// A query's partial result, over some of its keys, and how partial results merge into the output.
#pragma once

#include <cfloat>

#include "attention/features.cuh"
#include "attention/rows.cuh"

namespace jax_ssm::attention {

// Logits are in base 2, and a weight is exp2(logit - baseline). The baseline is the largest logit, or 0 while there is
// none, which avoids subtracting -inf from itself.
__device__ __forceinline__ float baseline(float max_logit) { return max_logit == -INFINITY ? 0.f : max_logit; }

// A bias or a sink as a logit. It stays finite if it was, since additive masks are often the lowest float32.
__device__ __forceinline__ float to_base_2(float x) {
  const float logit = __fmul_rn(kLog2E, x);
  return fabsf(logit) == INFINITY && fabsf(x) != INFINITY ? copysignf(FLT_MAX, x) : logit;
}

// The largest logit, the total of the weights, and eight features of the weighted sum of values.
struct alignas(8) Partial {
  float max_logit = -INFINITY, total = 0.f;
  Features sums = {};

  // Merges part(0) to part(kCount - 1).
  template <int kCount, typename F>
  __device__ __forceinline__ static Partial sum_of(F part) {
    Partial parts[kCount], sum;
#pragma unroll
    for (int n = 0; n < kCount; ++n) parts[n] = part(n), sum.max_logit = fmaxf(sum.max_logit, parts[n].max_logit);
#pragma unroll
    for (const Partial& each : parts) {
      const float weight = ptx::exp2(each.max_logit - baseline(sum.max_logit));
      sum.total += weight * each.total;
      sum.sums = Features::of([&](int i) { return sum.sums.at[i] + weight * each.sums.at[i]; });
    }
    return sum;
  }
};

// The total that marks a query's output: 0 gives zeros and NaN gives NaN, whatever the sums hold.
__device__ __forceinline__ float final_total(const Params& p, const Row& row, int token, int head, float total) {
  return !row.attends(p, token, head) ? 0.f : row.overruns(p, token) ? not_a_number() : total;
}

__device__ __forceinline__ float sink_weight(const Params& p, int head, float max_logit) {
  return p.sinks ? ptx::exp2(to_base_2(p.sinks[head]) - max_logit) : 0.f;
}

// The factor that turns a query's sums into its output: the softmax's denominator with its sink, and the scales.
__device__ __forceinline__ float output_factor(const Params& p, int head, int group, float max_logit, float total) {
  const float sink = sink_weight(p, head, max_logit);
  return p.cache.scales[kValue].factor(group) * p.out_scale.factor() * ptx::reciprocal(total + sink);
}

__device__ __forceinline__ Features output_of(const Params& p, const Partial& whole, int head, int group) {
  const float factor = output_factor(p, head, group, whole.max_logit, whole.total);
  return Features::of([&](int i) { return whole.total == 0.f ? 0.f : whole.sums.at[i] * factor; });
}

// `query` counts tokens and heads within the row.
__device__ __forceinline__ int64_t output_offset(const Params& p, const Span& row, int query, int feature) {
  return flat(row.first * p.heads() + query, p.head_size, feature);
}

// `slot` is 2 * split, plus 0 or 1; see Partials.
__device__ __forceinline__ void write_partial(const Params& p, const Partial& part, int slot, int query, int feature) {
  const int i = slot * p.tokens * p.heads() + query;
  if (feature == 0) p.partials.totals[i] = {part.max_logit, part.total};
  store_features<false>(part.sums, p.partials.sums, DType::kFloat32, i * p.head_size + feature);
}

__device__ __forceinline__ Partial read_partial(const Params& p, int slot, int query, int feature) {
  const int i = slot * p.tokens * p.heads() + query;
  const float2 totals = p.partials.totals[i];
  return {totals.x, totals.y, load_features(p.partials.sums, DType::kFloat32, i * p.head_size + feature)};
}

}  // namespace jax_ssm::attention
