// The online softmax of a warp's 16 queries (Milakov and Gimelshein, 2018), on scores in the tensor cores' layout.
#pragma once

#include "attention/partial.cuh"
#include "common/mma/online_softmax.cuh"

namespace jax_ssm::attention {

// A group's queries are numbered by token, and within a token by head.
struct Query {
  int token, head;

  __device__ __forceinline__ Query(const Params& p, int group, int number)
      : token(number / p.by_heads_per_group), head((group - token) * p.heads_per_group + number) {}
};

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

  // Turns products into logits, from key `first` on: the scale, the cap and ALiBi. __fmul_rn keeps the compiler
  // from fusing a product into the later subtraction of the maximum, so that the largest exponent is exactly 0.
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
    const float2 correction = update_max(logits);
    const float base[2] = {baseline(max_logit[0]), baseline(max_logit[1])};
    for_each_score(logits, [&](float& logit, int i, int) { total[i] += logit = ptx::exp2(logit - base[i]); });
    return correction;
  }

  __device__ __forceinline__ void reduce_totals() {
    total[0] = warp_sum(total[0], 4), total[1] = warp_sum(total[1], 4);
  }

 private:
  // Raises `max_logit` to the largest of `logits`, and brings `total` to it. Returns the factors that did so.
  template <int kFragments>
  __device__ __forceinline__ float2 update_max(const Fragment<float> (&logits)[kFragments]) {
    float correction[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float largest = fmaxf(max_logit[i], row_max(lane_max(logits, i)));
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
