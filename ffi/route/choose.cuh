// One warp routes one token. Lane j gets its j-th best expert, and then that expert's weight.
#pragma once

#include <cstdint>

#include "common/math.cuh"
#include "route/rule.h"

namespace jax_ssm::route {

// The key of an expert that has been chosen. `ordered` gives only larger ones.
constexpr uint32_t kTaken = 0;

// Integers in the order of the floats. NaN counts as infinity, and the two zeros are equal.
__device__ __forceinline__ uint32_t ordered(float x) {
  const uint32_t bits = __float_as_uint(x != x ? INFINITY : x == 0.f ? 0.f : x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ __forceinline__ float from_ordered(uint32_t key) {
  return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key);
}

// A softmax over all of a token's logits.
class Softmax {
 public:
  Softmax() = default;

  __device__ __forceinline__ Softmax(const float* logits, int count) {
    for (int i = threadIdx.x % 32; i < count; i += 32) largest_ = fmaxf(largest_, logits[i]);
    largest_ = warp_max(largest_);
    float sum = 0.f;
    for (int i = threadIdx.x % 32; i < count; i += 32) sum += (*this)(logits[i]);
    factor_ = 1.f / warp_sum(sum);
  }

  __device__ __forceinline__ float operator()(float logit) const {
    return factor_ * ptx::exp2(kLog2E * (logit - largest_));
  }

 private:
  float largest_ = -INFINITY, factor_ = 1.f;
};

// Gives the lowest key to the experts outside the best groups. A group's merit is the sum of its two best keys.
__device__ __forceinline__ void close_groups(const Rule& rule, uint32_t* keys) {
  const int lane = threadIdx.x % 32, size = rule.count / rule.groups;
  uint32_t best = kTaken, second = kTaken;
  __syncwarp();
  for (int i = 0; lane < rule.groups && i < size; ++i) {
    const uint32_t key = keys[lane * size + i];
    second = max(second, min(best, key));
    best = max(best, key);
  }
  const uint32_t merit = ordered(from_ordered(best) + (size > 1 ? from_ordered(second) : 0.f));
  int better = 0;
  for (int group = 0; group < rule.groups; ++group) {
    const uint32_t other = __shfl_sync(~0u, merit, group);
    better += other > merit || (other == merit && group < lane);
  }
  const uint32_t open = __ballot_sync(~0u, better < rule.top_groups);
  __syncwarp();
  for (int i = lane; i < rule.count; i += 32) {
    if (!(open >> i / size & 1)) keys[i] = ordered(-INFINITY);
  }
}

// Whatever the logits hold, the first `top_k` lanes get distinct experts, and the others get 0. `keys` is the warp's
// shared memory, with a word for each expert. A tie goes to the lower index.
__device__ __forceinline__ int choose(const Rule& rule, const float* logits, uint32_t* keys) {
  const int lane = threadIdx.x % 32;
  const bool grouped = rule.top_groups < rule.groups;
  const bool by_score = rule.bias || grouped;  // otherwise the scores are in the order of the logits
  const Softmax softmax = by_score && !rule.sigmoid ? Softmax(logits, rule.count) : Softmax();

  constexpr int kEach = kMaxExperts / 32;
  float own[kEach], biases[kEach];
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    const int i = 32 * j + lane;
    own[j] = i < rule.count ? logits[i] : 0.f;
    biases[j] = i < rule.count && rule.bias ? rule.bias[i] : 0.f;
  }
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    if (32 * j >= rule.count) break;
    const float key = by_score ? (rule.sigmoid ? sigmoid(own[j]) : softmax(own[j])) + biases[j] : own[j];
    if (32 * j + lane < rule.count) keys[32 * j + lane] = ordered(key);
  }
  if (grouped) close_groups(rule, keys);

  // From here on a lane touches only its own keys.
  int chosen = 0;
  for (int round = 0; round < rule.top_k; ++round) {
    uint32_t best = kTaken;
    int index = 0;
#pragma unroll 8
    for (int i = lane; i < rule.count; i += 32) {
      if (const uint32_t key = keys[i]; key > best) best = key, index = i;
    }
    const uint32_t highest = __reduce_max_sync(~0u, best);
    const int winner = __reduce_min_sync(~0u, best == highest ? index : kMaxExperts);
    if (winner % 32 == lane) keys[winner] = kTaken;
    if (round == lane) chosen = winner;
  }
  return chosen;
}

// `expert` is the result of `choose`.
__device__ __forceinline__ float weigh(const Rule& rule, const float* logits, int expert) {
  const bool chosen = static_cast<int>(threadIdx.x % 32) < rule.top_k;
  const float logit = logits[expert];
  if (rule.sigmoid) {
    const float score = chosen ? sigmoid(logit) : 0.f;
    return rule.scale * (rule.normalize ? score / (warp_sum(score) + rule.epsilon) : score);
  }
  if (!rule.normalize) return rule.scale * Softmax(logits, rule.count)(logit);
  const float largest = warp_max(chosen ? logit : -INFINITY);
  const float score = chosen ? ptx::exp2(kLog2E * (logit - largest)) : 0.f;
  return rule.scale * score / warp_sum(score);
}

}  // namespace jax_ssm::route
