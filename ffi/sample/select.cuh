// Finds where top-k and top-p cut a row, by radix selection. Weights are integers, so their sums have the same bits in
// any order. The whole block must call each function.
#pragma once

#include "sample/row.cuh"

namespace jax_ssm::sample {

constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kOwnBins = kBins / kThreads;

// The tokens above `key`, and those equal to it up to the id `last`.
struct Cut {
  uint32_t key;
  int last = INT_MAX;

  __device__ __forceinline__ bool keeps(float x, int id) const {
    return key_of(x) > key || (key_of(x) == key && id <= last);
  }
};

// The key at which the weights, added up from the highest key down, reach a target.
struct Crossing {
  uint32_t key;
  uint32_t spare;  // by how much they pass the target, with all the tokens that have this key
};

struct Histogram {
  uint32_t bins[kBins];
  uint32_t bin, missing, spare;  // where the target is reached, what is missing before that bin, and what is left after
};

// Each pass divides the keys from `low` to `high` among the bins, and narrows them to the bin that reaches the target.
// `key` and `weight` are functions of a logit and its id. `target` is a function of the total weight.
template <typename Key, typename Weight, typename Target>
__device__ __forceinline__ Crossing find_crossing(const Row& row, Histogram& histogram, uint32_t low, uint32_t high,
                                                  Key key, Weight weight, Target target) {
  uint32_t span = high - low, missing = 0;
  const int top = kBins - 1 - kOwnBins * threadIdx.x;  // this thread's bins run down from here
#pragma unroll 1
  while (true) {
    const int shift = max(0, 32 - kDigitBits - __clz(span));
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) histogram.bins[top - i] = 0;
    __syncthreads();
    row.for_each([&](float x, int id) {
      const uint32_t offset = key(x, id) - low;
      if (offset > span) return;
      if (const uint32_t amount = weight(x, id)) atomicAdd(&histogram.bins[offset >> shift], amount);
    });
    __syncthreads();

    uint32_t own[kOwnBins], sum = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) sum += own[i] = histogram.bins[top - i];
    auto [before, total] = block_prefix_sum(sum);
    if (total == 0) return {low, 0};  // only settings that are out of range lead here
    if (missing == 0) missing = min(max(target(total), 1u), total);
#pragma unroll
    for (int i = 0; i < kOwnBins; before += own[i++]) {
      if (before >= missing || before + own[i] < missing) continue;
      histogram.bin = top - i;
      histogram.missing = missing - before;
      histogram.spare = before + own[i] - missing;
    }
    __syncthreads();

    const uint32_t skipped = histogram.bin << shift;
    low += skipped;
    if (shift == 0) return {low, histogram.spare};
    span = min(span - skipped, (1u << shift) - 1);
    missing = histogram.missing;
  }
}

// Of the tokens that `outer` keeps, the fewest of the highest whose weights reach a target. A tie goes to the lower id.
// `weight` is a function of a logit, and `target` of the total weight.
template <typename Weight, typename Target>
__device__ __forceinline__ Cut narrow(const Row& row, Histogram& histogram, Cut outer, Weight weight, Target target) {
  const Crossing crossing = find_crossing(
      row, histogram, outer.key, row.best.key, [](float x, int) { return key_of(x); },
      [&](float x, int id) { return outer.keeps(x, id) ? weight(x) : 0u; }, target);
  const uint32_t each = weight(value_of(crossing.key));
  const int last = crossing.key == outer.key ? outer.last : INT_MAX;
  if (crossing.spare < each || each == 0) return {crossing.key, last};

  // Some of the tied tokens are not needed. A second selection, on the ids, finds the last that is.
  const Crossing among_tied = find_crossing(
      row, histogram, ~(row.size - 1u), ~0u, [](float, int id) { return ~static_cast<uint32_t>(id); },
      [&](float x, int id) -> uint32_t { return key_of(x) == crossing.key && id <= last; },
      [&](uint32_t tied) { return tied - crossing.spare / each; });
  return {crossing.key, static_cast<int>(~among_tied.key)};
}

__device__ __forceinline__ Cut top_k(const Row& row, Histogram& histogram, int k) {
  return narrow(
      row, histogram, {row.lowest}, [](float) { return 1u; }, [&](uint32_t) { return static_cast<uint32_t>(k); });
}

}  // namespace jax_ssm::sample
