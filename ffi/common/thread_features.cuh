// Which thread owns what in a norm. A thread group serves some rows of one group in turn, and a thread has the same
// features in each. A thread group is the whole block or, if the group is narrow, an aligned run of a warp's lanes.
#pragma once

#include "common/any_vector.cuh"
#include "common/launch.cuh"
#include "common/norm_shape.h"
#include "common/ptx/prefetch.cuh"

namespace jax_ssm {

template <typename T, int kSize, int kVectors, bool kNarrow = false>
class ThreadFeatures {
 public:
  static constexpr int kFeatures = kSize * kVectors;
  static constexpr int kMostThreads = kNarrow ? 128 : 1024;

  // The thread's features of one row. Those past the group's end are zero.
  template <typename U>
  struct Packed {
    Vector<U, kSize> vectors[kVectors];

    __device__ __forceinline__ void to(float* values) const {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[i].to(values + i * kSize);
    }
  };

  static Grid grid(const NormShape& in) {
    const int64_t thread_groups = int64_t{in.batch} * in.parts * in.groups;
    if (kNarrow) return {ceil_div(thread_groups, kMostThreads / narrow_lanes(in.width)), kMostThreads};
    return {thread_groups, 32 * ceil_div(in.width, 32 * kFeatures)};
  }

  __device__ __forceinline__ explicit ThreadFeatures(const NormShape& in)
      : width_(in.width), index_step_(int64_t{in.parts} * in.groups), step_(index_step_ * in.width) {
    lanes_ = kNarrow ? narrow_lanes(width_) : 0;
    const uint32_t index = thread_group();
    const int part = index / in.groups % in.parts, b = index / in.groups / in.parts;
    group_ = index % in.groups;
    index_ = (int64_t{b} * in.rows + part) * in.groups + group_;
    at_ = index_ * in.width;
    exists_ = !kNarrow || b < in.batch;
    rows_left_ = exists_ ? ceil_div(int64_t{in.rows} - part, in.parts) : 0;
  }

  // The size of the thread group.
  __device__ __forceinline__ int lanes() const { return kNarrow ? lanes_ : blockDim.x; }

  // A warp's thread groups make their sums together, so one that has no row goes on until none has.
  __device__ __forceinline__ bool warp_has_row() const { return kNarrow ? __any_sync(~0u, has_row()) : rows_left_ > 0; }
  __device__ __forceinline__ bool has_row() const { return !kNarrow || rows_left_ > 0; }
  __device__ __forceinline__ void next_row() { index_ += index_step_, at_ += step_, --rows_left_; }

  // Of the row's group, in an array [b, r, h].
  __device__ __forceinline__ int64_t index() const { return index_; }

  template <typename U = T>
  __device__ __forceinline__ Packed<U> load(const Floats& array) const {
    Packed<U> packed = {};
    if (!has_row()) return packed;
    each([&](int i, int feature) { packed.vectors[i] = Vector<U, kSize>::load(row<U>(array) + feature); });
    return packed;
  }

  template <typename U = T>
  __device__ __forceinline__ void prefetch_next(const Floats& array) const {
    if (rows_left_ > 1) each([&](int, int feature) { ptx::prefetch(row<U>(array) + step_ + feature); });
  }

  template <typename U = T>
  __device__ __forceinline__ void store(const Floats& array, const float* values) const {
    each([&](int i, int feature) { Vector<U, kSize>::from(values + i * kSize).store(row<U>(array) + feature); });
  }

  __device__ __forceinline__ void load_scale(const Floats& scale, float* values) const {
    AnyVector<kSize> loaded[kVectors] = {};
    each([&](int i, int feature) { loaded[i] = AnyVector<kSize>::load(scale, int64_t{group_} * width_ + feature); });
#pragma unroll
    for (int i = 0; i < kVectors; ++i) loaded[i].to(scale.dtype, values + i * kSize);
  }

  // Writes this thread group's row of a float32 array [thread group, n].
  __device__ __forceinline__ void store_partial_sums(const Floats& array, const float* values) const {
    if (!exists_) return;
    float* own = static_cast<float*>(array.data) + int64_t{thread_group()} * width_;
    each([&](int i, int feature) { Vector<float, kSize>::from(values + i * kSize).store(own + feature); });
  }

 private:
  __host__ __device__ static int narrow_lanes(int width) {
    int lanes = 1;
    while (lanes * kFeatures < width) lanes *= 2;
    return lanes;
  }

  __device__ __forceinline__ uint32_t thread_group() const {
    return kNarrow ? blockIdx.x * (kMostThreads / lanes()) + threadIdx.x / lanes() : blockIdx.x;
  }

  template <typename U>
  __device__ __forceinline__ U* row(const Floats& array) const {
    return static_cast<U*>(array.data) + at_;
  }

  template <typename F>
  __device__ __forceinline__ void each(F f) const {
    const int lane = kNarrow ? threadIdx.x & (lanes() - 1) : threadIdx.x;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (const int feature = (i * lanes() + lane) * kSize; feature < width_) f(i, feature);
    }
  }

  int width_, lanes_, group_, rows_left_;
  bool exists_;
  int64_t index_step_, step_, index_, at_;
};

}  // namespace jax_ssm
