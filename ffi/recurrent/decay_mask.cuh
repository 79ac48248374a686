// The decays between a chunk's positions, applied to the products of their queries and keys.
#pragma once

#include "common/mma/tile.cuh"

namespace jax_ssm {

// Turns sixteen rows of a chunk's G into causal, decayed scores, one fragment at a time. For q <= r, the score is
// G[r, q] * exp2(level[r] - level[q]) * take[r] * give[q].
template <typename T>
class DecayMask {
 public:
  // `scales` multiply this lane's two rows.
  __device__ __forceinline__ DecayMask(const float2* level_and_give, const float* takes, int first_row,
                                       float2 scales = {1.f, 1.f})
      : level_and_give(level_and_give) {
    border = level_and_give[first_row].x;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      level[i] = level_and_give[first_row + fragment_row(i)].x;
      take[i] = takes[first_row + fragment_row(i)] * (i ? scales.y : scales.x);
      from_border[i] = take[i] * ptx::exp2(level[i] - border);
    }
  }

  // For a fragment left of the diagonal. Each decay is the product of two: from its column to the first row, and
  // from there to its own row.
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
    return *reinterpret_cast<const float4*>(&level_and_give[fragment_column(j)]);
  }

  const float2* level_and_give;
  float border, level[2], take[2], from_border[2];
};

}  // namespace jax_ssm
