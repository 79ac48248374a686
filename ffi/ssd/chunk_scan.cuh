// What the warpgroups of the chunk scan share: their work, their shared memory and their barriers.
//
// A block scans one time split of one sequence, for one or two head slices of one group. Each head slice has a
// consumer: a warpgroup that keeps its state in registers. The producer and the scorer run ahead of the consumers, and
// prepare each chunk in a stage of the pipeline.
#pragma once

#include "common/chain_flags.cuh"
#include "common/launch.cuh"
#include "common/mma/pipeline.cuh"
#include "ssd/chunk.cuh"
#include "ssd/time_splits.cuh"

namespace jax_ssm::ssd {

constexpr int kMaxConsumers = 2, kMaxStages = 6, kMaxDepth = 4;

// One launch of a chunk scan, over some slices of `n`. The outputs of several add up.
struct Pass {
  ChunkScanParams params;
  bool summarizes;  // whether it starts from zero, to find what each time split adds to the state
  int first_slice;
  bool last;            // whether it has the last slices, and so applies the gate
  bool reads_to_store;  // whether it adds to earlier outputs, or applies a gate
  int consumers;
  int stages;
  int depth;    // how many input tiles each consumer has
  int jobs;     // the blocks, not counting second chained blocks
  int chained;  // how many jobs run as two chained blocks

  __host__ __device__ int blocks_per_group() const {
    return ceil_div(params.extents.head_slices_per_group(), consumers);
  }
};

// One chunk of one head, by row of its tiles. With G = queries * transpose(keys), and q <= r:
//   output[r] = carry[r] * state * query[r] + sum_q G[r, q] * exp2(level[r] - level[q]) * take[r] * give[q] * input[q]
//   state     = kept * state + sum_q store[q] * input[q] * transpose(key[q])
struct alignas(16) Weights {
  float2 level_and_give[kChunk];
  float take[kChunk], carry[kChunk], store[kChunk];
  float kept;
};

// The producer and the scorer fill a stage one after the other: the producer acquires it, and the scorer commits it.
// Where they are different warpgroups, the stage passes from one to the other at `loaded`.
struct Barriers {
  Pipeline<kMaxStages> pipeline;
  ptx::MBarrier loaded[kMaxStages];
};

// The layout of a block's shared memory, in order:
//
//   for each stage      kSlices tiles of keys; with outputs, as many of queries and a tile of scores for each consumer
//   for each consumer   `depth` tiles of inputs, each of which the chunk's outputs then overwrite
//   for each stage      Weights for each consumer
//   Barriers
template <typename T, int kSlices, bool kOutputs>
struct ChunkScanMemory {
  int consumers, stages, depth;
  char* base = nullptr;

  // The most that is of use. On Hopper it fits in 16-bit types, so the kernels there know it as a constant.
  __host__ __device__ static constexpr ChunkScanMemory largest() {
    return {kMaxConsumers, kOutputs ? 3 : kMaxStages, kMaxDepth};
  }

  __device__ ChunkScanMemory placed() const { return {consumers, stages, depth, keep_in_register(shared_memory())}; }

  __host__ __device__ int tiles_per_stage() const { return kOutputs ? 2 * kSlices + consumers : kSlices; }
  __host__ __device__ int tiles() const { return stages * tiles_per_stage() + consumers * depth; }
  int bytes() const { return tiles() * sizeof(Tile<T>) + stages * consumers * sizeof(Weights) + sizeof(Barriers); }

  __device__ Tile<T>* tile(int i) const { return reinterpret_cast<Tile<T>*>(base) + i; }
  __device__ Tile<T>* keys(int stage) const { return tile(stage * tiles_per_stage()); }
  __device__ Tile<T>* queries(int stage) const { return keys(stage) + kSlices; }
  __device__ Tile<T>& scores(int stage, int consumer) const { return keys(stage)[2 * kSlices + consumer]; }
  __device__ Tile<T>* input_tiles(int consumer) const { return tile(stages * tiles_per_stage() + consumer * depth); }
  __device__ Weights& weights(int stage, int consumer) const {
    return reinterpret_cast<Weights*>(tile(tiles()))[stage * consumers + consumer];
  }
  __device__ Barriers& barriers() const { return reinterpret_cast<Barriers&>(weights(stages, 0)); }
  __device__ Pipeline<kMaxStages>& pipeline() const { return barriers().pipeline; }

