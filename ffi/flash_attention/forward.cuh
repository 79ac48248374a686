// What the two forward kernels share: runs of queries, masks, and the last step of the softmax.
#pragma once

#include <algorithm>
#include <cfloat>
#include <stdexcept>

#include "common/mma/online_softmax.cuh"
#include "flash_attention/heads.cuh"
#include "flash_attention/loads.cuh"
#include "flash_attention/ranges.cuh"

namespace jax_ssm::flash_attention {

// Neighbouring queries, each of which shares a key with the one before it, so that all belong to one sequence. Queries
// that see no key may lie among them. A kernel takes one run at a time and loads no value outside its keys. Otherwise a
// weight of zero times another sequence's NaN would spoil the run.
struct Run {
  int tokens;
  Range keys;    // that any of them sees; {0, 0} if there are none
  Range shared;  // that all of them see, apart from those that see none
};

// The run that starts at the first of `count` queries, where range(i) gives the keys of the i-th. A warp calls it.
template <typename F>
__device__ __forceinline__ Run find_run(int count, F range) {
  Run run = {count, {INT_MAX, 0}, {0, INT_MAX}};
#pragma unroll 1
  for (int first = 0; first < run.tokens; first += 32) {
    const int token = first + lane_id();
    const Range own = token < count ? range(token) : Range{};
    const uint32_t earlier = __ballot_sync(~0u, !own.empty()) & ((1u << lane_id()) - 1);
    const int nearest = __shfl_sync(~0u, own.high, 31 - __clz(earlier | 1));
    const int reach = earlier ? nearest : run.keys.high;
    const uint32_t starts = __ballot_sync(~0u, !own.empty() && reach > 0 && own.low >= reach);
    if (starts) run.tokens = first + __ffs(starts) - 1;
    const bool counts = !own.empty() && token < run.tokens;
    run.keys = {min(run.keys.low, __reduce_min_sync(~0u, counts ? own.low : INT_MAX)),
                max(run.keys.high, __reduce_max_sync(~0u, counts ? own.high : 0))};
    run.shared = run.shared & Range{__reduce_max_sync(~0u, counts ? own.low : 0),
                                    __reduce_min_sync(~0u, counts ? own.high : INT_MAX)};
  }
  if (run.keys.empty()) run.keys = run.shared = {0, 0};
  return run;
}

__device__ __forceinline__ ColumnMask columns_within(Range columns) {
  return jax_ssm::columns_within(columns.low, columns.high);
}

// The lane's columns among 64 that have a bit each.
__device__ __forceinline__ ColumnMask columns_among(uint64_t columns) {
  uint64_t bits = columns >> fragment_column(0) & 0x0303030303030303;
  bits = (bits | bits >> 6) & 0x000f000f000f000f;
  bits = (bits | bits >> 12) & 0x000000ff000000ff;
  return (bits | bits >> 24) & 0xffff;
}

// OnlineSoftmax takes only a positive scale. Any other is applied to the scores first, before the mask.
struct Scale {
  float early, late;  // `early` is 1 if there is nothing to do

  __host__ __device__ explicit Scale(float scale) {
    const float base_2 = kLog2E * scale;
    early = base_2 >= FLT_MIN ? 1.f : base_2;
    late = base_2 >= FLT_MIN ? base_2 : 1.f;
  }
};

// Where a query's statistics go, or null if they are not wanted.
__device__ __forceinline__ Statistics* statistics_of(const ForwardParams& p, int row, int token, int head) {
  const Side& queries = p.in.queries;
  return p.statistics ? p.statistics + (int64_t{row} * queries.heads + head) * queries.tokens + token : nullptr;
}

// Ends the softmax of the lane's query `i`, and stores its statistics unless `target` is null. Returns the factor that
// normalises its sums, which is 0 if it saw no key.
__device__ __forceinline__ float finish(const OnlineSoftmax& softmax, int i, bool sees_keys, Statistics* target) {
  const float total = warp_sum(softmax.total[i], 4);
  const bool blind = !sees_keys || total == 0.f;
  if (target && lane_id() % 4 == 0) *target = blind ? Statistics{} : Statistics{softmax.baseline[i], __log2f(total)};
  return blind ? 0.f : ptx::reciprocal(total);
}

// The order in which blocks take tiles of queries. A column is a row's tiles for one set of heads. A section has as
// many columns as keep their keys and values in the L2 cache. Within it the last tiles come first, because under a
// causal mask they see most keys, so the kernel ends on short ones.
class TileOrder {
 public:
  struct Place {
    int row, head, token;
  };

  // A tile has `tokens` tokens of `heads` heads, which are of one group.
  TileOrder(const Inputs& in, int tokens, int heads) : tokens_(tokens), heads_(heads), sets_(in.queries.heads / heads) {
    constexpr int64_t kSectionBytes = 16 << 20;
    const int64_t columns = int64_t{in.rows} * sets_, group_bytes = int64_t{4} * in.keys.tokens * in.head_size;
    tiles_ = ceil_div(int64_t{in.queries.tokens}, tokens);
    if (columns * tiles_ > INT_MAX) throw std::length_error("the call has more than 2^31 tiles; split the batch");
    const int64_t most = std::max<int64_t>(kSectionBytes / group_bytes, 1) * (in.heads_per_group() / heads);
    columns_ = columns, section_ = ceil_div(columns, ceil_div(columns, most));
  }

  __host__ __device__ uint32_t size() const { return columns_ * tiles_; }

  __device__ __forceinline__ Place operator[](uint32_t index) const {
    const uint32_t first = index / (section_ * tiles_) * section_, width = min(section_, columns_ - first);
    const uint32_t within = index - first * tiles_, column = first + within % width;
    return {int(column / sets_), int(column % sets_ * heads_), int((tiles_ - 1 - within / width) * tokens_)};
  }

 private:
  uint32_t tokens_, heads_, sets_, tiles_, columns_, section_;
};

}  // namespace jax_ssm::flash_attention
