// How rows are divided among threads, in both passes.
//
// A row is a body of aligned 16-byte vectors between two edges, each shorter than a vector. A thread group serves one
// part of a row, and most rows have only one. Each thread takes the part's vectors in batches of four. In the first
// part, the group's first threads also take one element of each edge.
#pragma once

#include <algorithm>
#include <bit>

#include "common/launch.cuh"
#include "common/ptx/instructions.cuh"
#include "common/ptx/prefetch.cuh"
#include "common/thread_group.cuh"
#include "common/vector.cuh"
#include "softmax/params.h"

namespace jax_ssm::softmax {

constexpr int kVectors = 4;       // that a thread has in one batch
constexpr int kEdges = 2;         // before the body, and after it
constexpr int kMaxThreads = 768;  // as many as a multiprocessor has registers for
constexpr int kSmallBlock = 128;  // the threads of a block with several thread groups

// A row in several parts needs two launches: one leaves each part's sums in Rows::partials, and one reads them all.
enum class Phase { kWhole, kPartials, kFinish };

struct Plan {
  int thread_group;  // its size: a power of two up to 32, or else that of the whole block
  int batches;       // that each thread takes
  int staged;        // how many of them, from the first on, are kept in shared memory
};

template <typename Params>
struct Launch {
  Params params;
  Plan plan;
  Phase phase;
};

// Shared memory holds the scratch of reductions, and then each thread's staged vectors, [batch, array, vector, thread].
constexpr int shared_bytes(int thread_group, int staged, int arrays) {
  return sizeof(ThreadGroupScratch<1>) + staged * arrays * kVectors * thread_group * 16;
}

// For rows of `arrays` inputs, in vectors of `size` elements.
inline Plan plan_for(const Rows& rows, int size, int arrays, const Device& device) {
  const int vectors = std::max(1, ceil_div(rows.width / size, rows.parts)), threads = ceil_div(vectors, kVectors);
  if (threads <= 32) {
    // A small thread group still has a thread for each element of an edge, and reads whole sectors.
    const int fewest = rows.width % size ? std::min(rows.width, size) : std::min(vectors, 4);
    return {static_cast<int>(std::bit_ceil<unsigned>(std::max(threads, fewest))), 1, 0};
  }
  const auto with_blocks = [&](int blocks) -> Plan {
    const int batches = ceil_div(threads, kMaxThreads / blocks), thread_group = 32 * ceil_div(threads, 32 * batches);
    // CUDA reserves 1 KiB of shared memory for each block.
    const int room = (device.shared_bytes + 1024) / blocks - 1024 - shared_bytes(thread_group, 0, arrays);
    return {thread_group, batches, std::min(batches - 1, room / (arrays * kVectors * thread_group * 16))};
  };
  // With two blocks to a multiprocessor, one loads while the other stores. One block is used only if two could not
  // keep their rows on chip.
  const Plan two = with_blocks(2);
  return two.staged == two.batches - 1 ? two : with_blocks(1);
}

template <typename T, int kArrays, typename Params>
void launch_rows(void (*kernel)(Launch<Params>), const Params& params, const Device& device) {
  const Rows& rows = params.rows;
  const Plan plan = plan_for(rows, Vector<T>::kSize, kArrays, device);
  const int block = plan.thread_group <= 32 ? kSmallBlock : plan.thread_group;
  const Grid grid = {ceil_div(int64_t{rows.count} * rows.parts, block / plan.thread_group), block,
                     shared_bytes(plan.thread_group, plan.staged, kArrays)};
  if (rows.parts > 1) launch(kernel, grid, device, {params, plan, Phase::kPartials});
  launch(kernel, grid, device, {params, plan, rows.parts > 1 ? Phase::kFinish : Phase::kWhole});
}

__device__ __forceinline__ ThreadGroupScratch<1>& reduction_scratch() {
  return *reinterpret_cast<ThreadGroupScratch<1>*>(shared_memory());
}

// A thread's elements of `kArrays` inputs, and of the result.
template <typename T, int kArrays>
class ThreadColumns {
 public:
  static constexpr int kSize = Vector<T>::kSize, kValues = kVectors * kSize;
  static constexpr int kNone = -1;

  int row, part, rank;  // `rank` is the thread's place in its thread group
  bool idle;            // past the last row; such a thread owns nothing, but takes part in reductions
  int64_t start;        // of the row, in elements

