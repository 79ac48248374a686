// One token's vector times a narrow tile of a matrix, by one block, at the speed of reading the tile.
//
// A thread has one 16-byte vector of the tile's columns, in every so many rows. It copies those into stages of its own
// and multiplies them itself, so only the input and the final sums pass between threads.
#pragma once

#include <algorithm>

#include "common/index.h"
#include "common/launch.cuh"
#include "common/ptx/instructions.cuh"
#include "common/vector.cuh"

namespace jax_ssm::experts_step {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kVectorBytes = 16;
constexpr int kDepth = 4;  // a thread's vectors in one stage
constexpr int kStageBytes = kDepth * kThreads * kVectorBytes;
constexpr int kMaxStages = 8;
constexpr int kMaxLanes = 8, kMaxColumns = kMaxLanes * kVectorBytes / 2;
constexpr int kMaxWindow = 6 * kDepth * kThreads;  // the input's features in shared memory; whole stages of any tile
constexpr int kSumBytes = kWarps * kMaxColumns * sizeof(float);

// How a kernel cuts its matrices into tiles. Shared memory holds the warps' sums, the window, and the stages.
struct Tiling {
  int lanes;   // the vectors in a row of a tile: 2, 4 or 8
  int window;  // features
  int stages;

  // The widest tiles that still keep the card busy. `count` gives the number of blocks for a tile's width in bytes.
  template <typename Count>
  static Tiling of(int rows, int stages, const Device& device, Count count) {
    int lanes = kMaxLanes;
    while (lanes > 2 && 10 * count(lanes * kVectorBytes) < 9 * device.multiprocessors) lanes /= 2;
    const int stage_rows = kDepth * kThreads / lanes, steps = ceil_div(rows, stage_rows);
    return {lanes, std::min(steps * stage_rows, kMaxWindow), std::min(stages, steps)};
  }

  __host__ __device__ int bytes() const { return lanes * kVectorBytes; }
  __host__ __device__ int stages_start() const { return kSumBytes + window * sizeof(float); }
  int shared_bytes() const { return stages_start() + stages * kStageBytes; }
};

// An input that an earlier kernel has left in scratch.
template <int kLoads>
struct Stored {
  using Loaded = Vector<float>;
  static constexpr int kAtOnce = kLoads;  // that a thread has in flight
  const float* x;

  __device__ __forceinline__ Loaded load(int feature) const { return Loaded::load(x + feature); }
  __device__ __forceinline__ Vector<float> convert(const Loaded& loaded) const { return loaded; }
};

__device__ __forceinline__ float* window_memory() { return reinterpret_cast<float*>(shared_memory() + kSumBytes); }

// Brings a product's input into shared memory, a window at a time. `Source` gives four features at a time.
template <typename Source>
class Window {
 public:
  // Starts the first loads. They would otherwise queue behind the matrix's.
  __device__ __forceinline__ Window(Source& source, const Tiling& tiling, int features)
      : source_(source), size_(tiling.window), features_(features) {
    load(0, 4 * threadIdx.x);
  }

