// total = x + multiplier * y, factor = 1 / sqrt(mean(total^2) + epsilon), and normed = total * factor * gain.
#include <array>
#include <tuple>

#include "add_norm/params.h"
#include "common/ptx/instructions.cuh"
#include "common/thread_features.cuh"
#include "common/thread_group.cuh"

namespace jax_ssm::add_norm {
namespace {

template <typename S>
__device__ __forceinline__ void load_gain(const S& features, const Constants& in, float* gain) {
  features.load_scale(in.scale, gain);
#pragma unroll
  for (int i = 0; i < S::kFeatures; ++i) {
    gain[i] += in.offset;
    if (fabsf(gain[i]) < in.least) gain[i] = in.least;
  }
}

// Grid: `parts` blocks for each batch index. Each takes every `parts`-th row.
// Warps: all alike. A thread holds its features of one row in registers while the block sums the squares.
// Shared memory: a word for each warp.
template <typename S>
__global__ void __launch_bounds__(S::kMostThreads, 1) add_norm_forward(const ForwardParams params) {
  const Constants& in = params.in;
  S features(in.shape);
  float gain[S::kFeatures];
  load_gain(features, in, gain);

  for (; features.warp_has_row(); features.next_row()) {
    const auto packed_x = features.template load<float>(params.x);
    typename S::template Packed<bfloat16> packed_y = {};
    if (params.y) packed_y = features.load(params.y), features.prefetch_next(params.y);
    features.template prefetch_next<float>(params.x);
    float total[S::kFeatures], y[S::kFeatures], squares = 0;
    packed_x.to(total), packed_y.to(y);
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) {
      total[i] += in.multiplier * y[i];
      squares += total[i] * total[i];
    }
    if (params.total) features.template store<float>(params.total, total);
    const float factor = rsqrtf(thread_group_sum(squares, features.lanes()) / in.shape.width + params.epsilon);
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) y[i] = total[i] * factor * gain[i];
    features.store(params.normed, y);
    if (threadIdx.x == 0) params.factor[features.index()] = factor;
  }
}

// Adds `kCount` terms to `sums`. Their loads are all in flight before the first is used.
template <int kCount, typename S>
__device__ __forceinline__ void add_terms(const S& features, const Floats* arrays, float* sums) {
  typename S::template Packed<bfloat16> packed[kCount] = {};
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if (arrays[k]) packed[k] = features.load(arrays[k]), features.prefetch_next(arrays[k]);
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    float term[S::kFeatures];
    packed[k].to(term);
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) sums[i] += term[i];
  }
}

// Grid: `parts` blocks for each batch index. Each takes every `parts`-th row.
// Warps: all alike. A thread holds its features of one row in registers, and sums their d_scale over its rows.
// Shared memory: a word for each warp.
template <typename S>
__global__ void __launch_bounds__(S::kMostThreads, 1) add_norm_backward(const BackwardParams params) {
  const Constants& in = params.in;
  S features(in.shape);
  float gain[S::kFeatures], d_scale[S::kFeatures] = {};
  load_gain(features, in, gain);

  for (; features.warp_has_row(); features.next_row()) {
    const auto packed_normed = features.load(params.normed);
    typename S::template Packed<float> packed_d_total = {};
    if (params.d_total) {
      packed_d_total = features.template load<float>(params.d_total);
      features.template prefetch_next<float>(params.d_total);
    }
    const float factor = params.factor[features.index()];
    const float d_factor = params.d_factor ? params.d_factor[features.index()] : 0.f;
    features.prefetch_next(params.normed);

    float normed[S::kFeatures], d_normed[S::kFeatures] = {}, d_x[S::kFeatures], along = 0;
    add_terms<kMostTerms>(features, params.d_normed, d_normed);
    packed_normed.to(normed), packed_d_total.to(d_x);
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) along += d_normed[i] * normed[i];
    along = (thread_group_sum(along, features.lanes()) + d_factor * factor) / in.shape.width;
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) {
      const float unit = normed[i] * ptx::reciprocal(gain[i]);
      d_scale[i] += d_normed[i] * unit;
      d_x[i] += factor * (d_normed[i] * gain[i] - unit * along);
    }
    if (params.d_x) features.template store<float>(params.d_x, d_x);
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) d_x[i] *= in.multiplier;
    if (params.d_y) features.store(params.d_y, d_x);
  }
  features.store_partial_sums(params.d_scale, d_scale);
}

// Calls `f` with a null pointer to the ThreadFeatures for the call. In aligned rows of up to 8,192 features they are
// two runs of 4, so that a warp's accesses are contiguous in both types. All others are 16 single elements.
template <typename F, typename... Arrays>
void dispatch_features(const Constants& in, F&& f, const Arrays&... arrays) {
  using Common = ThreadFeatures<bfloat16, 4, 2>;
  const bool aligned = in.shape.width % 4 == 0 && start_aligned(4, in.scale, arrays...);
  if (aligned && in.shape.width <= Common::kMostThreads * Common::kFeatures) return f(static_cast<Common*>(nullptr));
  f(static_cast<ThreadFeatures<bfloat16, 1, 16>*>(nullptr));
}

}  // namespace

void forward(const ForwardParams& params, const Device& device) {
  const auto start = [&]<typename S>(S*) { launch(add_norm_forward<S>, S::grid(params.in.shape), device, params); };
  dispatch_features(params.in, start, params.x, params.y, params.total, params.normed);
}

void backward(const BackwardParams& params, const Device& device) {
  const auto start = [&]<typename S>(S*) { launch(add_norm_backward<S>, S::grid(params.in.shape), device, params); };
  const auto with_terms = [&](const auto&... terms) {
    dispatch_features(params.in, start, params.normed, params.d_total, params.d_x, params.d_y, params.d_scale,
                      terms...);
  };
  std::apply(with_terms, std::to_array(params.d_normed));
}

}  // namespace jax_ssm::add_norm
