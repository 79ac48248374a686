#include "common/launch.cuh"
#include "common/vector.cuh"
#include "scale_shift/params.h"

namespace jax_ssm::scale_shift {
namespace {

constexpr int kThreads = 256;

// Grid: a thread for each 16-byte vector of x.
// Warps: all alike.
// Shared memory: none.
template <typename T>
__global__ void __launch_bounds__(kThreads) scale_shift_forward(const Params params) {
  constexpr int kSize = Vector<T>::kSize;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize;
  if (first >= params.size) return;
  const T* x = static_cast<const T*>(params.x.data) + first;
  T* y = static_cast<T*>(params.y.data) + first;
  const float scale = *params.scale, shift = *params.shift;
  const int count = params.size - first < kSize ? params.size - first : kSize;
  const bool whole = count == kSize && is_aligned(x) && is_aligned(y);

  float values[kSize];
  (whole ? Vector<T>::load(x) : Vector<T>::load_some(x, count)).to(values);
#pragma unroll
  for (float& value : values) value = fmaf(value, scale, shift);
  if (whole) {
    Vector<T>::from(values).store(y);
  } else {
    Vector<T>::from(values).store_some(y, count);
  }
}

}  // namespace

void forward(const Params& params, const Device& device) {
  dispatch(params.x.dtype, [&]<typename T>(T) {
    launch(scale_shift_forward<T>, {ceil_div(params.size, kThreads * Vector<T>::kSize), kThreads}, device, params);
  });
}

}  // namespace jax_ssm::scale_shift
