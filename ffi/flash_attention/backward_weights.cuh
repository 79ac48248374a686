// The elementwise work of the backward pass, on a warp's 16 owned tokens by 64 streamed ones:
//
//   weight  = exp2((log2(e) * scale * score - offset) - base)
//   d_score = weight * (d_weight - delta)        without the scale, which the epilogue applies
#pragma once

#include "common/math.cuh"
#include "flash_attention/backward_block.cuh"

namespace jax_ssm::flash_attention::backward {

// Calls f(element, j, i, e) for both elements e of each of a lane's pairs, unrolled.
template <typename F>
__device__ __forceinline__ void for_each_element(WarpTile<float>& x, F f) {
  for_each_pair([&](int j, int i) { f(x.pair(j, i).x, j, i, 0), f(x.pair(j, i).y, j, i, 1); });
}

// The statistics of queries that are a warp tile's rows. A lane has those of its two rows in registers.
class RowStatistics {
 public:
  // `statistics` are those of the forward pass, and zero for padding.
  __device__ __forceinline__ void set(const Statistics (&statistics)[2], const float (&deltas)[2]) {
    constexpr float kLargestBase = 0x1p12f;  // whose rounding error is at most 2^-12
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [baseline, log_total] = statistics[i];
      offset_[i] = fabsf(baseline) > kLargestBase ? baseline : 0.f;
      // If `d_out` is not finite, this spoils the weights and so d_v, even where the cleaners have hidden it.
      base_[i] = (baseline - offset_[i]) + log_total + 0.f * deltas[i];
      delta_[i] = deltas[i];
    }
    has_offsets_ = __any_sync(~0u, offset_[0] != 0.f || offset_[1] != 0.f);
  }

  // Writes the warp's 16 queries in the order in which ColumnStatistics reads them.
  __device__ __forceinline__ void store(TileStatistics& tile) const {
    if (lane_id() % 4 != 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = fragment_row(0), place = warp_tile_row() + row / 2 * 4 + 2 * i + row % 2;
      tile.offset[place] = offset_[i], tile.base[place] = base_[i], tile.delta[place] = delta_[i];
    }
    if (lane_id() == 0) tile.has_offsets[warp_tile_row() / 16] = has_offsets_;
  }

  __device__ __forceinline__ bool has_offsets() const { return has_offsets_; }
  __device__ __forceinline__ float offset(int, int i, int) const { return offset_[i]; }
  __device__ __forceinline__ float base(int, int i, int) const { return base_[i]; }
  __device__ __forceinline__ float delta(int, int i, int) const { return delta_[i]; }

 private:
  float offset_[2], base_[2], delta_[2];
  bool has_offsets_;
};

// The statistics of queries that are a warp tile's columns. In shared memory a lane's four columns of each fragment lie
// side by side, so that one load brings them.
class ColumnStatistics {
 public:
  __device__ __forceinline__ explicit ColumnStatistics(const TileStatistics& tile) : tile_(tile) {}

  __device__ __forceinline__ bool has_offsets() const {
    const uint4 flags = reinterpret_cast<const uint4&>(tile_.has_offsets);
    return flags.x | flags.y | flags.z | flags.w;
  }
  __device__ __forceinline__ float offset(int j, int, int e) const { return at(tile_.offset, j, e); }
  __device__ __forceinline__ float base(int j, int, int e) const { return at(tile_.base, j, e); }
  __device__ __forceinline__ float delta(int j, int, int e) const { return at(tile_.delta, j, e); }

 private:
  __device__ __forceinline__ static float at(const float* values, int j, int e) {
    const float4 four = reinterpret_cast<const float4*>(values)[j / 2 * 4 + lane_id() % 4];
    return j % 2 ? (e ? four.w : four.z) : (e ? four.y : four.x);
  }

  const TileStatistics& tile_;
};

// Turns scores into weights. `scale` includes log2(e).
template <typename QueryStatistics>
__device__ __forceinline__ void to_weights(WarpTile<float>& scores, const QueryStatistics& queries, float scale) {
  if (!queries.has_offsets()) {
    for_each_element(scores, [&](float& score, int j, int i, int e) {
      score = ptx::exp2(fmaf(score, scale, -queries.base(j, i, e)));
    });
    return;
  }
  // Huge logits are rounded first, as in the forward pass. Should one still differ by a bit, its weight stops at 1.
  for_each_element(scores, [&](float& score, int j, int i, int e) {
    const float offset = queries.offset(j, i, e), base = queries.base(j, i, e);
    const float huge = (__fmul_rn(score, scale) - offset) - base;
    score = ptx::exp2(offset == 0.f ? fmaf(score, scale, -base) : huge > 0.f ? 0.f : huge);
  });
}

template <typename QueryStatistics>
__device__ __forceinline__ void to_d_scores(WarpTile<float>& d_weights, const WarpTile<float>& weights,
                                            const QueryStatistics& queries) {
  for_each_element(d_weights, [&](float& d_weight, int j, int i, int e) {
    d_weight = (e ? weights.pair(j, i).y : weights.pair(j, i).x) * (d_weight - queries.delta(j, i, e));
  });
}

// Says which of a lane's 32 elements are pairs of tokens that meet.
class BorderMask {
 public:
  __device__ __forceinline__ BorderMask(const Jobs& jobs, const OwnedTile& own, const StageHeader& header)
      : on_border_(header.kind == StageHeader::kBorder) {
    if (!on_border_) return;
    constexpr uint64_t kTwoOfEight = 0x0303030303030303;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = own.tile * kTile + warp_tile_row() + fragment_row(i);
      const uint64_t met = tokens_within(range_of(jobs.owned, jobs.streamed, own.row, token), header.first_token);
      const uint64_t mine = (met & header.real) >> fragment_column(0) & kTwoOfEight;
      bits_ |= (uint32_t(mine) | uint32_t(mine >> 32) << 4) << 2 * i;
    }
  }

  // Sets the other elements to zero, whatever they hold.
  __device__ __forceinline__ void apply(WarpTile<float>& x) const {
    if (!on_border_) return;
    for_each_element(x, [&](float& element, int j, int i, int e) {
      element = bits_ >> (j % 4 * 8 + j / 4 * 4 + 2 * i + e) & 1 ? element : 0.f;
    });
  }

 private:
  bool on_border_;
  uint32_t bits_ = 0;
};

}  // namespace jax_ssm::flash_attention::backward
