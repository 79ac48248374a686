// What the warpgroups of a sweep share: their work, their shared memory and their barriers.
//
// A block walks one piece of one sequence for a few units of one group. Each unit has a carrier, a warpgroup with the
// unit's state in its registers. A loader and a scorer run ahead, and prepare each chunk in a stage.
#pragma once

#include "common/chain_flags.cuh"
#include "common/launch.cuh"
#include "common/mma/pipeline.cuh"
#include "ssd/chunk.cuh"
#include "ssd/pieces.cuh"

namespace jax_ssm::ssd {

constexpr int kMaxCarriers = 2, kMaxStages = 3, kMaxDepth = 4;

// One launch of a sweep, over some slices of `n`. The outputs of several add up.
struct Pass {
  SweepParams params;
  bool summarizes;  // whether it finds what each piece adds to the state, rather than sweeping from the true state
  int first_slice;
  bool last;
  int carriers;
  int stages;
  int depth;         // tiles in each carrier's ring of inputs
  int jobs, halved;  // the blocks before any is halved, and how many are

  __host__ __device__ int blocks_per_group() const { return ceil_div(params.extents.units_per_group(), carriers); }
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

template <typename T, int kSlices>
struct SweepMemory {
  int carriers, stages, depth;
  char* base = nullptr;

  __device__ static SweepMemory of(const Pass& pass) {
    return {pass.carriers, pass.stages, pass.depth, keep_in_register(shared_memory())};
  }

  __host__ __device__ int tiles_per_stage() const { return 2 * kSlices + carriers; }
  __host__ __device__ int tiles() const { return stages * tiles_per_stage() + carriers * depth; }
  int bytes() const { return tiles() * sizeof(Tile<T>) + stages * carriers * sizeof(Weights) + sizeof(Barriers); }

  __device__ Tile<T>* tile(int i) const { return reinterpret_cast<Tile<T>*>(base) + i; }
  __device__ Tile<T>* keys(int stage) const { return tile(stage * tiles_per_stage()); }
  __device__ Tile<T>* queries(int stage) const { return keys(stage) + kSlices; }
  __device__ Tile<T>& scores(int stage, int carrier) const { return keys(stage)[2 * kSlices + carrier]; }
  __device__ Tile<T>* ring(int carrier) const { return tile(stages * tiles_per_stage() + carrier * depth); }
  __device__ Weights& weights(int stage, int carrier) const {
    return reinterpret_cast<Weights*>(tile(tiles()))[stage * carriers + carrier];
  }
  __device__ Barriers& barriers() const { return reinterpret_cast<Barriers&>(weights(stages, 0)); }
  __device__ Pipeline<kMaxStages>& pipeline() const { return barriers().pipeline; }

  // The whole block calls this first. A thread of the loader arrives twice: for its copies, and for its weights.
  __device__ __forceinline__ void start(int units) const {
    pipeline().init(kWarpgroup, units * kWarpgroup);
    if (threadIdx.x < kMaxStages) barriers().loaded[threadIdx.x].init(2 * kWarpgroup);
    __syncthreads();
  }
};

__device__ __forceinline__ void meet_own_warpgroup() { ptx::barrier(1 + threadIdx.x / kWarpgroup, kWarpgroup); }

enum class Half { kNeither, kFirst, kSecond };

// The blocks at both ends of the grid are chained, so they take their indices in the order in which they start: the
// first halves, and then the second. The word of shared memory is free until the barrier in SweepMemory::start.
__device__ __forceinline__ uint32_t block_index(const Pass& pass) {
  if (blockIdx.x >= pass.halved && blockIdx.x < pass.jobs) return blockIdx.x;
  const uint32_t taken = take_block_index({pass.params.halves.flags}, *reinterpret_cast<uint32_t*>(shared_memory()));
  return taken < pass.halved ? taken : taken - pass.halved + pass.jobs;
}

struct Work {
  int job;
  Half half;
  int index;  // of the sequence
  Sequence sequence;
  int slot;  // of the piece, or -1 if the sequence is swept whole
  int group, first_unit, units;
  bool one_head;    // whether the units are of one head, and so share their scores
  int chunks;       // to walk; negative if the block has nothing to do
  int start, step;  // the first of them, counted within the sequence, and the direction
  int number_of_chunk_zero;

  // A block takes a slot if it summarizes, and otherwise a piece.
  __device__ __forceinline__ explicit Work(const Pass& pass) {
    const SweepParams& params = pass.params;
    const Sequences& sequences = params.sequences;
    const int blocks = pass.blocks_per_group(), per_group = params.extents.units_per_group();
    const uint32_t block = block_index(pass);
    half = block < pass.halved ? Half::kFirst : block < pass.jobs ? Half::kNeither : Half::kSecond;
    job = half == Half::kSecond ? block - pass.jobs : block;
    const int before = uint32_t(job) % blocks * pass.carriers;
    group = uint32_t(job) / blocks % params.extents.groups;
    first_unit = group * per_group + before;
    units = min(pass.carriers, per_group - before);
    one_head = before % params.extents.p_slices() + units <= params.extents.p_slices();

    const int size = params.pieces.size, number = uint32_t(job) / blocks / params.extents.groups;
    const Piece taken = pass.summarizes ? in_slot(params, number) : in_queue(params, number);
    const int piece = taken.number;
    index = taken.index;
    sequence = sequences.at(index);
    const bool whole = sequence.length <= size;
    slot = whole ? -1 : first_slot(params, index) + piece;
    const bool needed = whole ? !pass.summarizes : pass.summarizes || params.outputs || params.checkpoints;
    const int left = sequence.length - piece * size;
    chunks = needed && (piece == 0 || (piece > 0 && left > 0)) ? ceil_div(min(left, size), kChunk) : -1;
    start = piece * (size / kChunk) + (params.backwards ? chunks - 1 : 0);
    step = params.backwards ? -1 : 1;
    if (half == Half::kSecond) start += step * (chunks / 2);
    if (half != Half::kNeither && chunks > 0) chunks = half == Half::kFirst ? chunks / 2 : chunks - chunks / 2;
    number_of_chunk_zero = sequences.first_chunk(index, kChunk);
  }

  // Of the chunk that is walked k-th.
  __device__ __forceinline__ int number(int k) const { return number_of_chunk_zero + start + k * step; }

  // Where in a chunk this thread's first row is. Backwards, the rows of the tiles are flipped.
  __device__ __forceinline__ int moved_place() const {
    return keep_in_register(step < 0 ? kChunk - 1 - moved_row() : moved_row());
  }

  __device__ __forceinline__ Rows rows(int k, int moved_place) const {
    Rows rows;
    Chunk{sequence, (start + k * step) * kChunk}.find_tokens(moved_place, 16 * step, rows.indices);
    return rows;
  }
};

}  // namespace jax_ssm::ssd
