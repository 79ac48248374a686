// The online softmax of a warp's 16 queries (Milakov and Gimelshein, 2018), on scores in the tensor cores' layout.
#pragma once

#include "attention/partial.cuh"
#include "common/mma/tile.cuh"

namespace jax_ssm::attention {

// A group's queries are numbered by token, and within a token by head.
struct Query {
  int token, head;

  __device__ __forceinline__ Query(const Params& p, int group, int number)
      : token(number / p.by_heads_per_group), head((group - token) * p.heads_per_group + number) {}
};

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

// A lane has two queries, fragment_row(0) and fragment_row(1). Keys are counted from the first that the block takes.
class Softmax {
 public:
  float max_logit[2] = {-INFINITY, -INFINITY}, total[2] = {};  // `total` is this lane's part until `reduce_totals`

  __device__ __forceinline__ Softmax(const Params& p, const Row& row, int group, int first_query, Range keys)
      : scale_(p.scale * p.cache.scales[kKey].factor(cache_group(p, group))) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Query query(p, group, first_query + fragment_row(i));
      active_[i] = row.attends(p, query.token, query.head) && !row.overruns(p, query.token);
      const Range seen = row.seen(p, query.token, query.token) & keys;
      seen_[i] = active_[i] ? Range{seen.low - keys.low, seen.high - keys.low} : Range{};
      own_key_[i] = active_[i] ? row.past + query.token - keys.low : 0;
      slope_[i] = p.slopes ? kLog2E * p.slopes[query.head] : 0.f;
    }
  }

  __device__ __forceinline__ bool any_active() const { return __any_sync(~0u, active_[0] || active_[1]); }
  __device__ __forceinline__ bool sees(int i, int key) const { return seen_[i].has(key); }

  // The keys that all the warp's active queries see.
  __device__ __forceinline__ Range seen_by_all() const {
    const auto own = [&](int i) { return active_[i] ? seen_[i] : Range{0, INT_MAX}; };
    const Range both = own(0) & own(1);
    return {__reduce_max_sync(~0u, both.low), __reduce_min_sync(~0u, both.high)};
  }

  // Turns products into logits, from key `first` on: the scale, the cap and ALiBi. __fmul_rn keeps the compiler
  // from fusing a product into the later subtraction of the maximum; see `exponentiate`.
  template <bool kExact, int kFragments>
  __device__ __forceinline__ void to_logits(const Params& p, Fragment<float> (&scores)[kFragments], int first) const {
    if (p.softcap == 0.f) {
      for_each_score(scores, [scale = kLog2E * scale_](float& score, int, int) { score = __fmul_rn(score, scale); });
    } else {
      const float inner = scale_ * ptx::reciprocal(p.softcap), outer = kLog2E * p.softcap;
      for_each_score(scores, [&](float& score, int, int) {
        score = __fmul_rn(outer, kExact ? tanhf(inner * score) : 2.f * sigmoid(2.f * inner * score) - 1.f);
      });
    }
    if (p.slopes) {
      for_each_score(scores, [&](float& score, int i, int key) { score += slope_[i] * (first + key - own_key_[i]); });
    }
  }

  // Drops the keys outside each query's range. Most tiles have none.
  template <int kFragments>
  __device__ __forceinline__ void mask(Fragment<float> (&scores)[kFragments], int first) const {
    const auto whole = [&](int i) { return !active_[i] || (sees(i, first) && sees(i, first + 16 * kFragments - 1)); };
    if (__all_sync(~0u, whole(0) && whole(1))) return;
    for_each_score(scores, [&](float& score, int i, int key) { score = sees(i, first + key) ? score : -INFINITY; });
  }

  // Turns logits into weights. Returns the factors that bring earlier sums to the new maxima.
  template <int kFragments>
  __device__ __forceinline__ float2 exponentiate(Fragment<float> (&logits)[kFragments]) {
    const float2 correction = update_max(logits, 1.f);
    const float base[2] = {baseline(max_logit[0]), baseline(max_logit[1])};
    for_each_score(logits, [&](float& logit, int i, int) { total[i] += logit = ptx::exp2(logit - base[i]); });
    return correction;
  }

  // The same for the logits `scale * scores`, with a positive `scale`, in one instruction fewer for each score.
  //
  // The fused multiply-add does not round its product, but the maximum that it subtracts is rounded. So the largest
  // exponent is not 0 but that rounding error, which overflows once logits are large. Such a tile rounds its logits
  // first, and then the maximum is exactly one of them.
  template <int kFragments>
  __device__ __forceinline__ float2 exponentiate(Fragment<float> (&scores)[kFragments], float scale) {
    constexpr float kLargestFusedLogit = 0x1p20f;  // whose rounding error is at most 1/16
    const float2 correction = update_max(scores, scale);
    const float base[2] = {baseline(max_logit[0]), baseline(max_logit[1])};
    if (__any_sync(~0u, fmaxf(fabsf(base[0]), fabsf(base[1])) > kLargestFusedLogit)) {
      for_each_score(scores, [&](float& score, int, int) { score = __fmul_rn(score, scale); });
      scale = 1.f;
    }
    for_each_score(scores,
                   [&](float& score, int i, int) { total[i] += score = ptx::exp2(fmaf(score, scale, -base[i])); });
    return correction;
  }

  __device__ __forceinline__ void reduce_totals() {
    total[0] = warp_sum(total[0], 4), total[1] = warp_sum(total[1], 4);
  }

 private:
  // Raises `max_logit` to the largest of `scale * scores`, and brings `total` to it. Returns the factors that did so.
  template <int kFragments>
  __device__ __forceinline__ float2 update_max(const Fragment<float> (&scores)[kFragments], float scale) {
    float correction[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float largest = -INFINITY;
#pragma unroll
      for (const Fragment<float>& fragment : scores) {  // four at a time, which shortens the chain of dependent steps
        const float2 a = fragment.pairs[0][i], b = fragment.pairs[1][i];
        largest = fmaxf(largest, fmaxf(fmaxf(a.x, a.y), fmaxf(b.x, b.y)));
      }
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = fmaxf(max_logit[i], scale * fmaxf(largest, __shfl_xor_sync(~0u, largest, 2)));
      correction[i] = ptx::exp2(max_logit[i] - baseline(largest));
      max_logit[i] = largest;
      total[i] *= correction[i];
    }
    return {correction[0], correction[1]};
  }

  float scale_, slope_[2];
  Range seen_[2];
  int own_key_[2];
  bool active_[2];
};

