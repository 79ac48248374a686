// The weights and scores of a chunk, and how a scan applies them. Keys and queries stay as the caller gave them, so the
// weights carry their norms too.
#pragma once

#include "common/math.cuh"
#include "delta/chunk_scan.cuh"
#include "recurrent/decay_mask.cuh"

namespace jax_ssm::delta {

// One chunk of one head, by position. A scan transposes its inputs X and what it makes of them, so the weights scale
// columns. With the state S, the raw queries Q and keys K, the Inverse C^T, and the scores P:
//
//   forwards                                          backwards
//   R = X + S K^T read                                R = X P + S K^T read
//   R = R + R beta C^T                                R = R + R beta C
//   outputs = S Q^T query + R P^T, or R               outputs = R held
//   S = kept S + R write K                            S = kept S + R write K + X query Q
struct alignas(16) Weights {
  float read[kChunk], beta[kChunk], write[kChunk], query[kChunk], held[kChunk];
  float2 level_and_give[kChunk];  // for the DecayMask. Forwards, beta is part of `give`
  float take[kChunk];
  float kept;
};

// Makes the weights of one position. With `normalize`, write_scores() adds the query's scale.
__device__ __forceinline__ void weigh(Weights& weights, const Factors& factors, int place, const ScanWork& work) {
  const float high = factors.high[place], low = factors.low[place];
  const float beta = factors.beta[place], held = factors.held[place], key_scale = factors.key_scale[place];
  const float query_scale = work.problem.normalize ? 1.f : factors.query_scale[place];
  const float from_start = ptx::exp2(high + low);
  const float to_end = ptx::exp2((factors.high[kChunk - 1] - high) + (factors.low[kChunk - 1] - low));
  const bool backwards = work.scan.backwards();
  weights.read[place] = (backwards ? to_end : -from_start) * key_scale;
  weights.beta[place] = beta;
  weights.write[place] = (backwards ? -from_start : to_end) * key_scale * beta;
  weights.query[place] = from_start * query_scale;
  weights.held[place] = held;
  weights.level_and_give[place] = {high, ptx::exp2(-low) * key_scale * (backwards ? 1.f : beta)};
  weights.take[place] = ptx::exp2(low) * query_scale;
  if (place == kChunk - 1) weights.kept = from_start;
}

// The norms of a warp's sixteen queries. A lane has a share of two of them.
class QueryNorms {
 public:
  template <typename T>
  __device__ __forceinline__ void add(const Fragment<T>& queries) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const float2 pair = unpack<T>(queries.pairs[k / 2][k % 2]);
      float& sum = squares[k / 2][k % 2];
      sum = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sum));
    }
  }

  // What remains to multiply this lane's two queries by.
  __device__ __forceinline__ float2 scales(const Problem& problem) const {
    if (!problem.normalize) return {1.f, 1.f};
    const auto of_row = [&](int i) { return problem.scale * normalizer(warp_sum(squares[0][i] + squares[1][i], 4)); };
    return {of_row(0), of_row(1)};
  }

 private:
  float squares[2][2] = {};
};

// Turns g = Q K^T into this warp's rows of one head's scores, and completes its weights with the queries' `scales`.
template <typename T>
__device__ __forceinline__ void write_scores(Tile<T>& scores, Weights& weights, const WarpTile<float>& g,
                                             float2 scales) {
  const int warp = warp_in_warpgroup();
  const DecayMask<T> mask(weights.level_and_give, weights.take, warp_tile_row(), scales);
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    Fragment<T> fragment = {};
    if (b < 3 && b < warp) {
      fragment = mask.before(g.fragments[b], b);
    } else if (b == warp) {
      fragment = mask.on_diagonal(g.fragments[b], b);
    }
    store_fragment<kAsStored>(fragment, scores, warp_tile_row(), 16 * b);
  }
  if (const int i = lane_id() % 4; i < 2) weights.query[warp_tile_row() + fragment_row(i)] *= i ? scales.y : scales.x;
}

// In the backward scan, a head's first slice leaves the queries' scales for the gradient kernel.
__device__ __forceinline__ void keep_query_scales(const ScanWork& work, int k, const HeadSlice& slice, float2 scales) {
  const int i = lane_id() % 4;
  if (!work.scan.backwards() || !work.problem.normalize || slice.p_slice > 0 || i >= 2) return;
  Factors& factors = work.problem.factors[work.record(k, slice.head)];
  factors.query_scale[warp_tile_row() + fragment_row(i)] = i ? scales.y : scales.x;
}

// x * diag(weights), in the type `To`.
template <typename To, typename From>
__device__ __forceinline__ WarpTile<To> weighted(const WarpTile<From>& x, const float* weights) {
  WarpTile<To> result;
  for_each_pair([&](int j, int i) {
    const float2 pair = unpack<From>(x.pair(j, i)), weight = weights_at(weights, j);
    result.pair(j, i) = pack<To>({pair.x * weight.x, pair.y * weight.y});
  });
  return result;
}

// x = x * diag(weights) + inputs
template <typename T>
__device__ __forceinline__ void weigh_and_add(WarpTile<float>& x, const float* weights, const WarpTile<T>& inputs) {
  for_each_pair([&](int j, int i) {
    const float2 input = unpack<T>(inputs.pair(j, i)), weight = weights_at(weights, j);
    float2& pair = x.pair(j, i);
    pair = {fmaf(pair.x, weight.x, input.x), fmaf(pair.y, weight.y, input.y)};
  });
}

}  // namespace jax_ssm::delta
