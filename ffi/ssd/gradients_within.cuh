// The gradients that stay within a chunk: of G, of the decays between its tokens, and of D.
#pragma once

#include "ssd/gradients.cuh"

namespace jax_ssm::ssd {

// Given d_y * transpose(x), adds to the gradient of G and writes the SlopeTerms that come from W.
__device__ __forceinline__ void through_scores(const WarpTile<float>& d_scores, const WarpTile<float>& g,
                                               const Decays& decays, WarpTile<float>& d_g, SlopeTerms& terms) {
  const int top = warp_tile_row() + fragment_row(0), diagonal = top - fragment_column(0);
  const float high[2] = {decays.high[top], decays.high[top + 8]}, low[2] = {decays.low[top], decays.low[top + 8]};
  float rows[2] = {}, on_diagonal[2] = {};
  float2 columns[8] = {};
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const auto pair_of = [&](const float* array) {
      return *reinterpret_cast<const float2*>(array + fragment_column(j));
    };
    const float2 highs = pair_of(decays.high), lows = pair_of(decays.low), deltas = pair_of(decays.delta);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto element = [&](int e, float float2::* part) {
        const float decay = ptx::exp2((high[i] - highs.*part) + (low[i] - lows.*part));
        const float d_score = 8 * (j - i) + e <= diagonal ? d_scores.pair(j, i).*part * decay : 0.f;
        d_g.pair(j, i).*part += d_score * deltas.*part;
        // The diagonal has no decay. Were it in both sums, it would cancel and take small terms with it.
        const float w = d_score * g.pair(j, i).*part;
        if (8 * (j - i) + e < diagonal) {
          rows[i] += w * deltas.*part;
          columns[j].*part += w;
        } else {
          on_diagonal[i] += w;
        }
      };
      element(0, &float2::x);
      element(1, &float2::y);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float row = warp_sum(rows[i], 4), own = warp_sum(on_diagonal[i], 4);
    if (lane_id() % 4 == 0) terms.rows[top + 8 * i] = row, terms.diagonal[top + 8 * i] = own;
  }
  *reinterpret_cast<float2*>(terms.columns[warp_tile_row() / 16] + fragment_column(lane_id() / 4)) =
      column_sums(columns);
}

// Where the gradient of D goes for a row of a head slice, if D has a value for each channel.
__device__ __forceinline__ float* d_skip_of_row(const GradientParams& params, int chunk, int head_slice, int row) {
  const Extents& extents = params.extents;
  const int head = head_slice / extents.p_slices(), channel = head_slice % extents.p_slices() * kTile + row;
  return channel < extents.p ? params.d_skip + (int64_t{chunk} * extents.heads + head) * extents.p + channel : nullptr;
}

template <typename T, typename Mma>
__device__ __forceinline__ void sum_within(const GradientPass& pass, const GradientWork& work) {
  const GradientParams& params = pass.params;
  const Extents& extents = params.extents;
  const GradientMemory<T> memory = {pass.stages, keep_in_register(shared_memory())};

  HeadSliceCursor next(extents, work.first_head_slice);
  const auto fetch = [&](int stage) {
    const Decays& source = params.decays[uint32_t(work.number) * extents.heads + next.head];
    next.advance(extents);
    const int i = threadIdx.x % kWarpgroup;
    if (i >= sizeof(Decays) / sizeof(float4)) return;
    ptx::copy_async(reinterpret_cast<float4*>(&memory.decays(stage)) + i, reinterpret_cast<const float4*>(&source) + i);
  };

  WarpTile<float> g = {}, d_g = {};
  const auto start = [&] {
    sync_block();
    const GradientStage<T>& stage = memory.stage(pass.stages - 1);
    Mma::begin();
#pragma unroll
    for (int s = 0; s < stage.kSlices; ++s)
      Mma::template multiply<kAsStored>(g, stage.states[0][s], stage.states[1][s], s > 0);
    Mma::commit();
    Mma::wait(g);
  };

  const auto use = [&](int k, int index) {
    const GradientStage<T>& stage = memory.stage(index);
    WarpTile<float> d_scores;
    Mma::begin();
    Mma::template multiply<kAsStored>(d_scores, stage.tokens[0], stage.tokens[1], false);
    Mma::commit();
    Mma::wait(d_scores);
    through_scores(d_scores, g, memory.decays(index), d_g, memory.terms(k));

    if (!params.d_skip || work.part > 0) return;
    const float2 d_skip = row_products<kTransposed>(stage.tokens[0], stage.tokens[1]);
    if (params.skip_per_channel) {
      const float mine[2] = {warp_sum(d_skip.x, 4), warp_sum(d_skip.y, 4)};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float* target =
            d_skip_of_row(params, work.number, work.first_head_slice + k, warp_tile_row() + fragment_row(i));
        if (target && lane_id() % 4 == 0) *target = mine[i];
      }
    } else if (const float total = warp_sum(d_skip.x + d_skip.y); lane_id() == 0) {
      memory.terms(k).skip[warp_tile_row() / 16] = total;
    }
  };

  for_each_head_slice<Mma>(work.head_slices, pass.stages, fetch, start, use);

  const WarpTile<T> rounded = round_to<T>(d_g);
  store_warp_tile<kAsStored>(rounded, memory.stage(0).tokens[0], warp_tile_row());
  store_warp_tile<kTransposed>(rounded, memory.stage(0).tokens[1], warp_tile_row());
  Mma::publish();
  sync_block();
}

}  // namespace jax_ssm::ssd