  // The whole block calls this first. A thread of the producer arrives twice: for its copies, and for its weights.
  __device__ __forceinline__ void start(int head_slices) const {
    pipeline().init(kWarpgroup, head_slices * kWarpgroup);
    if (threadIdx.x < kMaxStages) barriers().loaded[threadIdx.x].init(2 * kWarpgroup);
    __syncthreads();
  }
};

// Which of a job's two chained blocks this is, if the job has two.
enum class ChainedBlock { kNone, kFirst, kSecond };

// The blocks at both ends of the grid are chained, so they take their indices in the order in which they start: first
// every kFirst, and then every kSecond. The word of shared memory is free until the barrier in ChunkScanMemory::start.
__device__ __forceinline__ uint32_t block_index(const Pass& pass) {
  if (blockIdx.x >= pass.chained && blockIdx.x < pass.jobs) return blockIdx.x;
  const uint32_t taken =
      take_block_index({pass.params.chained_blocks.flags}, *reinterpret_cast<uint32_t*>(shared_memory()));
  return taken < pass.chained ? taken : taken - pass.chained + pass.jobs;
}

// What one block scans.
struct Work {
  int job;
  ChainedBlock chained_block;
  int index;  // of the sequence
  Sequence sequence;
  int slot;  // of the time split, or -1 if the sequence is not split
  int group, first_head_slice, head_slices;
  bool one_head;    // whether the head slices are of one head, and so share their scores
  int chunks;       // to scan; negative if the block has nothing to do
  int start, step;  // the first of them, counted within the sequence, and the direction
  int number_of_chunk_zero;

  // A pass that summarizes has blocks for each slot of the scratch, and any other pass for each entry of the queue.
  __device__ __forceinline__ explicit Work(const Pass& pass) {
    const ChunkScanParams& params = pass.params;
    const Sequences& sequences = params.sequences;
    const int blocks = pass.blocks_per_group(), per_group = params.extents.head_slices_per_group();
    const uint32_t block = block_index(pass);
    chained_block = block < pass.chained ? ChainedBlock::kFirst
                    : block < pass.jobs  ? ChainedBlock::kNone
                                         : ChainedBlock::kSecond;
    job = chained_block == ChainedBlock::kSecond ? block - pass.jobs : block;
    const int before = uint32_t(job) % blocks * pass.consumers;
    group = uint32_t(job) / blocks % params.extents.groups;
    first_head_slice = group * per_group + before;
    head_slices = min(pass.consumers, per_group - before);
    one_head = before % params.extents.p_slices() + head_slices <= params.extents.p_slices();

    const int size = params.time_splits.size, number = uint32_t(job) / blocks / params.extents.groups;
    const TimeSplit taken = pass.summarizes ? in_slot(params, number) : in_queue(params, number);
    const int time_split = taken.number;
    index = taken.index;
    sequence = sequences.at(index).without_resets();
    const bool whole = sequence.length <= size;
    slot = whole ? -1 : first_slot(params, index) + time_split;
    const bool needed = whole ? !pass.summarizes : pass.summarizes || params.outputs || params.checkpoints;
    const int left = sequence.length - time_split * size;
    chunks = needed && (time_split == 0 || (time_split > 0 && left > 0)) ? ceil_div(min(left, size), kChunk) : -1;
    start = time_split * (size / kChunk) + (params.backwards ? chunks - 1 : 0);
    step = params.backwards ? -1 : 1;
    if (chained_block == ChainedBlock::kSecond) start += step * (chunks / 2);
    if (chained_block != ChainedBlock::kNone && chunks > 0) {
      chunks = chained_block == ChainedBlock::kFirst ? chunks / 2 : chunks - chunks / 2;
    }
    number_of_chunk_zero = sequences.first_chunk(index, kChunk);
  }

  // The place of this block's k-th chunk in its sequence, and the number that Sequences gives it.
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
