// What the consumer warpgroups of the attention kernels share: their side of a pipeline, their turns, and the epilogue.
#pragma once

#include "common/mma/online_softmax.cuh"
#include "common/mma/panel.cuh"
#include "common/mma/pipeline.cuh"

namespace jax_ssm {

// Waits for an item, and returns its stage.
template <int kStages>
__device__ __forceinline__ int await(Pipeline<kStages>& pipeline, uint32_t item) {
  pipeline.consumer_wait(pipeline.at(item));
  return pipeline.at(item).stage;
}

// Says that this thread has finished reading an item.
template <int kStages>
__device__ __forceinline__ void release(Pipeline<kStages>& pipeline, uint32_t item) {
  pipeline.consumer_release(pipeline.at(item));
}

// The same for a whole warp, with one arrival. That orders the other lanes' reads too, but compute-sanitizer can miss
// this and report a race, so other pipelines count an arrival for each thread.
template <int kStages>
__device__ __forceinline__ void release_by_warp(Pipeline<kStages>& pipeline, uint32_t item) {
  __syncwarp();
  if (lane_id() == 0) release(pipeline, item);
  __syncwarp();
}

// Consumers take turns to start their products, at the barriers from 1 to `consumers`. The last one begins by ending a
// turn, so that the first can start.
__device__ __forceinline__ void await_turn(int consumer) { ptx::barrier(1 + consumer, 2 * kWarpgroup); }

__device__ __forceinline__ void end_turn(int consumer, int consumers) {
  ptx::barrier_arrive(1 + next_stage(consumer, consumers), 2 * kWarpgroup);
}

// Writes a warp's 16 rows of output, times `factors`. They pass through its rows of `panel`, so that each store fills
// whole lines of 128 bytes. target(row) is where one of the 16 goes, or null.
template <typename T, int kWidth, typename F>
__device__ __forceinline__ void store_through(Panel<T, kTile, kWidth>& panel, const Fragment<float> (&sums)[4 * kWidth],
                                              float2 factors, int head_size, F target) {
#pragma unroll
  for (int k = 0; k < 4 * kWidth; ++k) {
    const auto& x = sums[k].pairs;
    const Fragment<T> out = {{{normalize<T>(x[0][0], factors.x), normalize<T>(x[0][1], factors.y)},
                              {normalize<T>(x[1][0], factors.x), normalize<T>(x[1][1], factors.y)}}};
    store_fragment<kAsStored>(out, panel.tile(k / 4), warp_tile_row(), k % 4 * 16);
  }
  __syncwarp();
  const int feature = lane_id() % 8 * 8;
#pragma unroll
  for (int step = 0; step < 16; step += 4) {
    const int row = step + lane_id() / 8;
    T* const out = target(row);
#pragma unroll
    for (int n = 0; n < kWidth; ++n) {
      const uint4 vector = *reinterpret_cast<const uint4*>(panel.tile(n).at(warp_tile_row() + row, feature));
      if (out && n * kTile + feature < head_size) *reinterpret_cast<uint4*>(out + n * kTile + feature) = vector;
    }
  }
}

}  // namespace jax_ssm
