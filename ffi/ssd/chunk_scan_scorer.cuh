// The scorer of the chunk scan, which turns a stage's keys, queries and weights into each consumer's scores.
#pragma once

#include "recurrent/decay_mask.cuh"
#include "ssd/chunk_scan.cuh"

namespace jax_ssm::ssd {

// Makes the scores of the first `kHeads` consumers. Two heads at once hide each other's latencies.
template <int kHeads, typename Mma, typename T, int kSlices>
__device__ __forceinline__ void write_scores(const ChunkScanMemory<T, kSlices, true>& memory, int stage) {
  WarpTile<float> g;
  Mma::begin();
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    Mma::template multiply<kAsStored>(g, memory.queries(stage)[s], memory.keys(stage)[s], s > 0);
  }
  Mma::commit();

  const int warp = warp_in_warpgroup();
  const auto mask = [&](int head) {
    const Weights& weights = memory.weights(stage, head);
    return DecayMask<T>(weights.level_and_give, weights.take, warp_tile_row());
  };
  const DecayMask<T> one = mask(0), other = mask(kHeads - 1);
  Mma::wait(g);
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    Fragment<T> first = {}, second = {};
    if (b < 3 && b < warp) {
      first = one.before(g.fragments[b], b), second = other.before(g.fragments[b], b);
    } else if (b == warp) {
      first = one.on_diagonal(g.fragments[b], b), second = other.on_diagonal(g.fragments[b], b);
    }
    store_fragment<kAsStored>(first, memory.scores(stage, 0), warp_tile_row(), 16 * b);
    if (kHeads > 1) store_fragment<kAsStored>(second, memory.scores(stage, 1), warp_tile_row(), 16 * b);
  }
  Mma::publish();
}

// Takes a stage that is loaded, and hands it to the consumers.
template <typename Mma, typename T, int kSlices, bool kOutputs>
__device__ __forceinline__ void score(const Work& work, const ChunkScanMemory<T, kSlices, kOutputs>& memory,
                                      PipelineState current) {
  const int stage = current.stage;
  Mma::publish();
  if constexpr (kOutputs) work.one_head ? write_scores<1, Mma>(memory, stage) : write_scores<2, Mma>(memory, stage);
  memory.pipeline().producer_commit(current);
}

}  // namespace jax_ssm::ssd
