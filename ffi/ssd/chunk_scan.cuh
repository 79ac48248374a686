// What the warpgroups of the chunk scan share: their shared memory and their barriers.
//
// Each of a job's head slices has a consumer: a warpgroup that keeps its state in registers. The producer and the
// scorer run ahead of the consumers, and prepare each chunk in a stage of the pipeline.
#pragma once

#include "common/mma/pipeline.cuh"
#include "ssd/chunk_scan_work.cuh"

namespace jax_ssm::ssd {

constexpr int kMaxConsumers = 2, kMaxStages = 6, kMaxDepth = 4;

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
  Pipeline<2> jobs;  // through which a block that takes several hands them to its warpgroups
  Work works[2];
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
  __device__ __forceinline__ void start(int consumers) const {
    pipeline().init(kWarpgroup, consumers * kWarpgroup);
    barriers().jobs.init(1, blockDim.x);
    if (threadIdx.x < kMaxStages) barriers().loaded[threadIdx.x].init(2 * kWarpgroup);
    __syncthreads();
  }
};

}  // namespace jax_ssm::ssd
