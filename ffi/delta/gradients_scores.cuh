// The gradients that stay within a chunk: of the scores P and A, and of the decays between its tokens.
#pragma once

#include "delta/gradients.cuh"
#include "recurrent/chunk_sums.cuh"

namespace jax_ssm::delta {

// The row of a tile that a lane's pairs (j, i) are in.
__device__ __forceinline__ int own_row(int i) { return warp_tile_row() + fragment_row(i); }

// A lane's parts of a head's HeadTerms, which it sums over the head's slices.
struct LaneTerms {
  float read[2];
  float other[2];  // d_beta on side 0, and `written` on side 1
  float2 columns;
  float passed;
};

// Turns the products of a side's vectors with the keys into those of the normalized ones, and zeroes all that are not
// below the diagonal. The diagonal has no decay. Were it in M, it would cancel and take small terms with it.
__device__ __forceinline__ void normalize_scores(WarpTile<float>& scores, const float (&reciprocal_norm)[2],
                                                 const Factors& factors) {
  const int diagonal = own_row(0) - fragment_column(0);
  for_each_pair([&](int j, int i) {
    const float2 keys = weights_at(factors.key_scale, j), raw = scores.pair(j, i);
    scores.pair(j, i) = {8 * (j - i) < diagonal ? raw.x * reciprocal_norm[i] * keys.x : 0.f,
                         8 * (j - i) + 1 < diagonal ? raw.y * reciprocal_norm[i] * keys.y : 0.f};
  });
}

// Given a side's cotangents times transpose(Z), adds to the gradient of its scores and to the sums of M. `weight` is
// the factor of each row of the cotangents.
__device__ __forceinline__ void through_decays(const WarpTile<float>& product, const WarpTile<float>& scores, int side,
                                               const float (&weight)[2], const Factors& factors,
                                               WarpTile<float>& d_scores, LaneTerms& terms) {
  const int last = own_row(0) - fragment_column(0) - side;  // P has a diagonal, and A has none
  const float high[2] = {factors.high[own_row(0)], factors.high[own_row(1)]};
  const float low[2] = {factors.low[own_row(0)], factors.low[own_row(1)]};
  float2 columns[8] = {};
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float2 highs = weights_at(factors.high, j), lows = weights_at(factors.low, j);
    const float2 betas = weights_at(factors.beta, j);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto element = [&](int e, float float2::* part) {
        const float decay = ptx::exp2((high[i] - highs.*part) + (low[i] - lows.*part));
        const float factor = weight[i] * betas.*part * decay;
        const float d_score = 8 * (j - i) + e <= last ? product.pair(j, i).*part * factor : 0.f;
        d_scores.pair(j, i).*part += d_score;
        terms.read[i] += d_score * scores.pair(j, i).*part;
        columns[j].*part += d_score * scores.pair(j, i).*part;
      };
      element(0, &float2::x);
      element(1, &float2::y);
    }
  }
  const float2 sums = column_sums(columns);
  terms.columns = {terms.columns.x + sums.x, terms.columns.y + sums.y};
}

// Both consumers call this.
__device__ __forceinline__ void store_terms(const LaneTerms& own, int side, HeadTerms& terms) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float read = warp_sum(own.read[i], 4), other = warp_sum(own.other[i], 4);
    if (lane_id() % 4 > 0) continue;
    terms.read[side][own_row(i)] = read;
    (side == 0 ? terms.d_beta : terms.written)[own_row(i)] = other;
  }
  const int warp = threadIdx.x / 32;
  *reinterpret_cast<float2*>(terms.columns[warp] + fragment_column(lane_id() / 4)) = own.columns;
  if (side == 1) return;
  const float passed = warp_sum(own.passed);
  if (lane_id() == 0) terms.passed[warp] = passed;
}

// One warp adds up a head's terms, and stores its d_beta and d_log_decay. A lane takes two positions.
__device__ __forceinline__ void store_head_gradients(const GradientParams& params, const TokenHeader& header,
                                                     const HeadTerms& terms) {
  constexpr float kUnderflow = -126.f;
  const Factors& factors = header.factors;
  float from_here[2], before[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int i = 2 * lane_id() + e;
    float columns = 0.f;
#pragma unroll
    for (int warp = 0; warp < kGradientConsumerWarps; ++warp) columns += terms.columns[warp][i];
    from_here[e] = (terms.read[0][i] + terms.read[1][i]) - columns;
    before[e] = terms.written[i];
  }
  const float kept = ptx::exp2(factors.high[kChunk - 1] + factors.low[kChunk - 1]);
  const float passed = (terms.passed[0] + terms.passed[1]) + (terms.passed[2] + terms.passed[3]);
  const float2 sums = log_decay_gradients(from_here, before, kept * passed);
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int i = 2 * lane_id() + e, token = header.tokens[i];
    if (token < 0) continue;
    const int64_t index = int64_t{token} * params.extents.heads + header.head;
    params.d_beta.store(index, terms.d_beta[i] * ptx::reciprocal(factors.held[i]));
    // Where the decay underflows, its true gradient is zero and the sum holds only rounding errors.
    const float step = factors.high[i] - (i > 0 ? factors.high[i - 1] : 0.f);
    if (params.d_log_decay) params.d_log_decay.store(index, step < kUnderflow ? 0.f : e == 0 ? sums.x : sums.y);
  }
}

}  // namespace jax_ssm::delta
