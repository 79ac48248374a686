// y = x * silu(z) * r * scale, with r = 1 / sqrt(mean(v^2) + epsilon). v is x * silu(z), or x if the norm comes
// before the gate.
#include "common/math.cuh"
#include "common/thread_features.cuh"
#include "common/thread_group.cuh"
#include "gated_norm/params.h"

namespace jax_ssm::gated_norm {
namespace {

// Grid: `parts` thread groups for each batch index and group. Each takes every `parts`-th row.
// Warps: all alike. A thread holds its features of one row in registers while its thread group sums the squares.
// Shared memory: a word for each warp and each sum over the group.
template <typename S>
__global__ void __launch_bounds__(S::kMostThreads, 1) gated_norm_forward(const ForwardParams params) {
  const Inputs& in = params.in;
  S features(in.shape);
  float scale[S::kFeatures];
  features.load_scale(in.scale, scale);

  for (; features.warp_has_row(); features.next_row()) {
    const auto packed_x = features.load(in.x), packed_z = features.load(in.z);
    features.prefetch_next(in.x), features.prefetch_next(in.z);
    float x[S::kFeatures], z[S::kFeatures], y[S::kFeatures], squares = 0;
    packed_x.to(x), packed_z.to(z);
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) {
      y[i] = x[i] * silu(z[i]);
      const float v = in.norm_before_gate ? x[i] : y[i];
      squares += v * v;
    }
    const float r = rsqrtf(thread_group_sum(squares, features.lanes()) / in.shape.width + in.epsilon);
    if (!features.has_row()) continue;
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) y[i] = y[i] * r * scale[i];
    features.store(params.y, y);
  }
}

// Grid: `parts` thread groups for each batch index and group. Each takes every `parts`-th row.
// Warps: all alike. A thread holds its features of one row in registers, and sums their d_scale over its rows.
// Shared memory: a word for each warp and each sum over the group.
template <typename S>
__global__ void __launch_bounds__(S::kMostThreads, 1) gated_norm_backward(const BackwardParams params) {
  const Inputs& in = params.in;
  S features(in.shape);
  float scale[S::kFeatures], d_scale[S::kFeatures] = {};
  features.load_scale(in.scale, scale);

  for (; features.warp_has_row(); features.next_row()) {
    const auto packed_x = features.load(in.x), packed_z = features.load(in.z), packed_d_y = features.load(params.d_y);
    features.prefetch_next(in.x), features.prefetch_next(in.z), features.prefetch_next(params.d_y);
    float x[S::kFeatures], z[S::kFeatures], d_y[S::kFeatures];
    packed_x.to(x), packed_z.to(z), packed_d_y.to(d_y);

    float sums[2] = {};  // of v^2, and of the cotangent of r
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) {
      const float gated = x[i] * silu(z[i]), v = in.norm_before_gate ? x[i] : gated;
      sums[0] += v * v;
      sums[1] += d_y[i] * gated * scale[i];
    }
    thread_group_sums(sums, features.lanes());
    if (!features.has_row()) continue;
    const float r = rsqrtf(sums[0] / in.shape.width + in.epsilon);
    const float through_r = -(sums[1] * r) * r * r / in.shape.width;  // times v, the cotangent that v gets through r

    if (params.y) {
      float y[S::kFeatures];
#pragma unroll
      for (int i = 0; i < S::kFeatures; ++i) y[i] = x[i] * silu(z[i]) * r * scale[i];
      features.store(params.y, y);
    }
    float d_x[S::kFeatures], d_z[S::kFeatures];
#pragma unroll
    for (int i = 0; i < S::kFeatures; ++i) {
      const float gate = silu(z[i]), gated = x[i] * gate;
      const float d_gated = d_y[i] * r * scale[i] + (in.norm_before_gate ? 0.f : through_r * gated);
      d_x[i] = d_gated * gate + (in.norm_before_gate ? through_r * x[i] : 0.f);
      d_z[i] = d_gated * x[i] * silu_slope(z[i]);
      d_scale[i] += d_y[i] * r * gated;
    }
    features.store(params.d_x, d_x), features.store(params.d_z, d_z);
  }
  features.store_partial_sums(params.d_scale, d_scale);
}

// Calls `f` with a null pointer to the ThreadFeatures for the call. Those of aligned groups of up to 8,192 features are
// whole vectors, and all others are 16 single elements.
template <typename F, typename... Arrays>
void dispatch_features(const Inputs& in, F&& f, const Arrays&... others) {
  dispatch(in.x.dtype, [&]<typename T>(T) {
    constexpr int kSize = Vector<T>::kSize;
    using Common = ThreadFeatures<T, kSize, 8 / kSize>;
    const bool aligned = in.shape.width % kSize == 0 && start_aligned(kSize, in.x, in.z, in.scale, others...);
    const bool narrow = in.shape.width <= 32 * Common::kFeatures &&
                        int64_t{in.shape.batch} * in.shape.parts * in.shape.groups <= INT_MAX;
    if (aligned && narrow) return f(static_cast<ThreadFeatures<T, kSize, 8 / kSize, true>*>(nullptr));
    if (aligned && in.shape.width <= Common::kMostThreads * Common::kFeatures) return f(static_cast<Common*>(nullptr));
    f(static_cast<ThreadFeatures<T, 1, 16>*>(nullptr));
  });
}

}  // namespace

void forward(const ForwardParams& params, const Device& device) {
  const auto start = [&]<typename S>(S*) { launch(gated_norm_forward<S>, S::grid(params.in.shape), device, params); };
  dispatch_features(params.in, start, params.y);
}

void backward(const BackwardParams& params, const Device& device) {
  const auto start = [&]<typename S>(S*) { launch(gated_norm_backward<S>, S::grid(params.in.shape), device, params); };
  dispatch_features(params.in, start, params.d_y, params.d_x, params.d_z, params.d_scale, params.y);
}

}  // namespace jax_ssm::gated_norm
