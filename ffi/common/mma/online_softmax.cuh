// The online softmax of a warp's 16 queries (Milakov and Gimelshein, 2018), on scores in the tensor cores' layout.
//
// Logits are in base 2. A lane has two queries, fragment_row(0) and fragment_row(1), and a quarter of their scores.
#pragma once

#include "common/math.cuh"
#include "common/mma/tile.cuh"

namespace jax_ssm {

// Calls f(score, i, key) for each of a lane's scores, unrolled. `i` says which of the lane's two queries it belongs to.
template <int kFragments, typename F>
__device__ __forceinline__ void for_each_score(Fragment<float> (&scores)[kFragments], F f) {
#pragma unroll
  for (int j = 0; j < 2 * kFragments; ++j) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float2& pair = scores[j / 2].pairs[j % 2][i];
      f(pair.x, i, fragment_column(j));
      f(pair.y, i, fragment_column(j) + 1);
    }
  }
}

template <int kFragments>
__device__ __forceinline__ void scale_rows(Fragment<float> (&sums)[kFragments], float2 factors) {
  for_each_score(sums, [&](float& sum, int i, int) { sum *= i ? factors.y : factors.x; });
}

template <typename T>
__device__ __forceinline__ Fragment<T> round_fragment(const Fragment<float>& fragment) {
  const auto& x = fragment.pairs;
  return {{{pack<T>(x[0][0]), pack<T>(x[0][1])}, {pack<T>(x[1][0]), pack<T>(x[1][1])}}};
}

// A lane's scores for one query, in up to 128 columns, as bits: column fragment_column(j) + e is bit 2 j + e.
using ColumnMask = uint32_t;

// The lane's columns from `low` up to, and not including, `high`.
__device__ __forceinline__ ColumnMask columns_within(int low, int high) {
  const auto below = [](int end) {
    const int past = min(max(end - fragment_column(0), 0), 128);
    return static_cast<ColumnMask>((uint64_t{1} << (past / 8 * 2 + min(past % 8, 2))) - 1);
  };
  return below(high) & ~below(low);
}

// Drops the scores of each of the lane's two queries that are not in its mask.
template <int kFragments>
__device__ __forceinline__ void mask(Fragment<float> (&scores)[kFragments], const ColumnMask (&seen)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kFragments; ++j) {
      float2& pair = scores[j / 2].pairs[j % 2][i];
      pair = {seen[i] & 1u << 2 * j ? pair.x : -INFINITY, seen[i] & 2u << 2 * j ? pair.y : -INFINITY};
    }
  }
}

// The largest of this lane's scores for its query `i`. Ignores NaN.
template <int kFragments>
__device__ __forceinline__ float lane_max(const Fragment<float> (&scores)[kFragments], int i) {
  const auto of = [&](const Fragment<float>& fragment) {  // four at a time, which shortens the chain of dependent steps
    const float2 a = fragment.pairs[0][i], b = fragment.pairs[1][i];
    return fmaxf(fmaxf(a.x, a.y), fmaxf(b.x, b.y));
  };
  float largest = of(scores[0]);
#pragma unroll
  for (int k = 1; k < kFragments; ++k) largest = fmaxf(largest, of(scores[k]));
  return largest;
}

// The largest of the values in a query's four lanes.
__device__ __forceinline__ float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// A weight is exp2(logit - baseline). A query's baseline rises to its largest logit only when that exceeds it by more
// than kSlack (Zadouri and others, "FlashAttention-4"), so after the first tile the sums seldom need rescaling.
class OnlineSoftmax {
 public:
  float baseline[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // of this lane's weights

  // Turns scores into the weights of the logits `scale * scores`, for a positive `scale`. Returns whether the warp's
  // earlier sums must be multiplied by `correction`, which is only then set. No query's result depends on another's.
  template <int kFragments>
  __device__ __forceinline__ bool exponentiate(Fragment<float> (&scores)[kFragments], float scale, float2& correction) {
    float largest[2], factor[2] = {scale, scale}, base[2] = {baseline[0], baseline[1]};
    bool unusual = false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      largest[i] = __fmul_rn(scale, lane_max(scores, i));
      unusual |= largest[i] - base[i] > kSlack | fabsf(base[i]) > kLargestFusedLogit;
    }
    unusual = __any_sync(~0u, unusual);
    if (unusual) {
      correction = {raise(0, largest[0], base[0]), raise(1, largest[1], base[1])};
      // The fused multiply-add below does not round its product, but the baseline is rounded. So the largest exponent
      // is off by that rounding error, which overflows once logits are huge. Such logits are rounded first.
      const bool huge[2] = {fabsf(base[0]) > kLargestFusedLogit, fabsf(base[1]) > kLargestFusedLogit};
      if (__any_sync(~0u, huge[0] || huge[1])) {
        for_each_score(scores, [&](float& score, int i, int) { score = __fmul_rn(score, huge[i] ? scale : 1.f); });
        factor[0] = huge[0] ? 1.f : scale, factor[1] = huge[1] ? 1.f : scale;
      }
    }
    for_each_score(scores,
                   [&](float& score, int i, int) { total[i] += score = ptx::exp2(fmaf(score, factor[i], -base[i])); });
    return unusual;
  }

 private:
  static constexpr float kSlack = 8.f;                  // so a weight is at most 256, which float16 holds
  static constexpr float kLargestFusedLogit = 0x1p12f;  // whose rounding error is at most 2^-12

  // Updates query i's baseline and total, and returns the factor that did so. `base` becomes the baseline, or 0 while
  // there is no logit, which avoids subtracting -inf from itself.
  __device__ __forceinline__ float raise(int i, float largest, float& base) {
    largest = row_max(largest);
    const float old = baseline[i];
    if (largest - old > kSlack) baseline[i] = largest;
    base = baseline[i] == -INFINITY ? 0.f : baseline[i];
    const float correction = ptx::exp2(old - base);
    total[i] *= correction;
    return correction;
  }
};

// Two features of the output. A factor of 0 gives zeros even from NaN.
template <typename T>
__device__ __forceinline__ Pair<T> normalize(float2 sums, float factor) {
  return factor == 0.f ? 0 : pack<T>({factor * sums.x, factor * sums.y});
}

// Writes the output of the lane's query `i` straight from registers, unless `target` is null. Neighbouring lanes first
// swap pairs of features, so that each lane stores 8 bytes and a query's four lanes fill a 32-byte sector.
template <typename T, int kFragments>
__device__ __forceinline__ void store_output(const Fragment<float> (&sums)[kFragments], int i, float factor, T* target,
                                             int head_size) {
  const bool odd = lane_id() % 2;
  const int feature = fragment_column(odd) - 2 * odd, features = target ? head_size - feature : 0;
#pragma unroll
  for (int k = 0; k < kFragments; ++k) {
    const uint32_t left = normalize<T>(sums[k].pairs[0][i], factor), right = normalize<T>(sums[k].pairs[1][i], factor);
    const uint32_t theirs = __shfl_xor_sync(~0u, odd ? left : right, 1);
    if (16 * k < features) {
      *reinterpret_cast<uint2*>(target + feature + 16 * k) = odd ? uint2{theirs, right} : uint2{left, theirs};
    }
  }
}

}  // namespace jax_ssm
