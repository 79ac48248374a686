// The producer-consumer pipeline of a block: producer warps fill stages of shared memory, and consumer warps read them.
//
// Items go through the stages in turn, and each stage has two barriers. For each item:
//
//   producer                                  consumer
//   producer_acquire  waits for `empty`
//   (writes or copies to the stage)
//   producer_commit   arrives at `full`       consumer_wait     waits for `full`
//                                             (reads the stage)
//                                             consumer_release  arrives at `empty`
//
// The pipeline holds only the barriers. The kernel lays out the stages' contents, and indexes them by `stage`.
#pragma once

#include <cstdint>

#include "common/ptx/mbarrier.cuh"

namespace jax_ssm {

// The stage after `stage` in a circular buffer.
__device__ __forceinline__ int next_stage(int stage, int stages) { return stage + 1 == stages ? 0 : stage + 1; }

// Where one item is. Each thread keeps its own, in registers.
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;  // how many items have been in that stage before it

  // Moves to the next item, in a pipeline that uses its first `stages` stages.
  __device__ __forceinline__ void advance(int stages) {
    stage = next_stage(stage, stages);
    phase += stage == 0;
  }
};

// It lives in shared memory. A kernel that learns at run time how many stages fit uses only the first of them.
template <int kStages>
class Pipeline {
 public:
  // The state of item `item`, counted from 0, in a pipeline that uses all its stages.
  __device__ __forceinline__ static PipelineState at(uint32_t item) {
    return {static_cast<int>(item % kStages), item / kStages};
  }

  // Takes how many calls, over all threads, commit one item and release it. The whole block calls this, and then
  // __syncthreads().
  __device__ __forceinline__ void init(int commits, int releases) {
    if (threadIdx.x < kStages) full_[threadIdx.x].init(commits), empty_[threadIdx.x].init(releases);
  }

  // Waits until the consumers have released the stage's previous item.
  __device__ __forceinline__ void producer_acquire(PipelineState state) {
    if (state.phase > 0) empty_[state.stage].wait(state.phase - 1);
  }

  // Says that this thread has written its part of the stage.
  __device__ __forceinline__ void producer_commit(PipelineState state) { full_[state.stage].arrive(); }

  // Returns at once, and commits when the asynchronous copies that this thread has started have landed.
  __device__ __forceinline__ void producer_commit_after_copies(PipelineState state) {
    full_[state.stage].arrive_after_copies();
  }

  // Returns at once, and commits when TMA has brought `bytes`. The copies take the barrier that it returns.
  __device__ __forceinline__ ptx::MBarrier& producer_commit_after_bytes(PipelineState state, int bytes) {
    full_[state.stage].arrive_expecting(bytes);
    return full_[state.stage];
  }

  // Waits until the item is in its stage. A consumer may wait again for an item that it has not yet released.
  __device__ __forceinline__ void consumer_wait(PipelineState state) { full_[state.stage].wait(state.phase); }

  // Says that this thread has finished reading the stage.
  __device__ __forceinline__ void consumer_release(PipelineState state) { empty_[state.stage].arrive(); }

 private:
  ptx::MBarrier full_[kStages], empty_[kStages];
};

}  // namespace jax_ssm
