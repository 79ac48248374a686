// How a block of ssd_chunk_scan_sm90 takes its jobs. Its first warp describes each one, and hands it to all its warps.
#pragma once

#include "ssd/chunk_scan.cuh"

namespace jax_ssm::ssd {

class Jobs {
 public:
  __device__ __forceinline__ Jobs(const Pass& pass, Barriers& shared) : pass(pass), shared(shared) {}

  // The producer calls this before each receive(). The counter gives indices in order, so a second chained half waits
  // only for a first one that some block has already taken, behind jobs of still lower indices.
  __device__ __forceinline__ void hand_out() const {
    if (uniform(warp_tile_row()) > 0) return;
    Work work;
    work.chunks = -1;
#pragma unroll 1
    for (bool own = number == 0; work.chunks < 0 && (pass.counter || own); own = false) {
      const int index =
          pass.counter ? __shfl_sync(~0u, lane_id() == 0 ? atomicAdd(pass.counter, 1) : 0, 0) : blockIdx.x;
      if (index >= pass.jobs + pass.chained) break;
      work = Work(pass, index);
    }
    const PipelineState state = shared.jobs.at(number);
    shared.jobs.producer_acquire(state);
    if (lane_id() == 0) shared.works[state.stage] = work, shared.jobs.producer_commit(state);
    __syncwarp();
  }

  // Returns false if there is no further job.
  __device__ __forceinline__ bool receive(Work& work) {
    const PipelineState state = shared.jobs.at(number++);
    shared.jobs.consumer_wait(state);
    work = shared.works[state.stage];
    shared.jobs.consumer_release(state);
    return work.chunks >= 0;
  }

 private:
  const Pass& pass;
  Barriers& shared;
  uint32_t number = 0;
};

}  // namespace jax_ssm::ssd
