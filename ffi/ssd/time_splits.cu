// The recurrence across a sequence's time splits.
#include "ssd/time_splits.cuh"

#include "common/launch.cuh"

namespace jax_ssm::ssd {
namespace {

constexpr int kThreads = 256, kBatch = 12;

__host__ __device__ int64_t state_size(const Extents& extents) {
  return int64_t{extents.heads} * extents.state_p * extents.state_n;
}

__device__ void join(const ChunkScanParams& params, const Sequence& sequence, int index, int64_t element) {
  const TimeSplits& time_splits = params.time_splits;
  const int64_t size = state_size(params.extents);
  const int count = ceil_div(sequence.length, time_splits.size);
  const Ends ends(params.initial, params.final, params.backwards, sequence, index);
  const int head = element / (params.extents.state_p * params.extents.state_n), first = first_slot(params, index);
  const auto slot = [&](int k) -> int64_t { return first + (params.backwards ? count - 1 - k : k); };
  float state = ends.read < 0 ? ends.blank : params.initial[ends.read * size + element];
  for (int done = 0; done < count; done += kBatch) {
    float own[kBatch], kept[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (done + k >= count) break;
      own[k] = time_splits.states[slot(done + k) * size + element];
      kept[k] = time_splits.kept[slot(done + k) * params.extents.heads + head];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (done + k >= count) break;
      time_splits.states[slot(done + k) * size + element] = state;
      state = kept[k] * state + own[k];
    }
  }
  if (ends.write >= 0) params.final.store(ends.write * size + element, ends.erase ? 0.f : state);
}

// Grid: for each row, a thread for each element of the state.
// Warps: all alike. Few of a row's sequences can have several time splits, so the block first finds those, with a
//   thread for each sequence. Each thread then joins its element in all of them.
// Shared memory: a bit for each thread, which says whether its sequence has several.
__global__ void __launch_bounds__(kThreads) ssd_join_time_splits(const ChunkScanParams params) {
  __shared__ uint32_t long_ones[kThreads / 32];
  const Sequences& sequences = params.sequences;
  const int64_t size = state_size(params.extents);
  const int blocks = ceil_div(size, kThreads), first = blockIdx.x / blocks * sequences.per_row;
  const int64_t element = int64_t{blockIdx.x % blocks} * kThreads + threadIdx.x;
  for (int seen = 0; seen < sequences.per_row; seen += kThreads) {
    const int mine = seen + threadIdx.x;
    const bool is_long = mine < sequences.per_row && sequences.at(first + mine).length > params.time_splits.size;
    const uint32_t votes = __ballot_sync(~0u, is_long);
    if (threadIdx.x % 32 == 0) long_ones[threadIdx.x / 32] = votes;
    __syncthreads();
    for (int warp = 0; warp < kThreads / 32 && element < size; ++warp) {
      for (uint32_t left = long_ones[warp]; left; left &= left - 1) {
        const int index = first + seen + 32 * warp + __ffs(left) - 1;
        join(params, sequences.at(index), index, element);
      }
    }
    __syncthreads();
  }
}

}  // namespace

void join_time_splits(const ChunkScanParams& params, const Device& device) {
  launch(ssd_join_time_splits, {params.sequences.rows * ceil_div(state_size(params.extents), kThreads), kThreads},
         device, params);
}

}  // namespace jax_ssm::ssd