template <int kFragments>
__device__ __forceinline__ void scale_rows(Fragment<float> (&sums)[kFragments], float2 factors) {
  for_each_score(sums, [&](float& sum, int i, int) { sum *= i ? factors.y : factors.x; });
}

template <typename T>
__device__ __forceinline__ Fragment<T> round_fragment(const Fragment<float>& fragment) {
  const auto& x = fragment.pairs;
  return {{{pack<T>(x[0][0]), pack<T>(x[0][1])}, {pack<T>(x[1][0]), pack<T>(x[1][1])}}};
}

// One query's accumulator in shared memory, with its features in order.
template <int kHeadSize>
struct alignas(32) SharedAccumulator {
  float sums[kHeadSize];
  float2 max_and_total;

  __device__ __forceinline__ Partial part(int feature) const {
    return {max_and_total.x, max_and_total.y, load_features(sums, DType::kFloat32, feature)};
  }
};

// Stores the accumulators of a warp's first `count` queries. kFromBytes undoes the permutation for 8-bit cells that
// panel.cuh describes.
template <bool kFromBytes, int kFragments>
__device__ __forceinline__ void store_accumulator(const Fragment<float> (&sums)[kFragments], const Softmax& softmax,
                                                  SharedAccumulator<16 * kFragments>* queries, int count) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (fragment_row(i) >= count) continue;
    float* mine = queries[fragment_row(i)].sums;
#pragma unroll
    for (int k = 0; k < kFragments; ++k) {
      const float2 a = sums[k].pairs[0][i], b = sums[k].pairs[1][i];
      if constexpr (kFromBytes) {
        *reinterpret_cast<float4*>(mine + 16 * k + 2 * fragment_column(0)) = {a.x, b.x, a.y, b.y};
      } else {
        *reinterpret_cast<float2*>(mine + 16 * k + fragment_column(0)) = a;
        *reinterpret_cast<float2*>(mine + 16 * k + fragment_column(1)) = b;
      }
    }
    if (lane_id() % 4 == 0) queries[fragment_row(i)].max_and_total = {softmax.max_logit[i], softmax.total[i]};
  }
}

}  // namespace jax_ssm::attention
