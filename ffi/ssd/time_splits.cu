// The recurrence across a sequence's time splits.
#include "ssd/time_splits.cuh"

#include "common/launch.cuh"

namespace jax_ssm::ssd {
namespace {

constexpr int kThreads = 128, kPerThread = 4, kBatch = 12;

__host__ __device__ int head_size(const Extents& extents) { return extents.state_p * extents.state_n; }
__host__ __device__ int blocks_per_head(const Extents& extents) {
  return ceil_div(head_size(extents), kThreads * kPerThread);
}

// Joins the elements `first`, `first + kThreads` and so on of one head's state. Without `final`, the last time split
// has no summary: what is read in its place reaches only a state that is not stored.
__device__ void join(const ChunkScanParams& params, const Sequence& sequence, int index, int head, int first) {
  const TimeSplits& time_splits = params.time_splits;
  const int size = head_size(params.extents), count = ceil_div(sequence.length, time_splits.size);
  const Ends ends(params.initial, params.final, params.backwards, sequence, index);
  const auto of_head = [&](int64_t row) { return row * params.extents.heads + head; };
  const int start = first_slot(params, index) + (params.backwards ? count - 1 : 0), step = params.backwards ? -1 : 1;
  const auto each = [&](int64_t row, auto f) {
#pragma unroll
    for (int e = 0; e < kPerThread; ++e) {
      if (first + e * kThreads < size) f(e, of_head(row) * size + first + e * kThreads);
    }
  };
  float state[kPerThread];
  each(ends.read, [&](int e, int64_t at) { state[e] = ends.read < 0 ? ends.blank : params.initial[at]; });
#pragma unroll 1
  for (int done = 0; done < count; done += kBatch) {
    float own[kBatch][kPerThread], kept[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int slot = start + min(done + k, count - 1) * step;
      each(slot, [&](int e, int64_t at) { own[k][e] = time_splits.states[at]; });
      kept[k] = time_splits.kept[of_head(slot)];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (done + k >= count) break;
      each(start + (done + k) * step, [&](int e, int64_t at) {
        time_splits.states[at] = state[e];
        state[e] = kept[k] * state[e] + own[k][e];
      });
    }
  }
  if (ends.write >= 0)
    each(ends.write, [&](int e, int64_t at) { params.final.store(at, ends.erase ? 0.f : state[e]); });
}

// Grid: for each row and head, a thread for every kPerThread elements of the state.
// Warps: all alike, and independent. Few of a row's sequences can have several time splits, so a warp first finds
//   those, with a lane for each sequence. It then joins its elements in all of them.
// Shared memory: none.
__global__ void __launch_bounds__(kThreads, 4) ssd_join_time_splits(const ChunkScanParams params) {
  const Sequences& sequences = params.sequences;
  const uint32_t blocks = blocks_per_head(params.extents), heads = params.extents.heads, outer = blockIdx.x / blocks;
  const int first = outer / heads * sequences.per_row;
#pragma unroll 1
  for (int seen = 0; seen < sequences.per_row; seen += 32) {
    const int mine = seen + lane_id();
    const bool is_long = mine < sequences.per_row && sequences.at(first + mine).length > params.time_splits.size;
#pragma unroll 1
    for (uint32_t left = __ballot_sync(~0u, is_long); left; left &= left - 1) {
      const int index = first + seen + __ffs(left) - 1;
      join(params, sequences.at(index), index, outer % heads,
           blockIdx.x % blocks * kThreads * kPerThread + threadIdx.x);
    }
  }
}

}  // namespace

void join_time_splits(const ChunkScanParams& params, const Device& device) {
  const int64_t blocks = int64_t{params.sequences.rows} * params.extents.heads * blocks_per_head(params.extents);
  launch(ssd_join_time_splits, {blocks, kThreads}, device, params);
}

}  // namespace jax_ssm::ssd