  template <typename... Arrays>
  __device__ __forceinline__ ThreadColumns(const Rows& rows, const Plan& plan, const Arrays*... inputs)
      : plan_(plan), width_(rows.width), inputs_{static_cast<const T*>(inputs)...} {
    const bool shares_block = plan.thread_group <= 32;
    const uint32_t index =
        shares_block ? (int64_t{blockIdx.x} * kSmallBlock + threadIdx.x) >> (__ffs(plan.thread_group) - 1) : blockIdx.x;
    rank = shares_block ? threadIdx.x & (plan.thread_group - 1) : threadIdx.x;
    row = rows.parts > 1 ? index / rows.parts : index;
    part = index - row * rows.parts;
    idle = row >= rows.count;
    if (idle) row = 0;
    start = int64_t{row} * rows.width;
    first_ = head() + (part * plan.batches * kVectors * plan.thread_group + rank) * kSize;
    end_ = idle ? 0 : head() + ((rows.width - head()) & -kSize);
  }

  // The first column of vector `i` of a batch, and whether the row has that vector.
  __device__ __forceinline__ int column(int batch, int i) const {
    return first_ + (batch * kVectors + i) * plan_.thread_group * kSize;
  }
  __device__ __forceinline__ bool has(int batch, int i) const { return column(batch, i) < end_; }

  // Call it for each batch in order, before its first load. It starts to fetch the two batches after it.
  __device__ __forceinline__ void wait_for_batch(int batch) const {
    if (plan_.batches == 1) return;
#pragma unroll 1
    for (int next = batch == 0 ? 0 : batch + 2; next <= batch + 2; ++next) {
      if (next < plan_.batches) fetch(next);
      ptx::commit_copies();
    }
    ptx::wait_copies<2>();
  }

  // Vectors that the row lacks are zero.
  __device__ __forceinline__ void load(int array, int batch, Vector<T> (&vectors)[kVectors]) const {
    const auto load_from = [&](auto place) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[i] = {};
        if (has(batch, i)) vectors[i] = Vector<T>::load(place(i));
      }
    };
    if (batch < plan_.staged) return load_from([&](int i) { return in_shared(array, batch, i); });
    load_from([&](int i) { return in_global(array, batch, i); });
  }

  __device__ __forceinline__ void store(void* result, int batch, int i, const float* values) const {
    if (has(batch, i)) Vector<T>::from(values).store(static_cast<T*>(result) + start + column(batch, i));
  }

  __device__ __forceinline__ bool has_edges() const { return width_ % kSize != 0; }

  // The column of the thread's element of an edge, or kNone.
  __device__ __forceinline__ int edge_column(int edge) const {
    const int column = edge == 0 ? rank : end_ + rank;
    return !idle && part == 0 && column < (edge == 0 ? head() : width_) ? column : kNone;
  }

  __device__ __forceinline__ T load_edge(int array, int edge) const {
    return edge_column(edge) == kNone ? T{} : inputs_[array][start + edge_column(edge)];
  }

  __device__ __forceinline__ void store_edge(void* result, int edge, float value) const {
    if (edge_column(edge) != kNone) static_cast<T*>(result)[start + edge_column(edge)] = static_cast<T>(value);
  }

  // The two floats of scratch of one of the row's parts.
  __device__ __forceinline__ float* partials(const Rows& rows, int of_part) const {
    return rows.partials + 2 * (int64_t{row} * rows.parts + of_part);
  }

 private:
  __device__ __forceinline__ int head() const { return min(static_cast<int>(-start & (kSize - 1)), width_); }

  __device__ __forceinline__ const T* in_global(int array, int batch, int i) const {
    return inputs_[array] + start + column(batch, i);
  }

  __device__ __forceinline__ T* in_shared(int array, int batch, int i) const {
    T* vectors = reinterpret_cast<T*>(shared_memory() + sizeof(ThreadGroupScratch<1>));
    return vectors + (((batch * kArrays + array) * kVectors + i) * plan_.thread_group + rank) * kSize;
  }

  __device__ __forceinline__ void fetch(int batch) const {
#pragma unroll
    for (int n = 0; n < kArrays * kVectors; ++n) {
      const int array = n / kVectors, i = n % kVectors;
      if (!has(batch, i)) continue;
      if (batch < plan_.staged) {
        ptx::copy_async(in_shared(array, batch, i), in_global(array, batch, i));
      } else {
        ptx::prefetch(in_global(array, batch, i));
      }
    }
  }

  const Plan& plan_;
  int width_;
  const T* inputs_[kArrays];
  int first_, end_;
};

}  // namespace jax_ssm::softmax
