// The producer of the gradient kernel. It fills the stages, and adds up the terms that the consumers leave beside them.
#pragma once

#include "ssd/gradients.cuh"

namespace jax_ssm::ssd {

// A whole warpgroup calls produce() until done(), which is `stages - 1` more times than there are items, and then
// finish().
template <typename T>
class GradientProducer {
 public:
  __device__ __forceinline__ explicit GradientProducer(const GradientPass& pass) : pass(pass) {
    work.chunk.find_tokens(moved_row(), 16, own.indices);
    if (work.paired) work.partner().find_tokens(moved_row(), 16, partner.indices);
  }

  __device__ __forceinline__ void produce() {
    const int k = next++ - 1, left = k - pass.stages;  // the head slices that enter the stage and leave it
    memory.pipeline.producer_acquire(item);
    if (k == -1 || k == work.head_slices) {
      fetch_factors(k < 0);
    } else if (k < work.head_slices) {
      fetch_head_slice();
    }
    if (k <= work.head_slices) memory.pipeline.producer_commit_after_copies(item);
    if (left >= 0 && warp_tile_row() / 16 == left % 4) write_slopes(left);
    if (k <= work.head_slices) memory.pipeline.producer_commit(item);
    item.advance(pass.stages);
  }

  __device__ __forceinline__ bool done() const { return next > work.head_slices + pass.stages; }

  __device__ __forceinline__ void finish() const {
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  static constexpr int kSlices = GradientStage<T>::kSlices, kSpan = GradientStage<T>::kSpan;

  // At the end the consumers have the chunk's own factors in their registers.
  __device__ __forceinline__ void fetch_factors(bool with_own) const {
    GradientStage<T>& stage = memory.stage(item);
#pragma unroll 1
    for (int s = 0; s < kSlices; ++s) {
      const int column = (work.part * kSlices + s) * kTile + moved_column();
      const auto fetch = [&](Tile<T>& tile, const Rows& rows, int side) {
        rows.fetch(tile.elements + offset,
                   static_cast<const T*>(params.factors[side]) + (work.group * extents.n + column),
                   extents.groups * extents.n * sizeof(T), column < extents.n);
      };
      if (with_own) fetch(stage.states[0][s], own, 0), fetch(stage.states[1][s], own, 1);
      if (work.paired) fetch(stage.tokens[s], partner, 1 - work.far_side());
    }
  }

  __device__ __forceinline__ void fetch_head_slice() {
    GradientStage<T>& stage = memory.stage(item);
    const int left = extents.p - first_row, thread = threadIdx.x % kWarpgroup;
    const auto fetch_tokens = [&](Tile<T>& tile, const Rows& rows, int side) {
      const T* source = static_cast<const T*>(params.tokens[side]) + (head * extents.p + first_row + moved_column());
      rows.fetch(tile.elements + offset, source, extents.heads * extents.p * sizeof(T), moved_column() < left);
    };
    fetch_tokens(stage.tokens[0], own, 0);
    fetch_tokens(stage.tokens[1], own, 1);
    if (work.paired) fetch_tokens(stage.tokens[kSpan], partner, 1 - work.far_side());

    const int64_t first = checkpoint_offset(extents, work.span, head, first_row, work.part * kSlices) + 8 * thread;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const T* rows = static_cast<const T*>(params.checkpoints[side]) + first;
#pragma unroll
      for (int s = 0; s < kSlices; ++s, rows += extents.p * kTile) {
        if (s >= work.slices<T>(extents)) break;
#pragma unroll
        for (int r = 0; r < kTile; r += 16) {
          copy_octet(stage.states[side][s].elements + offset + r * kTile, rows + r * kTile, moved_row() + r < left);
        }
      }
    }

    const int of_partner = thread / kChunk, quad = thread % kChunk;
    if (quad < sizeof(Decays) / sizeof(float4) && (work.paired || !of_partner)) {
      const Decays& source =
          params.decays[uint32_t(work.number + of_partner * (1 - 2 * work.place)) * extents.heads + head];
      ptx::copy_async(reinterpret_cast<float4*>(&stage.decays[of_partner]) + quad,
                      reinterpret_cast<const float4*>(&source) + quad);
    }
    first_row += kTile;
    if (first_row >= extents.p) first_row = 0, ++head;
  }

  // One warp adds up a head slice's terms. A lane takes two positions.
  __device__ __forceinline__ void write_slopes(int k) const {
    const SlopeTerms& terms = memory.stage(item).terms;
    const int64_t head_slice = int64_t{work.number} * extents.heads * extents.p_slices() + work.first_head_slice + k;
    Slopes& slopes = params.slopes[head_slice * pass.parts + work.part];
    float from_here[2], before[2], weight[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int i = 2 * lane_id() + e;
      const float columns = (terms.columns[0][i] + terms.columns[1][i]) + (terms.columns[2][i] + terms.columns[3][i]);
      from_here[e] = terms.across[0][i] + (terms.rows[i] - columns * terms.delta[i]);
      before[e] = terms.across[1][i] * terms.delta[i];
      weight[e] = terms.across[1][i] + columns + terms.diagonal[i];
    }
    reinterpret_cast<float2*>(slopes.delta)[lane_id()] = {weight[0], weight[1]};
    const float passed = warp_sum(terms.passed[lane_id()]);
    reinterpret_cast<float2*>(slopes.log_decay)[lane_id()] = log_decay_gradients(from_here, before, passed);
    if (work.paired) {
      const float beyond = warp_sum(terms.beyond[lane_id()] + terms.beyond[32 + lane_id()]);
      if (lane_id() < 8) slopes.for_partner[lane_id()] = passed + beyond;
    }
    if (params.skip_per_channel) return;
    if (float* const d_skip = work.d_skip<T>(params, k, 0)) {
      if (const float total = warp_sum(terms.skip[lane_id()]); lane_id() == 0) *d_skip = total;
    }
  }

  const GradientPass& pass;
  const GradientParams& params = pass.params;
  const Extents& extents = params.extents;
  GradientMemory<T>& memory = GradientMemory<T>::get();
  const GradientWork& work = memory.work;
  const int offset = moved_offset<T>();
  Rows own, partner = {};
  PipelineState item;
  int next = 0;  // item
  int head = work.first_head_slice / extents.p_slices(), first_row = work.first_head_slice % extents.p_slices() * kTile;
};

}  // namespace jax_ssm::ssd
