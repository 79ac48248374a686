// How rows are divided among threads, in both passes.
//
// A row is a body of aligned 16-byte vectors between two edges of lone elements. A team of threads serves one part of a
// row. It takes the part's vectors in batches, and in the first part its first threads take a lone element each.
#pragma once

#include <algorithm>
#include <bit>

#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/vector.cuh"
#include "softmax/params.h"

namespace jax_ssm::softmax {

constexpr int kVectors = 4;  // of a thread, in one batch
constexpr int kMaxThreads = 768, kLongTeam = 384, kSharedBlock = 128;

// A row in several parts needs two launches: one leaves each part's sums in Rows::partials, and one reads them all.
enum class Phase { kWhole, kPartials, kFinish };

template <typename Params>
struct Launch {
  Params params;
  int team;     // threads: a power of two up to 32, several teams to a block, or else the whole block
  int batches;  // of each part
  Phase phase;
};

template <typename T, typename Params>
void launch_rows(void (*kernel)(Launch<Params>), const Params& params, const Device& device) {
  constexpr int kSize = Vector<T>::kSize;
  const Rows& rows = params.rows;
  const int vectors = std::max(1, ceil_div(rows.width / kSize, rows.parts)), threads = ceil_div(vectors, kVectors);
  const int batches = threads <= kMaxThreads ? 1 : ceil_div(threads, kLongTeam);
  // A small team still has a thread for each lone element, and reads whole cache lines.
  const int fewest = rows.width % kSize ? std::min(rows.width, 2 * kSize) : std::min(vectors, 8);
  const unsigned needed = std::max(ceil_div(threads, batches), fewest);
  const int team = needed <= 32 ? std::bit_ceil(needed) : 32 * ceil_div(needed, 32);
  const int block = team <= 32 ? kSharedBlock : team;
  const Grid grid = {ceil_div(int64_t{rows.count} * rows.parts, block / team), block};
  if (rows.parts > 1) launch(kernel, grid, device, {params, team, batches, Phase::kPartials});
  launch(kernel, grid, device, {params, team, batches, rows.parts > 1 ? Phase::kFinish : Phase::kWhole});
}

template <typename T>
struct Share {
  static constexpr int kSize = Vector<T>::kSize, kValues = kVectors * kSize;
  static constexpr int kNone = -1;

  int row, part, rank;  // `rank` is the thread's place in its team
  bool idle;            // past the last row; such a thread owns nothing, but takes part in reductions
  int64_t start;        // of the row, in elements
  int lone;             // the column of the thread's lone element, or kNone

  template <typename Params>
  __device__ __forceinline__ explicit Share(const Launch<Params>& launch) : stride_(launch.team * kSize) {
    const Rows& rows = launch.params.rows;
    const bool shares_block = launch.team <= 32;
    const uint32_t index =
        shares_block ? (int64_t{blockIdx.x} * kSharedBlock + threadIdx.x) >> (__ffs(launch.team) - 1) : blockIdx.x;
    rank = shares_block ? threadIdx.x & (launch.team - 1) : threadIdx.x;
    row = rows.parts > 1 ? index / rows.parts : index;
    part = index - row * rows.parts;
    idle = row >= rows.count;
    if (idle) row = 0;
    start = int64_t{row} * rows.width;

    const int head = min(static_cast<int>(-start & (kSize - 1)), rows.width);
    const int body = (rows.width - head) & -kSize;
    lone = rank < head ? rank : body + rank;
    if (idle || part > 0 || lone >= rows.width) lone = kNone;
    first_ = head + part * launch.batches * kVectors * stride_ + rank * kSize;
    end_ = idle ? 0 : head + body;
  }

  // The first column of vector `i` of a batch, and whether the row has that vector.
  __device__ __forceinline__ int column(int batch, int i) const { return first_ + (batch * kVectors + i) * stride_; }
  __device__ __forceinline__ bool has(int batch, int i) const { return column(batch, i) < end_; }

  // Vectors that the row lacks are zero.
  __device__ __forceinline__ void load(const void* array, int batch, Vector<T> (&vectors)[kVectors]) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = {};
      if (has(batch, i)) vectors[i] = Vector<T>::load(static_cast<const T*>(array) + start + column(batch, i));
    }
  }

  __device__ __forceinline__ void prefetch(const void* array, int batch) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (has(batch, i)) ptx::prefetch(static_cast<const T*>(array) + start + column(batch, i));
    }
  }

  __device__ __forceinline__ void store(void* array, int batch, int i, const float* values) const {
    if (has(batch, i)) Vector<T>::from(values).store(static_cast<T*>(array) + start + column(batch, i));
  }

  __device__ __forceinline__ T load_lone(const void* array) const {
    return lone == kNone ? T{} : static_cast<const T*>(array)[start + lone];
  }

  __device__ __forceinline__ void store_lone(void* array, float value) const {
    if (lone != kNone) static_cast<T*>(array)[start + lone] = static_cast<T>(value);
  }

  // The two floats of scratch of one of the row's parts.
  __device__ __forceinline__ float* partials(const Rows& rows, int of_part) const {
    return rows.partials + 2 * (int64_t{row} * rows.parts + of_part);
  }

 private:
  int stride_, first_, end_;
};

}  // namespace jax_ssm::softmax