  // The whole block calls it, for each window in turn. Past the last feature the window holds zeros.
  __device__ __forceinline__ void fill(int first) {
    if (first > 0) __syncthreads();
    for (int start = 4 * threadIdx.x; start < size_; start += Source::kAtOnce * kSpan) {
      if (first > 0 || start >= kSpan) load(first, start);
#pragma unroll
      for (int i = 0; i < Source::kAtOnce; ++i) {
        if (const int at = start + i * kSpan; at < size_) source_.convert(loaded_[i]).store(window_memory() + at);
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kSpan = 4 * kThreads;

  __device__ __forceinline__ void load(int first, int start) {
#pragma unroll
    for (int i = 0; i < Source::kAtOnce; ++i) {
      const int at = start + i * kSpan;
      loaded_[i] = {};
      if (at < size_ && first + at < features_) loaded_[i] = source_.load(first + at);
    }
  }

  Source& source_;
  const int size_, features_;
  typename Source::Loaded loaded_[Source::kAtOnce];
};

// `RowAt` gives the address of a row of the matrix, so the rows may come from several matrices.
template <typename RowAt>
class Product {
 public:
  // Starts to fill the stages. The tile starts at `first_byte` of each row, and ends at `row_bytes` if not before.
  __device__ __forceinline__ Product(const Tiling& tiling, int rows, int first_byte, int row_bytes, RowAt row_at)
      : tiling_(tiling),
        row_at_(row_at),
        rows_(rows),
        spacing_(kThreads / tiling.lanes),
        first_row_(threadIdx.x / tiling.lanes),
        byte_(first_byte + threadIdx.x % tiling.lanes * kVectorBytes),
        has_columns_(byte_ < row_bytes) {
    for (int stage = 0; stage < tiling.stages; ++stage) start_copies(stage, stage);
  }

  // Thread i gets the product with the tile's column i, if there is one.
  template <typename Source>
  __device__ __forceinline__ float times(Window<Source>& window, DType dtype) const {
    float sums[8] = {};
    for (int step = 0, stage = 0, in_window = 0; step * stage_rows() < rows_; ++step) {
      if (in_window == 0) window.fill(step * stage_rows());
      wait_for_oldest<kMaxStages>();
      if (dtype == DType::kBfloat16) {
        accumulate<bfloat16>(stage, in_window, sums);
      } else if (dtype == DType::kFloat16) {
        accumulate<float16>(stage, in_window, sums);
      } else {
        accumulate<float>(stage, in_window, sums);
      }
      start_copies(step + tiling_.stages, stage);
      stage = stage + 1 < tiling_.stages ? stage + 1 : 0;
      in_window = in_window + stage_rows() < tiling_.window ? in_window + stage_rows() : 0;
    }
    return add_up(sums, kVectorBytes / size_of(dtype));
  }

 private:
  __device__ __forceinline__ int stage_rows() const { return kDepth * spacing_; }

  __device__ __forceinline__ char* slot(int stage, int i) const {
    return shared_memory() + tiling_.stages_start() + stage * kStageBytes + (i * kThreads + threadIdx.x) * kVectorBytes;
  }

  // What lies outside the matrix becomes zero. Past the last step, the group of copies is empty.
  __device__ __forceinline__ void start_copies(int step, int stage) const {
    if (step * stage_rows() < rows_) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int row = step * stage_rows() + i * spacing_ + first_row_;
        const bool exists = has_columns_ && row < rows_;
        ptx::copy_async_wide(slot(stage, i), row_at_(exists ? row : 0) + (exists ? byte_ : 0), exists);
      }
    }
    ptx::commit_copies();
  }

  // The instruction takes only a constant.
  template <int kStages>
  __device__ __forceinline__ void wait_for_oldest() const {
    if constexpr (kStages > 1) {
      if (tiling_.stages < kStages) return wait_for_oldest<kStages - 1>();
    }
    ptx::wait_copies<kStages - 1>();
  }

  template <typename T>
  __device__ __forceinline__ void accumulate(int stage, int in_window, float (&sums)[8]) const {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const float x = window_memory()[in_window + i * spacing_ + first_row_];
      float values[Vector<T>::kSize];
      Vector<T>::load(reinterpret_cast<const T*>(slot(stage, i))).to(values);
#pragma unroll
      for (int j = 0; j < Vector<T>::kSize; ++j) sums[j] = fmaf(x, values[j], sums[j]);
    }
  }

  // A vector has `size` columns.
  __device__ __forceinline__ float add_up(float (&sums)[8], int size) const {
    float* of_warps = reinterpret_cast<float*>(shared_memory());
    const int lane = threadIdx.x % 32;
    for (int step = 16; step >= tiling_.lanes; step /= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, step);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (lane < tiling_.lanes && j < size) of_warps[threadIdx.x / 32 * kMaxColumns + lane * size + j] = sums[j];
    }
    __syncthreads();
    float total = 0.f;
    if (static_cast<int>(threadIdx.x) < tiling_.lanes * size) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) total += of_warps[warp * kMaxColumns + threadIdx.x];
    }
    return total;
  }

  const Tiling& tiling_;
  const RowAt row_at_;
  const int rows_, spacing_, first_row_, byte_;
  const bool has_columns_;
};

}  // namespace jax_ssm::experts_step
