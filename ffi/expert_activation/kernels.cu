// The experts' activation times the routing weight, and its gradients.
//
// Grid: a warp for each choice. It finds its row through `places`, so the weights and their gradients stay in the
// order of the tokens. Warps share nothing.
#include "common/index.h"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/vector.cuh"
#include "expert_activation/params.h"

namespace jax_ssm::expert_activation {
namespace {

constexpr int kWarps = 8;

// A lane takes kSize outputs at a time, so that a warp's stores are contiguous: one vector of `y`, or one of `d_x`.
template <typename T, int kVector, bool kGated, bool kBackward>
__device__ __forceinline__ float activate_row(const Params& params, int row, float weight) {
  constexpr int kInputs = kGated ? 2 : 1;
  constexpr int kSize = kBackward && kVector > 1 ? kVector / kInputs : kVector;
  using Part = Vector<T, kVector>;
  float d_weight = 0.f;
  for (int column = threadIdx.x % 32 * kSize; column < params.hidden; column += 32 * kSize) {
    const int64_t at = flat(row, params.hidden, column);
    float x[kInputs * kSize], y[kSize];
#pragma unroll
    for (int j = 0; j < kInputs * kSize; j += kVector) {
      Part::load(static_cast<const T*>(params.x.data) + kInputs * at + j).to(x + j);
    }
    if (kBackward) Vector<T, kSize>::load(static_cast<const T*>(params.y.data) + at).to(y);

#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float &gate = x[kInputs * i], &up = x[kInputs * i + kInputs - 1];
      const float first = kGated ? silu(gate) : relu(up), second = kGated ? up : first;
      if constexpr (kBackward) {  // the gradients take the place of `x`
        const float d_product = weight * y[i];
        d_weight = fmaf(y[i], first * second, d_weight);
        if (kGated) gate = d_product * second * silu_slope(gate);
        up = d_product * (kGated ? first : 2.f * first);
      } else {
        y[i] = weight * first * second;
      }
    }

    if constexpr (kBackward) {
#pragma unroll
      for (int j = 0; j < kInputs * kSize; j += kVector) {
        Part::from(x + j).store(static_cast<T*>(params.d_x.data) + kInputs * at + j);
      }
    } else {
      Part::from(y).store(static_cast<T*>(params.y.data) + at);
    }
  }
  return d_weight;
}

template <typename T, int kSize, bool kBackward>
__global__ void __launch_bounds__(32 * kWarps) expert_activation(const __grid_constant__ Params params) {
  const int64_t choice = flat(blockIdx.x, kWarps, threadIdx.x / 32);
  if (choice >= params.rows) return;
  const int row = params.places[choice];
  const float weight = params.weights[choice];
  float d_weight = 0.f;
  if (row >= 0 && row < params.rows) {
    d_weight = params.gated ? activate_row<T, kSize, true, kBackward>(params, row, weight)
                            : activate_row<T, kSize, false, kBackward>(params, row, weight);
  }
  if constexpr (kBackward) {
    d_weight = warp_sum(d_weight);
    if (threadIdx.x % 32 == 0) params.d_weights[choice] = d_weight;
  }
}

template <typename T, int kSize>
void launch_rows(const Params& params, const Device& device) {
  const auto kernel = params.d_x ? expert_activation<T, kSize, true> : expert_activation<T, kSize, false>;
  launch(kernel, {ceil_div(int64_t{params.rows}, kWarps), 32 * kWarps}, device, params);
}

}  // namespace

void serve(const Params& params, const Device& device) {
  dispatch(params.x.dtype, [&]<typename T>(T) {
    const auto aligned = [&](const Floats& array) { return is_aligned(static_cast<T*>(array.data), params.hidden); };
    const bool vectors = aligned(params.x) && aligned(params.y) && aligned(params.d_x);
    (vectors ? launch_rows<T, Vector<T>::kSize> : launch_rows<T, 1>)(params, device);
  });
}

}  // namespace jax_ssm::expert_activation
