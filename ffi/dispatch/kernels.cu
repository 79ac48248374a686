// Copies each token to its rows, or adds its rows up in the order of its choices.
//
// Grid: a thread for each vector of each token, so each array crosses memory once. Threads share nothing.
#include "common/index.h"
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "dispatch/params.h"

namespace jax_ssm::dispatching {
namespace {

constexpr int kThreads = 256;
constexpr int kAtOnce = 8;  // the rows that a thread has in flight

// A thread's vector of a token, and the same vector of that token's rows.
template <typename T, int kSize>
class Column {
 public:
  __device__ __forceinline__ explicit Column(const Params& params)
      : params_(params), at_(flat(blockIdx.x, kThreads, threadIdx.x) * kSize), token_(at_ / params.width) {}

  __device__ __forceinline__ bool exists() const { return token_ < params_.tokens; }
  __device__ __forceinline__ T* of_token() const { return static_cast<T*>(params_.by_token.data) + at_; }

  // The rows of the choices from `first` on. Null where there is none.
  __device__ __forceinline__ void of_rows(int first, T* (&rows)[kAtOnce]) const {
    const int64_t count = flat(params_.tokens, params_.top_k, 0), column = at_ - token_ * params_.width;
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int place = first + j < params_.top_k ? params_.places[token_ * params_.top_k + first + j] : -1;
      T* row = static_cast<T*>(params_.by_row.data) + flat(place, params_.width, column);
      rows[j] = place >= 0 && place < count ? row : nullptr;
    }
  }

 private:
  const Params& params_;
  const int64_t at_, token_;
};

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) dispatch_forward(const __grid_constant__ Params params) {
  const Column<T, kSize> column(params);
  if (!column.exists()) return;
  const auto vector = Vector<T, kSize>::load(column.of_token());
  for (int first = 0; first < params.top_k; first += kAtOnce) {
    T* rows[kAtOnce];
    column.of_rows(first, rows);
#pragma unroll
    for (T* row : rows) {
      if (row) vector.store(row);
    }
  }
}

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) dispatch_combine(const __grid_constant__ Params params) {
  const Column<T, kSize> column(params);
  if (!column.exists()) return;
  float sums[kSize] = {};
  for (int first = 0; first < params.top_k; first += kAtOnce) {
    T* rows[kAtOnce];
    column.of_rows(first, rows);
    Vector<T, kSize> vectors[kAtOnce] = {};
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (rows[j]) vectors[j] = Vector<T, kSize>::load(rows[j]);
    }
#pragma unroll
    for (const auto& vector : vectors) {
      float values[kSize];
      vector.to(values);
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[i] += values[i];
    }
  }
  Vector<T, kSize>::from(sums).store(column.of_token());
}

template <typename T, int kSize>
void launch_columns(const Params& params, bool combines, const Device& device) {
  const int64_t blocks = ceil_div(int64_t{params.tokens} * (params.width / kSize), kThreads);
  launch(combines ? dispatch_combine<T, kSize> : dispatch_forward<T, kSize>, {blocks, kThreads}, device, params);
}

void move_rows(const Params& params, bool combines, const Device& device) {
  dispatch(params.by_token.dtype, [&]<typename T>(T) {
    const bool aligned = is_aligned(static_cast<T*>(params.by_token.data), params.width) &&
                         is_aligned(static_cast<T*>(params.by_row.data));
    (aligned ? launch_columns<T, Vector<T>::kSize> : launch_columns<T, 1>)(params, combines, device);
  });
}

}  // namespace

void to_rows(const Params& params, const Device& device) { move_rows(params, false, device); }
void to_tokens(const Params& params, const Device& device) { move_rows(params, true, device); }

}  // namespace jax_ssm::dispatching
