// The producer of the gradient kernel. It fills the stages, and adds up the terms that the consumers leave beside them.
#pragma once

#include "common/ptx/prefetch.cuh"
#include "common/ptx/tma.cuh"
#include "ssd/gradients.cuh"

namespace jax_ssm::ssd {

// A whole warpgroup calls produce() until done(), which is `stages - 1` more times than there are items, and then
// finish().
template <typename T, typename Mma>
class GradientProducer {
 public:
  static constexpr bool kTma = std::is_same_v<Mma, Wgmma>;
  static constexpr int kCommits = 2 * kWarpgroup + kTma;  // for each thread's copies, for its stores, and for TMA

  __device__ __forceinline__ explicit GradientProducer(const GradientPass& pass) : pass(pass) {
    work.chunk.find_tokens(moved_row(), 16, own.indices);
    if (paired) work.partner().find_tokens(moved_row(), 16, partner.indices);
  }

  __device__ __forceinline__ void produce() {
    const int k = next++ - 1, left = k - pass.stages;  // the head slices that enter the stage and leave it
    if (k >= 0 && k < head_slices) {
      const Position position = load_position();
      memory.pipeline.producer_acquire(item);
      fetch_head_slice();
      weigh(position);
      first_row += kTile;
      if (first_row >= extents.p) first_row = 0, ++head;
    } else {
      memory.pipeline.producer_acquire(item);
      if (k <= head_slices) fetch_factors(k < 0);
    }
    if (left >= 0 && warp_tile_row() / 16 == left % 4) write_slopes(left);
    if (k <= head_slices) memory.pipeline.producer_commit(item);
    item.advance(pass.stages);
  }

  __device__ __forceinline__ bool done() const { return next > head_slices + pass.stages; }

  __device__ __forceinline__ void finish() const {
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  static constexpr int kSlices = GradientStage<T>::kSlices, kSpan = GradientStage<T>::kSpan;
  static constexpr int kAhead = 3, kSector = 32;

  // The first two warps have the chunk's positions, and the others the partner's.
  struct Position {
    float high, low, delta, last_high, last_low;
    float other_high, other_low;  // the other chunk's last
  };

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
      if (paired) fetch(stage.tokens[s], partner, place());
    }
    memory.pipeline.producer_commit_after_copies(item);
    if (kTma && thread == 0) memory.pipeline.producer_commit(item);
  }

  __device__ __forceinline__ void fetch_head_slice() const {
    GradientStage<T>& stage = memory.stage(item);
    if constexpr (kTma) {
      if (thread == 0) fetch_states_by_tma(stage);
    } else {
      fetch_states(stage);
    }
    const int column = first_row + moved_column();
    const auto fetch = [&](Tile<T>& tile, const Rows& rows, int side) {
      const T* source = static_cast<const T*>(params.tokens[side]) + (head * extents.p + column);
      rows.fetch(tile.elements + offset, source, extents.heads * extents.p * sizeof(T), column < extents.p);
    };
    fetch(stage.tokens[0], own, 0);
    fetch(stage.tokens[1], own, 1);
    if (paired) fetch(stage.tokens[kSpan], partner, place());
    memory.pipeline.producer_commit_after_copies(item);
  }

  __device__ __forceinline__ void fetch_states_by_tma(GradientStage<T>& stage) const {
    const int slices = work.slices<T>(extents), outer = work.span * extents.heads + head, first = work.part * kSlices;
    ptx::MBarrier& full = memory.pipeline.producer_commit_after_bytes(item, 2 * slices * sizeof(Tile<T>));
#pragma unroll 1
    for (int i = 0; i < 2 * slices; ++i) {
      ptx::copy_box(&stage.states[i % 2][i / 2], pass.checkpoints[i % 2], {0, first_row, first + i / 2, outer}, full);
    }
  }

  __device__ __forceinline__ void fetch_states(GradientStage<T>& stage) const {
    const int64_t first = checkpoint_offset(extents, work.span, head, first_row, work.part * kSlices) + 8 * thread;
#pragma unroll 1
    for (int i = 0; i < 2 * work.slices<T>(extents); ++i) {
      const T* rows = static_cast<const T*>(params.checkpoints[i % 2]) + first + i / 2 * extents.p * kTile;
#pragma unroll
      for (int r = 0; r < kTile; r += 16) {
        copy_octet(stage.states[i % 2][i / 2].elements + offset + r * kTile, rows + r * kTile,
                   first_row + moved_row() + r < extents.p);
      }
    }
  }

