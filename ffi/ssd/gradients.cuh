// What the warpgroups of the gradient kernel share: their work, their shared memory and their main loop.
#pragma once

#include "common/launch.cuh"
#include "common/math.cuh"
#include "recurrent/chunk_sums.cuh"
#include "ssd/chunk.cuh"

namespace jax_ssm::ssd {

constexpr int kGradientThreads = 3 * kWarpgroup, kMaxGradientStages = 4;

struct GradientPass {
  GradientParams params;
  int stages;
  int parts;  // of `n`
};

// One head slice's inputs. Before and after the main loop, a stage's `states` hold C and B. After it, `tokens` hold
// the gradient of G and its transpose.
template <typename T>
struct GradientStage {
  static constexpr int kSlices = slices_at_once(sizeof(T));
  Tile<T> tokens[2];
  Tile<T> states[2][kSlices];
};

// The terms that add up to one head slice's Slopes, by position. With W[i, j] = (d_y[i] . x[j]) * G[i, j] * decay(j,
// i):
struct alignas(8) SlopeTerms {
  float read[kChunk];        // d_y . (the output that comes from the incoming state)
  float written[kChunk];     // the gradient of delta through the outgoing state
  float delta[kChunk];       // a copy that outlives the stage
  float rows[kChunk];        // the sum of W[i, j] * delta[j] over j < i
  float diagonal[kChunk];    // W[i, i]
  float columns[4][kChunk];  // the sum of W[i, j] over a warp's i > j
  float passed[8];           // a warp's part of (the state's gradient . what is left of the incoming state)
  float skip[4];             // a warp's part of the sum of d_y * x
};

// The layout of a block's shared memory: the stages, Decays for each stage, and two SlopeTerms that head slices use in
// turn.
template <typename T>
struct GradientMemory {
  int stages;
  char* base = nullptr;

  int bytes() const { return stages * (sizeof(GradientStage<T>) + sizeof(Decays)) + 2 * sizeof(SlopeTerms); }

  __device__ GradientStage<T>& stage(int i) const { return reinterpret_cast<GradientStage<T>*>(base)[i]; }
  __device__ Decays& decays(int i) const { return reinterpret_cast<Decays*>(&stage(stages))[i]; }
  __device__ SlopeTerms& terms(int k) const { return reinterpret_cast<SlopeTerms*>(&decays(stages))[k & 1]; }
};

struct GradientWork {
  int number, group, part, head_split;
  int first_head_slice, head_slices;
  Chunk chunk;

  __device__ __forceinline__ explicit GradientWork(const GradientPass& pass) {
    const GradientParams& params = pass.params;
    const int groups = params.extents.groups, per_group = params.extents.head_slices_per_group();
    part = blockIdx.x % pass.parts;
    head_split = blockIdx.x / pass.parts % params.head_splits;
    group = blockIdx.x / pass.parts / params.head_splits % groups;
    number = blockIdx.x / pass.parts / params.head_splits / groups;
    const int before = int64_t{per_group} * head_split / params.head_splits;
    first_head_slice = group * per_group + before;
    head_slices = int64_t{per_group} * (head_split + 1) / params.head_splits - before;
    chunk = Chunk::numbered(params.sequences, number);
  }
};

// Counts head slices without dividing.
struct HeadSliceCursor {
  int head, first_row;

  __device__ __forceinline__ HeadSliceCursor(const Extents& extents, int head_slice)
      : head(head_slice / extents.p_slices()), first_row(head_slice % extents.p_slices() * kTile) {}

  __device__ __forceinline__ void advance(const Extents& extents) {
    first_row += kTile;
    if (first_row >= extents.p) first_row = 0, ++head;
  }
};

__device__ __forceinline__ void sync_block() { ptx::barrier(0, kGradientThreads); }

// The main loop, which every warpgroup runs. fetch(stage) starts this warpgroup's copies for the next head slice, and
// use(k, stage) runs once all three warpgroups' copies have landed. start() runs before the first use(), while the last
// stage is still free. Every warp both fills and reads the stages, so one barrier of the block does a Pipeline's work.
template <typename Mma, typename Fetch, typename Start, typename Use>
__device__ __forceinline__ void for_each_head_slice(int head_slices, int stages, Fetch fetch, Start start, Use use) {
  for (int k = 1 - stages, stage = 0, free = 0; k < head_slices; ++k) {
    if (k == 0) start();
    if (k >= 0) {
      wait_copies(stages - 2);
      Mma::publish();
      sync_block();
    }
    if (k + stages - 1 < head_slices) fetch(free);
    ptx::commit_copies();
    free = next_stage(free, stages);
    if (stages == 1) {
      ptx::wait_copies<0>();
      Mma::publish();
      sync_block();
    }
    if (k < 0) continue;
    use(k, stage);
    stage = next_stage(stage, stages);
  }
  sync_block();
}

}  // namespace jax_ssm::ssd
