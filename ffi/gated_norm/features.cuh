// Which thread owns what. A block serves some rows of one group in turn, and a thread has the same features in each.
#pragma once

#include "common/any_vector.cuh"
#include "common/launch.cuh"
#include "common/ptx/prefetch.cuh"
#include "gated_norm/params.h"

namespace jax_ssm::gated_norm {

constexpr int kMaxThreads = 1024;

template <typename T, int kSize, int kVectors>
class ThreadFeatures {
 public:
  static constexpr int kFeatures = kSize * kVectors;

  // The thread's features of one row. Those past the group's end are zero.
  struct Packed {
    Vector<T, kSize> vectors[kVectors];

    __device__ __forceinline__ void to(float* values) const {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[i].to(values + i * kSize);
    }
  };

  static Grid grid(const Inputs& in) {
    return {int64_t{in.batch} * in.parts * in.groups, 32 * ceil_div(in.width, 32 * kFeatures)};
  }

  __device__ __forceinline__ explicit ThreadFeatures(const Inputs& in)
      : width_(in.width), group_(blockIdx.x % in.groups), step_(int64_t{in.parts} * in.groups * in.width) {
    const int part = blockIdx.x / in.groups % in.parts, b = blockIdx.x / in.groups / in.parts;
    at_ = ((int64_t{b} * in.rows + part) * in.groups + group_) * in.width;
    rows_left_ = ceil_div(int64_t{in.rows} - part, in.parts);
  }

  __device__ __forceinline__ bool has_row() const { return rows_left_ > 0; }
  __device__ __forceinline__ void next_row() { at_ += step_, --rows_left_; }

  __device__ __forceinline__ Packed load(const Floats& array) const {
    Packed packed = {};
    each([&](int i, int feature) { packed.vectors[i] = Vector<T, kSize>::load(row(array) + feature); });
    return packed;
  }

  __device__ __forceinline__ void prefetch_next(const Floats& array) const {
    if (rows_left_ > 1) each([&](int, int feature) { ptx::prefetch(row(array) + step_ + feature); });
  }

  __device__ __forceinline__ void store(const Floats& array, const float* values) const {
    each([&](int i, int feature) { Vector<T, kSize>::from(values + i * kSize).store(row(array) + feature); });
  }

  __device__ __forceinline__ void load_scale(const Floats& scale, float* values) const {
    AnyVector<kSize> loaded[kVectors] = {};
    each([&](int i, int feature) { loaded[i] = AnyVector<kSize>::load(scale, int64_t{group_} * width_ + feature); });
#pragma unroll
    for (int i = 0; i < kVectors; ++i) loaded[i].to(scale.dtype, values + i * kSize);
  }

  // Writes this block's row of a float32 array [block, n].
  __device__ __forceinline__ void store_partial_sums(const Floats& array, const float* values) const {
    float* own = static_cast<float*>(array.data) + int64_t{blockIdx.x} * width_;
    each([&](int i, int feature) { Vector<float, kSize>::from(values + i * kSize).store(own + feature); });
  }

 private:
  __device__ __forceinline__ T* row(const Floats& array) const { return static_cast<T*>(array.data) + at_; }

  template <typename F>
  __device__ __forceinline__ void each(F f) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (const int feature = (i * blockDim.x + threadIdx.x) * kSize; feature < width_) f(i, feature);
    }
  }

  int width_, group_, rows_left_;
  int64_t step_, at_;
};

// Calls `f` with a null pointer to the ThreadFeatures for the call. Those of aligned groups of up to 8,192 features are
// whole vectors, and all others are 16 single elements.
template <typename F, typename... Arrays>
void dispatch_features(const Inputs& in, F&& f, const Arrays&... others) {
  dispatch(in.x.dtype, [&]<typename T>(T) {
    constexpr int kSize = Vector<T>::kSize;
    using Common = ThreadFeatures<T, kSize, 8 / kSize>;
    const bool aligned = in.width % kSize == 0 && start_aligned(kSize, in.x, in.z, in.scale, others...);
    if (aligned && in.width <= kMaxThreads * Common::kFeatures) return f(static_cast<Common*>(nullptr));
    f(static_cast<ThreadFeatures<T, 1, 16>*>(nullptr));
  });
}

}  // namespace jax_ssm::gated_norm