  // Without a partner, all threads load the chunk's own.
  __device__ __forceinline__ Position load_position() const {
    const int to_partner = paired ? (1 - 2 * place()) * extents.heads : 0, i = thread % kChunk;
    const Decays* const chunk = params.decays + (uint32_t(work.number) * extents.heads + head);
    const Decays &mine = chunk[thread < kChunk ? 0 : to_partner], &other = chunk[to_partner];
    if (head + kAhead < extents.heads && i * kSector < sizeof(Decays)) {
      ptx::prefetch(reinterpret_cast<const char*>(&mine + kAhead) + i * kSector);
    }
    return {mine.high[i],
            mine.low[i],
            mine.delta[i],
            mine.high[kChunk - 1],
            mine.low[kChunk - 1],
            paired ? other.high[kChunk - 1] : 0.f,
            paired ? other.low[kChunk - 1] : 0.f};
  }

  __device__ __forceinline__ void weigh(const Position& at) const {
    ChunkWeights& weights = memory.stage(item).weights;
    const int of_partner = thread / kChunk, i = thread % kChunk;
    const bool earlier = of_partner == place();
    const float2 from_start = {at.high, at.low}, to_end = {at.last_high - at.high, at.last_low - at.low};
    const float2 inner = earlier ? to_end : from_start, outer = earlier ? from_start : to_end;
    weights.to_border[of_partner][i] = ptx::exp2(inner.x + inner.y) * (of_partner && earlier ? at.delta : 1.f);
    if (of_partner) return;
    weights.decays.high[i] = at.high, weights.decays.low[i] = at.low, weights.decays.delta[i] = at.delta;
    weights.to_state[place()][i] = ptx::exp2(outer.x + outer.y);
    weights.to_state[1 - place()][i] = ptx::exp2((inner.x + at.other_high) + (inner.y + at.other_low));
    if (i == 0) weights.kept = ptx::exp2((at.last_high + at.other_high) + (at.last_low + at.other_low));
  }

  // One warp adds up a head slice's terms. A lane takes two positions.
  __device__ __forceinline__ void write_slopes(int k) const {
    const SlopeTerms& terms = memory.stage(item).terms;
    Slopes& slopes = work.slopes[k * pass.parts];
    const auto pair = [](const float* array) { return reinterpret_cast<const float2*>(array)[lane_id()]; };
    const auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
    const float2 columns =
        add(add(pair(terms.columns[0]), pair(terms.columns[1])), add(pair(terms.columns[2]), pair(terms.columns[3])));
    const float2 read = pair(terms.across[0]), written = pair(terms.across[1]), rows = pair(terms.rows),
                 delta = pair(terms.delta);
    reinterpret_cast<float2*>(slopes.delta)[lane_id()] = add(add(written, columns), pair(terms.diagonal));

    // Lanes 0 to 7 sum `passed`, the next eight `skip`, and the rest the two halves of `beyond`.
    const float4 quad = reinterpret_cast<const float4*>(&terms.passed)[lane_id()];
    const float sum = warp_sum((quad.x + quad.y) + (quad.z + quad.w), 8);
    const float passed = __shfl_sync(~0u, sum, 0), beyond = sum + __shfl_xor_sync(~0u, sum, 8);
    if (lane_id() >= 24) slopes.for_partner[lane_id() - 24] = paired ? passed + beyond : 0.f;
    if (lane_id() == 8 && work.d_skip && !params.skip_per_channel) work.d_skip[work.first_head_slice + k] = sum;
    reinterpret_cast<float2*>(slopes.log_decay)[lane_id()] =
        log_decay_gradients({read.x + (rows.x - columns.x * delta.x), read.y + (rows.y - columns.y * delta.y)},
                            {written.x * delta.x, written.y * delta.y}, passed);
  }

  __device__ __forceinline__ static int place() { return GradientWork::place<T>(); }

  const GradientPass& pass;
  const GradientParams& params = pass.params;
  const Extents& extents = params.extents;
  GradientMemory<T>& memory = GradientMemory<T>::get();
  const GradientWork& work = memory.work;
  const int thread = keep_in_register(threadIdx.x % kWarpgroup), offset = moved_offset<T>();
  const int head_slices = uniform(work.head_slices);
  const bool paired = kSpan > 1 && uniform(work.paired);
  Rows own, partner = {};
  PipelineState item;
  int next = 0;  // item
  int head = uniform(work.first_head_slice / extents.p_slices()),
      first_row = uniform(work.first_head_slice % extents.p_slices() * kTile);
};

}  // namespace jax_ssm::ssd
