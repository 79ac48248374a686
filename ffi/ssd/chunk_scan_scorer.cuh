// The scorer of the chunk scan, which turns a stage's keys, queries and weights into each consumer's scores.
#pragma once

#include "ssd/chunk_scan.cuh"

namespace jax_ssm::ssd {

// Turns a group's G into one head's causal, decayed scores, one fragment at a time.
template <typename T>
class DecayMask {
 public:
  __device__ __forceinline__ DecayMask(const Weights& weights) : weights(weights) {
    border = weights.level_and_give[warp_tile_row()].x;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      level[i] = weights.level_and_give[warp_tile_row() + fragment_row(i)].x;
      take[i] = weights.take[warp_tile_row() + fragment_row(i)];
      from_border[i] = take[i] * ptx::exp2(level[i] - border);
    }
  }

  // For a fragment left of the diagonal. Each decay is the product of two: from its column to the warp tile's first
  // row,
  // and from there to its own row.
  __device__ __forceinline__ Fragment<T> before(const Fragment<float>& g, int b) const {
    Fragment<T> scores;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float4 q = columns(2 * b + j);
      const float left = q.y * ptx::exp2(border - q.x), right = q.w * ptx::exp2(border - q.z);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scores.pairs[j][i] =
            pack<T>({g.pairs[j][i].x * left * from_border[i], g.pairs[j][i].y * right * from_border[i]});
      }
    }
    return scores;
  }

  __device__ __forceinline__ Fragment<T> on_diagonal(const Fragment<float>& g, int b) const {
    const int below = fragment_row(0) - fragment_column(0);
    Fragment<T> scores = {};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float4 q = columns(2 * b + j);
#pragma unroll
      for (int i = j; i < 2; ++i) {
        const float left = ptx::exp2(level[i] - q.x) * (g.pairs[j][i].x * q.y * take[i]);
        const float right = ptx::exp2(level[i] - q.z) * (g.pairs[j][i].y * q.w * take[i]);
        scores.pairs[j][i] = pack<T>({i > j || below >= 0 ? left : 0.f, i > j || below > 0 ? right : 0.f});
      }
    }
    return scores;
  }

 private:
  __device__ __forceinline__ float4 columns(int j) const {
    return *reinterpret_cast<const float4*>(&weights.level_and_give[fragment_column(j)]);
  }

  const Weights& weights;
  float border, level[2], take[2], from_border[2];
};

// Makes the scores of the first `kHeads` consumers. Two heads at once hide each other's latencies.
template <int kHeads, typename Mma, typename T, int kSlices>
__device__ __forceinline__ void write_scores(const ChunkScanMemory<T, kSlices>& memory, int stage) {
  WarpTile<float> g;
  Mma::begin();
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    Mma::template multiply<kAsStored>(g, memory.queries(stage)[s], memory.keys(stage)[s], s > 0);
  }
  Mma::commit();

  const int warp = __shfl_sync(~0u, warp_tile_row() / 16, 0);
  const DecayMask<T> one(memory.weights(stage, 0)), other(memory.weights(stage, kHeads - 1));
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
template <bool kOutputs, typename Mma, typename T, int kSlices>
__device__ __forceinline__ void score(const Work& work, const ChunkScanMemory<T, kSlices>& memory,
                                      PipelineState current) {
  const int stage = current.stage;
  Mma::publish();
  if constexpr (kOutputs) work.one_head ? write_scores<1, Mma>(memory, stage) : write_scores<2, Mma>(memory, stage);
  memory.pipeline().producer_commit(current);
}

}  // namespace jax_ssm::ssd
