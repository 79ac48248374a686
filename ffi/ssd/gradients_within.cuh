// The gradients that stay within a chunk: of G, and of the decays between its tokens.
#pragma once

#include "ssd/gradients.cuh"

namespace jax_ssm::ssd {

// A warp needs only the fragments up to the diagonal. It keeps the diagonal one last, so that all warps run the same
// code for it: the block's loops together must fit the instruction cache. This says where fragment `b` belongs.
__device__ __forceinline__ int true_fragment(int b, int warp) { return b == 3 ? warp : b == warp ? 3 : b; }

// Given d_y * transpose(x), adds to the gradient of G and writes the SlopeTerms that come from W.
template <typename T>
__device__ __forceinline__ void through_scores(WarpTile<float>& d_scores, const ParkedTile& parked_g,
                                               const Decays& decays, WarpTile<float>& d_g, SlopeTerms& terms,
                                               int warp) {
  const int top = 16 * warp + fragment_row(0), diagonal = fragment_row(0) - fragment_column(0);
  const float high[2] = {decays.high[top], decays.high[top + 8]}, low[2] = {decays.low[top], decays.low[top + 8]};
  float rows[2] = {}, on_diagonal[2] = {};
  float2 columns[8] = {};
  const auto add_columns = [&](int j) {
    const bool masked = j >= 6;
    const int true_j = masked ? 2 * warp + j % 2 : j;
    const float2 highs = weights_at(decays.high, true_j), lows = weights_at(decays.low, true_j),
                 deltas = weights_at(decays.delta, true_j);
    float2 g[2];
    parked_g.load(true_j, g);
#pragma unroll
    for (int i = masked ? j % 2 : 0; i < 2; ++i) {
      const bool crossed = masked && i == j % 2;
      const auto element = [&](int e, float float2::* part) {
        const float decay = ptx::exp2((high[i] - highs.*part) + (low[i] - lows.*part));
        const float d_score = !crossed || e <= diagonal ? d_scores.pair(j, i).*part * decay : 0.f;
        d_g.pair(j, i).*part += d_score * deltas.*part;
        // The diagonal has no decay. Were it in both sums, it would cancel and take small terms with it.
        const float w = d_score * g[i].*part;
        if (!crossed || e < diagonal) {
          rows[i] += w * deltas.*part;
          columns[j].*part += w;
        } else {
          on_diagonal[i] += w;
        }
      };
      element(0, &float2::x);
      element(1, &float2::y);
    }
  };
#pragma unroll
  for (int b = 0; b < 3; ++b) {
    if (b < warp) add_columns(2 * b), add_columns(2 * b + 1);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      float2& last = d_scores.pair(6 + k / 2, k % 2);
      const float2 own = d_scores.pair(2 * b + k / 2, k % 2);
      last = {b == warp ? own.x : last.x, b == warp ? own.y : last.y};
    }
  }
  add_columns(6), add_columns(7);

  const float row = row_sum(rows), own = row_sum(on_diagonal);
  (lane_id() & 2 ? terms.diagonal : terms.rows)[top + lane_id() % 2 * 8] = lane_id() & 2 ? own : row;
  if (const int e = diagonal; kSkipFromScores<T> && (e == 0 || e == 1)) {
    const float2 upper = d_scores.pair(6, 0), lower = d_scores.pair(7, 1);
    terms.skip[8 * warp + fragment_row(0)] = e ? upper.y + lower.y : upper.x + lower.x;
  }
  const int j = 2 * true_fragment(lane_id() / 8, warp) + lane_id() / 4 % 2;
  *reinterpret_cast<float2*>(terms.columns[warp] + fragment_column(j)) = column_sums(columns);
}

// Calls before_item() before it waits for each item.
template <typename T, typename Mma, typename F>
__device__ __forceinline__ void sum_within(const GradientPass& pass, F before_item) {
  GradientMemory<T>& memory = GradientMemory<T>::get();
  const int warp = uniform(warp_tile_row() / 16), head_slices = uniform(memory.work.head_slices);
  WarpTile<float> d_g = {};
  PipelineState item;
#pragma unroll 1
  for (int k = -1; k <= head_slices; ++k, item.advance(pass.stages)) {
    before_item();
    GradientStage<T>& stage = await_item<Mma>(memory, item);
    if (k < 0) {
      multiply_factors<Mma>(memory.g[0], stage.states[0], stage.states[1]);
    } else if (k < head_slices) {
      WarpTile<float> d_scores;
      Mma::begin();
      Mma::template multiply<kAsStored>(d_scores, stage.tokens[0], stage.tokens[1], false);
      Mma::commit();
      Mma::wait(d_scores);
      through_scores<T>(d_scores, memory.g[0], stage.weights.decays, d_g, stage.terms, warp);
    } else {
      const WarpTile<T> rounded = round_to<T>(d_g);
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        store_fragment<kAsStored>(rounded.fragments[b], stage.tokens[stage.kSpan], 16 * warp,
                                  16 * true_fragment(b, warp));
      }
      sync_consumers();
    }
    memory.pipeline.consumer_release(item);
  }
}

}  // namespace jax_ssm::ssd
