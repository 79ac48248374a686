// How the chunk scan's work is divided. A job is one time split of one sequence, for one or two head slices of one
// group.
#pragma once

#include "common/chain_flags.cuh"
#include "common/index.h"
#include "common/launch.cuh"
#include "ssd/time_splits.cuh"

namespace jax_ssm::ssd {

// One launch of a chunk scan, over some slices of `n`. The outputs of several add up.
struct Pass {
  ChunkScanParams params;
  bool summarizes;  // whether it starts from zero, to find what each time split adds to the state
  int first_slice;
  bool last;            // whether it has the last slices, and so applies the gate
  bool reads_to_store;  // whether it adds to earlier outputs, or applies a gate
  int consumers;
  int stages;
  int depth;  // how many input tiles each consumer has
  int jobs;
  int chained;   // how many jobs run as two chained blocks
  int* counter;  // from which blocks take their work until none is left; null if a block has only its own
  int per_group, jobs_per_group;  // a group's head slices, and the jobs that they make in one time split
  Divisor by_jobs_per_group, by_groups, by_p_slices;
};

// Which of a job's two chained blocks this is, if the job has two.
enum class ChainedBlock { kNone, kFirst, kSecond };

// For a launch with a block for each Work. Those at both ends of the grid are chained, so they take their indices in
// the order in which they start: first every kFirst, and then every kSecond. The word of shared memory is free until
// the barrier in ChunkScanMemory::start.
__device__ __forceinline__ uint32_t block_index(const Pass& pass) {
  if (blockIdx.x >= pass.chained && blockIdx.x < pass.jobs) return blockIdx.x;
  const uint32_t taken =
      take_block_index({pass.params.chained_blocks.flags}, *reinterpret_cast<uint32_t*>(shared_memory()));
  return taken < pass.chained ? taken : taken - pass.chained + pass.jobs;
}

// A job, or one of its chained halves.
struct Work {
  int job;
  ChainedBlock chained_block;
  int index;  // of the sequence
  Sequence sequence;
  int slot;  // of the time split, or -1 if the sequence is not split
  int group, first_head_slice, head_slices;
  bool one_head;                                  // whether the head slices are of one head, and so share their scores
  int chunks;                                     // to scan; negative if there is nothing to do
  int start, step;                                // the first of them, counted within the sequence, and the direction
  int number_of_chunk_zero, number_of_span_zero;  // the second for spans of two chunks

  Work() = default;

  // A pass that summarizes has jobs for each slot of the scratch, and any other pass for each entry of the queue. The
  // whole warp calls this.
  __device__ __forceinline__ Work(const Pass& pass, uint32_t block) {
    const ChunkScanParams& params = pass.params;
    const Sequences& sequences = params.sequences;
    chained_block = block < pass.chained ? ChainedBlock::kFirst
                    : block < pass.jobs  ? ChainedBlock::kNone
                                         : ChainedBlock::kSecond;
    job = chained_block == ChainedBlock::kSecond ? block - pass.jobs : block;
    const int outer = job / pass.by_jobs_per_group, number = outer / pass.by_groups;
    const int before = (job - outer * pass.jobs_per_group) * pass.consumers, p_slices = params.extents.p_slices();
    group = outer - number * params.extents.groups;
    first_head_slice = group * pass.per_group + before;
    head_slices = min(pass.consumers, pass.per_group - before);
    one_head = before - before / pass.by_p_slices * p_slices + head_slices <= p_slices;

    const int size = params.time_splits.size;
    const TimeSplit taken = pass.summarizes ? in_slot(params, number) : in_queue(params, number);
    const int time_split = taken.number;
    index = taken.index;
    sequence = sequences.at(index).without_resets();
    const bool whole = sequence.length <= size;
    slot = whole ? -1 : first_slot(params, index) + time_split;
    const int left = sequence.length - time_split * size;
    // Only the final state needs the summary of the last time split that the scan visits.
    const bool is_last = params.backwards ? time_split == 0 : left <= size;
    const bool needed =
        pass.summarizes ? !whole && (!is_last || params.final) : whole || params.outputs || params.checkpoints;
    chunks = needed && (time_split == 0 || (time_split > 0 && left > 0)) ? ceil_div(min(left, size), kChunk) : -1;
    start = time_split * (size / kChunk) + (params.backwards ? chunks - 1 : 0);
    step = params.backwards ? -1 : 1;
    if (chained_block == ChainedBlock::kSecond) start += step * (chunks / 2);
    if (chained_block != ChainedBlock::kNone && chunks > 0) {
      chunks = chained_block == ChainedBlock::kFirst ? chunks / 2 : chunks - chunks / 2;
    }
    number_of_chunk_zero = sequences.first_chunk(index, kChunk);
    number_of_span_zero = sequences.first_chunk(index, 2 * kChunk);
  }

  // The place of the k-th chunk in its sequence, and the number that Sequences gives it.
  __device__ __forceinline__ int place(int k) const { return start + k * step; }
  __device__ __forceinline__ int number(int k) const { return number_of_chunk_zero + place(k); }

  // Whether the scan enters a span with the k-th chunk. Backwards, it may enter the sequence in the middle of one.
  template <int kSpan>
  __device__ __forceinline__ bool enters_span(int k) const {
    const uint32_t border = place(k) + (step < 0);
    return border % kSpan == 0 || border * kChunk >= sequence.length;
  }

  // Whether the k-th chunk is 64 neighbouring tokens.
  __device__ __forceinline__ bool whole(int k) const {
    return !sequence.order && (place(k) + 1) * kChunk <= sequence.length;
  }

  // Where in a chunk this thread's first row is. Backwards, the rows of the tiles are flipped.
  __device__ __forceinline__ int moved_place() const {
    return keep_in_register(step < 0 ? kChunk - 1 - moved_row() : moved_row());
  }

  __device__ __forceinline__ Rows rows(int k, int moved_place) const {
    Rows rows;
    Chunk{sequence, place(k) * kChunk}.find_tokens(moved_place, 16 * step, rows.indices);
    return rows;
  }
};

}  // namespace jax_ssm::ssd
