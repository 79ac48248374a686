// The gradients that cross a chunk's borders. Side 0 sums d_y * state into d_C, and side 1 x * d_state into d_B.
#pragma once

#include "common/any_vector.cuh"
#include "ssd/gradients.cuh"

namespace jax_ssm::ssd {

// One warp adds up a head slice's terms. A lane takes two positions.
__device__ __forceinline__ void write_slopes(const SlopeTerms& terms, Slopes& slopes) {
  float from_here[2], before[2], weight[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int i = 2 * lane_id() + e;
    const float columns = (terms.columns[0][i] + terms.columns[1][i]) + (terms.columns[2][i] + terms.columns[3][i]);
    from_here[e] = terms.read[i] + (terms.rows[i] - columns * terms.delta[i]);
    before[e] = terms.written[i] * terms.delta[i];
    weight[e] = terms.written[i] + columns + terms.diagonal[i];
  }
  const float passed = warp_sum(terms.passed[lane_id() % 8], 8);
  reinterpret_cast<float2*>(slopes.log_decay)[lane_id()] = log_decay_gradients(from_here, before, passed);
  reinterpret_cast<float2*>(slopes.delta)[lane_id()] = {weight[0], weight[1]};
}

template <typename T, typename Mma>
__device__ __forceinline__ void sum_across(const GradientPass& pass, const GradientWork& work, int side) {
  constexpr int kSlices = GradientStage<T>::kSlices;
  const GradientParams& params = pass.params;
  const Extents& extents = params.extents;
  const GradientMemory<T> memory = {pass.stages, keep_in_register(shared_memory())};
  const int slices = min(kSlices, extents.n_slices() - work.part * kSlices), warp = threadIdx.x % kWarpgroup / 32;

  // Calls f(slice, half, i, index) for each of this lane's octets of a [token, copies, g, n] array.
  const auto each_octet = [&](int copies, int copy, auto f) {
    int tokens[2];
    work.chunk.find_tokens(warp_tile_row() + fragment_row(0), 8, tokens);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t token = tokens[i];
#pragma unroll
      for (int half = 0; half < 2 * kSlices; ++half) {
        const int column = work.part * kSlices * kTile + octet_column(half);
        const int64_t row = (token * copies + copy) * extents.groups + work.group;
        if (token >= 0 && column < extents.n) f(half / 2, half % 2, i, row * extents.n + column);
      }
    }
  };
  WarpTile<T> factor[kSlices] = {};
  each_octet(1, 0, [&](int s, int half, int i, int64_t index) {
    set_octet(factor[s], half, i, Vector<T, 8>::load(static_cast<const T*>(params.factors[side]) + index));
  });
  const auto stage_factor = [&](int stage) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s)
      store_warp_tile<kAsStored>(factor[s], memory.stage(stage).states[side][s], warp_tile_row());
    Mma::publish();
    sync_block();
  };

  Rows tokens;
  work.chunk.find_tokens(moved_row(), 16, tokens.indices);
  const int offset = moved_offset<T>(), in_checkpoint = keep_in_register(moved_row() * kTile + moved_column());
  const T* const checkpoints = static_cast<const T*>(params.checkpoints[side]) +
                               checkpoint_offset(extents, work.number, 0, 0, work.part * kSlices);
  HeadSliceCursor next(extents, work.first_head_slice);
  const auto fetch = [&](int index) {
    GradientStage<T>& stage = memory.stage(index);
    const int left = extents.p - next.first_row, column = in_checkpoint % unsigned{kTile};
    const T* source = static_cast<const T*>(params.tokens[side]) + (next.head * extents.p + next.first_row + column);
    tokens.fetch(stage.tokens[side].elements + offset, source, extents.heads * extents.p * sizeof(T), column < left);
    const T* rows =
        checkpoints + int64_t{next.head * extents.n_slices() * extents.p + next.first_row} * kTile + in_checkpoint;
#pragma unroll
    for (int s = 0; s < kSlices; ++s, rows += extents.p * kTile) {
      if (s >= slices) break;
#pragma unroll
      for (int r = 0; r < kTile * kTile; r += 16 * kTile) {
#pragma unroll
        for (int e = r; e < r + 8; e += Tile<T>::kVector) {
          ptx::copy_async(stage.states[side][s].elements + offset + e, rows + e, in_checkpoint + r < left * kTile);
        }
      }
    }
    next.advance(extents);
  };

  // The warps of side 0 take turns to write a head slice's Slopes, once all three warpgroups have stored its terms.
  const auto finish = [&](int k) {
    if (side != 0 || warp != k % 4) return;
    const int64_t head_slice = int64_t{work.number} * extents.heads * extents.p_slices() + work.first_head_slice + k;
    const SlopeTerms& terms = memory.terms(k);
    write_slopes(terms, params.slopes[head_slice * pass.parts + work.part]);
    if (params.d_skip && !params.skip_per_channel && work.part == 0 && lane_id() == 0) {
      params.d_skip[head_slice] = (terms.skip[0] + terms.skip[1]) + (terms.skip[2] + terms.skip[3]);
    }
  };

  WarpTile<float> accumulator[kSlices] = {};
  const auto use = [&](int k, int index) {
    const GradientStage<T>& stage = memory.stage(index);
    const Decays& decays = memory.decays(index);
    SlopeTerms& terms = memory.terms(k);
    if (k > 0) finish(k - 1);

    const float last_high = decays.high[kChunk - 1], last_low = decays.low[kChunk - 1];
    float decay[2], scale[2], delta[2];
    float2 dots[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = warp_tile_row() + fragment_row(i);
      const float high = decays.high[row], low = decays.low[row];
      delta[i] = decays.delta[row];
      decay[i] = ptx::exp2(side == 0 ? high + low : (last_high - high) + (last_low - low));
      scale[i] = side == 0 ? decay[i] : decay[i] * delta[i];
    }
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      if (s >= slices) break;
      WarpTile<float> product;
      Mma::begin();
      Mma::template multiply<kTransposed>(product, stage.tokens[side], stage.states[side][s], false);
      Mma::commit();
      Mma::wait(product);
      for_each_pair([&](int j, int i) {
        if constexpr (sizeof(T) == 2) ptx::pin(factor[s].pair(j, i));  // or its unpacked form would fill the registers
        const float2 value = product.pair(j, i), own = unpack<T>(factor[s].pair(j, i));
        float2& total = accumulator[s].pair(j, i);
        total = {total.x + scale[i] * value.x, total.y + scale[i] * value.y};
        dots[i] = {dots[i].x + own.x * value.x, dots[i].y + own.y * value.y};
      });
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = warp_tile_row() + fragment_row(i);
      const float dot = decay[i] * warp_sum(dots[i].x + dots[i].y, 4);
      if (lane_id() % 4 > 0) continue;
      (side == 0 ? terms.read : terms.written)[row] = dot;
      if (side == 1) terms.delta[row] = delta[i];
    }

    const float2 passed =
        side < slices ? row_products<kAsStored>(stage.states[0][side], stage.states[1][side]) : float2{};
    const float total = ptx::exp2(last_high + last_low) * warp_sum(passed.x + passed.y);
    if (lane_id() == 0) terms.passed[4 * side + warp] = total;
  };

  for_each_head_slice<Mma>(work.head_slices, pass.stages, fetch, [&] { stage_factor(pass.stages - 1); }, use);
  finish(work.head_slices - 1);

  // Epilogue: add the gradient that passes through G, and store the accumulators.
  stage_factor(0);
  Mma::begin(accumulator);
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    Mma::template multiply<kTransposed>(accumulator[s], memory.stage(0).tokens[side],
                                        memory.stage(0).states[1 - side][s], true);
  }
  Mma::commit();
  Mma::wait(accumulator);
  each_octet(params.head_splits, work.head_split, [&](int s, int half, int i, int64_t index) {
    float values[8];
    octet(accumulator[s], half, i).to(values);
    AnyVector<8>::store(params.d_factors[side], index, values);
  });
}

}  // namespace jax_ssm::ssd
