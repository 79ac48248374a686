// Turns a stage's keys, queries and weights into each carrier's scores.
#pragma once

#include "ssd/sweep.cuh"

namespace jax_ssm::ssd {

// Turns a group's G into one head's causal, decayed scores.
template <typename T>
__device__ __forceinline__ void write_scores(const Strip<float>& g, const Weights& weights, Tile<T>& tile) {
  float level[2], take[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    level[i] = weights.level_and_give[strip_row() + block_row(i)].x;
    take[i] = weights.take[strip_row() + block_row(i)];
  }
  const int diagonal = strip_row() + block_row(0) - block_column(0);
  Strip<T> scores;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float4 q = *reinterpret_cast<const float4*>(&weights.level_and_give[block_column(j)]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float left = ptx::exp2(level[i] - q.x) * (g.pair(j, i).x * q.y * take[i]);
      const float right = ptx::exp2(level[i] - q.z) * (g.pair(j, i).y * q.w * take[i]);
      scores.pair(j, i) = pack<T>({8 * (j - i) <= diagonal ? left : 0.f, 8 * (j - i) < diagonal ? right : 0.f});
    }
  }
  store_strip<kAsStored>(scores, tile, strip_row());
}

// Takes a stage that is loaded, and hands it to the carriers.
template <typename Products, typename T, int kSlices>
__device__ __forceinline__ void score(const Pass& pass, const Work& work, const SweepMemory<T, kSlices>& memory,
                                      int stage) {
  Products::publish();
  if (!pass.params.outputs) {
#pragma unroll 1
    for (int carrier = 0; carrier < work.units; ++carrier) ptx::arrive(stage_ready(stage, carrier), 2 * kWarpgroup);
    return;
  }
  Strip<float> g;
  Products::begin();
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    Products::template multiply<kAsStored>(g, memory.queries(stage)[s], memory.keys(stage)[s], s > 0);
  }
  Products::commit();
  Products::wait(g);
#pragma unroll 1
  for (int carrier = 0; carrier < work.units; ++carrier) {
    write_scores(g, memory.weights(stage, carrier), memory.scores(stage, carrier));
    Products::publish();
    ptx::arrive(stage_ready(stage, carrier), 2 * kWarpgroup);
  }
}

}  // namespace jax_ssm::ssd
