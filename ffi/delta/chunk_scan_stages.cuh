// The shared memory of the staged chunk scan.
#pragma once

#include "common/mma/pipeline.cuh"
#include "delta/chunk_scan_weights.cuh"

namespace jax_ssm::delta {

constexpr int kScanConsumers = 2, kMaxScanStages = 4;

struct StagedPass {
  ScanParams params;
  int consumers;
  int stages, stage_bytes;
};

template <typename T>
struct alignas(1024) HeadStage {
  Tile<T> inverse, scores;
  Factors factors;
  Weights weights;
};

// One chunk. A HeadStage for each of the block's heads follows it.
template <typename T, int kSlices>
struct alignas(1024) ScanStage {
  Tile<T> keys[kSlices], queries[kSlices];
  Tile<T> tokens[kScanConsumers];  // the inputs, which their consumer overwrites with its outputs

  __device__ __forceinline__ HeadStage<T>& head(int i) { return reinterpret_cast<HeadStage<T>*>(this + 1)[i]; }
};

// The producer acquires a stage, and hands all but its inputs to a scorer at `loaded`. Both then commit it. The stages
// follow.
template <typename T, int kSlices>
struct alignas(1024) ScanMemory {
  Tile<T> staging[kScanConsumers];  // for checkpoints
  Pipeline<kMaxScanStages> pipeline;
  ptx::MBarrier loaded[kMaxScanStages];

  __device__ __forceinline__ static ScanMemory& get() {
    return *reinterpret_cast<ScanMemory*>(keep_in_register(shared_memory()));
  }

  __device__ __forceinline__ ScanStage<T, kSlices>& stage(const StagedPass& pass, PipelineState state) {
    return *reinterpret_cast<ScanStage<T, kSlices>*>(reinterpret_cast<char*>(this + 1) +
                                                     state.stage * pass.stage_bytes);
  }
};

// A block's first and last head slices, which may be the same one, or two of one head.
struct BlockSlices {
  HeadSlice first, last;

  __device__ __forceinline__ explicit BlockSlices(const ScanWork& work)
      : first(work.problem.extents, work.first_head_slice),
        last(work.problem.extents, work.first_head_slice + work.head_slices - 1) {}

  __device__ __forceinline__ int heads() const { return last.head - first.head + 1; }
};

}  // namespace jax_ssm::delta
