// Which time split a block of a chunk scan takes, and which slot of scratch holds its state.
#pragma once

#include "recurrent/state_slice.cuh"
#include "ssd/chunk.cuh"

namespace jax_ssm::ssd {

// The slot of scratch for the first time split of a sequence that has several. A sequence gets two slots for each
// multiple of `size` that it spans in its row, which is never fewer than it has time splits.
__device__ inline int first_slot(const ChunkScanParams& params, int index) {
  const Sequences& sequences = params.sequences;
  const int size = params.time_splits.size, row = index / sequences.per_row;
  const int before =
      sequences.first_chunk(index, size) - row * sequences.chunks_per_row(size) - index % sequences.per_row;
  return row * params.time_splits.slots_per_row + 2 * before;
}

// The last sequence of a row whose key(index) is at most `value`, or else its first. Keys never fall. The whole warp
// searches for the same value, which takes fewer round trips than Sequences::owner.
template <typename Key>
__device__ __forceinline__ int last_at_most(const Sequences& sequences, int row, int value, Key key) {
  int low = row * sequences.per_row;
  for (int count = sequences.per_row; count > 1;) {
    const int stride = ceil_div(count, 32), offset = lane_id() * stride;
    const int passed = stride * __popc(__ballot_sync(~0u, offset > 0 && offset < count && key(low + offset) <= value));
    low += passed, count = min(stride, count - passed);
  }
  return low;
}

// The time split that owns a slot. For an unused slot, its number lies outside its sequence. The whole warp must ask
// for the same slot.
__device__ __forceinline__ TimeSplit in_slot(const ChunkScanParams& params, int slot) {
  const auto first = [&](int index) { return first_slot(params, index); };
  const int index = last_at_most(params.sequences, slot / params.time_splits.slots_per_row, slot, first);
  return {index, slot - first(index)};
}

__device__ __forceinline__ TimeSplit in_queue(const ChunkScanParams& params, int place) {
  if (params.time_splits.queue) return params.time_splits.queue[place];
  const int per_row = params.sequences.chunks_per_row(params.time_splits.size), row = place / per_row;
  return {row, place - row * per_row};
}

}  // namespace jax_ssm::ssd
