// Reads the ranges and their summaries. Whatever they hold, what these functions return is within bounds.
#pragma once

#include <climits>

#include "flash_attention/params.h"

namespace jax_ssm::flash_attention {

__device__ __forceinline__ Range operator&(Range a, Range b) { return {max(a.low, b.low), min(a.high, b.high)}; }

// The range of a token of `side`, cut to the tokens of `other`. It is {-1, -1} for padding and outside the row.
__device__ __forceinline__ Range range_of(const Side& side, const Side& other, int row, int token) {
  if (token < 0 || token >= side.tokens) return {-1, -1};
  const Range range = side.ranges[int64_t{row} * side.tokens + token];
  if (range.low < 0) return {-1, -1};
  return {min(range.low, other.tokens), max(0, min(range.high, other.tokens))};
}

// The summary of the tokens from 64 * `index` on.
__device__ __forceinline__ Summary summary_of(const Side& side, int row, int index) {
  if (index < 0 || index >= side.summaries_per_row()) return {{INT_MAX, 0}, {0, INT_MAX}, 0};
  return side.summaries[int64_t{row} * side.summaries_per_row() + index];
}

// Bit i is set if the token `first` + i exists and is not padding.
__device__ __forceinline__ uint64_t real_tokens(const Side& side, int row, int first) {
  const int index = first >> 6, shift = first & 63;  // these round down, also below 0
  return summary_of(side, row, index).real >> shift | summary_of(side, row, index + 1).real << 1 << (63 - shift);
}

// Bit i is set if `range` has the token `first` + i.
__device__ __forceinline__ uint64_t tokens_within(Range range, int first) {
  const auto below = [&](int end) { return end <= first ? 0 : ~uint64_t{0} >> (64 - min(end - first, 64)); };
  return below(range.high) & ~below(range.low);
}

}  // namespace jax_ssm::flash_attention
