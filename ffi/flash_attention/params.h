// One call of `attention`, and the kernels that serve it.
//
// A row is one entry of the batch. A group is one head of keys and values with the query heads that share it. All
// masking comes as ranges of token positions: each query has the range of keys that it sees, and each key the range of
// queries that see it. A token whose range starts below 0 is padding. Among a row's other tokens, neither end of the
// range ever decreases. Ranges that break this rule give wrong results, but no access out of bounds.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"

namespace jax_ssm::flash_attention {

// The tokens from `low` up to, but without, `high`.
struct alignas(8) Range {
  int low, high;

  __host__ __device__ bool empty() const { return high <= low; }
  __host__ __device__ bool has(int token) const { return low <= token && token < high; }
};

constexpr int kSummaryTokens = 64;

// The ranges of 64 neighbouring tokens.
struct alignas(16) Summary {
  Range any;      // holds all their ranges; {INT_MAX, 0} if those are all empty
  Range all;      // is within the range of each real token; {0, INT_MAX} if there is none
  uint64_t real;  // bit i is set if token i exists and is not padding
};
static_assert(sizeof(Summary) == 32);  // cuda.py allocates them

// The queries or the keys.
struct Side {
  int tokens, heads;
  const Range* ranges;  // [row, token]: tokens of the other side
  Summary* summaries;   // [row, ceil(tokens / 64)]: scratch that `summarize` fills

  __host__ __device__ int summaries_per_row() const { return ceil_div(uint32_t(tokens), uint32_t{kSummaryTokens}); }
};

struct Inputs {
  int rows, head_size;
  Side queries, keys;
  DType dtype;
  float scale;
  const void* q;      // [row, query, head, feature]
  const void *k, *v;  // [row, key, group, feature]

  __host__ __device__ int heads_per_group() const { return queries.heads / keys.heads; }
};

// What the backward pass needs to recompute a query's weights: exp2((logit - baseline) - log_total), where the logit is
// the score times (log2(e) * scale), rounded to float32. Their sum would lose `log_total` when the logits are huge.
// Both are 0 for a query that sees no key.
struct alignas(8) Statistics {
  float baseline, log_total;
};

struct ForwardParams {
  Inputs in;
  void* out;               // [row, query, head, feature]
  Statistics* statistics;  // [row, head, query], or null
  int* job_counter;        // []: scratch
};

// What the kernel for d_q leaves for those of d_k and d_v, about 64 queries of one head. A query's weights are
// exp2((logit - offset) - base). `offset` is 0 unless the logits are so large that one float would not do.
struct alignas(16) TileStatistics {
  float offset[kSummaryTokens], base[kSummaryTokens];
  float delta[kSummaryTokens];                // the sum of out * d_out over the features
  uint32_t has_offsets[kSummaryTokens / 16];  // for each 16 queries
};
static_assert(sizeof(TileStatistics) == 784);  // cuda.py allocates them

struct BackwardParams {
  Inputs in;
  const void *out, *d_out;          // [row, query, head, feature]
  const Statistics* statistics;     // [row, head, query]
  void *d_q, *d_k, *d_v;            // like q, k and v
  TileStatistics* tile_statistics;  // [row, head, ceil(queries / 64)]: scratch
  int *query_jobs, *key_jobs;       // [row * head * ceil(tokens / 64)] of that side: scratch
  int* job_counters;                // [kBackwardKernels]: scratch
};
constexpr int kBackwardKernels = 3;  // at most

// Fills both sides' summaries, and sets `count` job counters to zero.
void summarize(const Inputs& in, int* job_counters, int count, const Device& device);

// These need the summaries.
void forward_sm80(const ForwardParams& params, const Device& device);
void forward_sm90(const ForwardParams& params, const Device& device);
void backward_sm80(const BackwardParams& params, const Device& device);
void backward_sm90(const BackwardParams& params, const Device& device);

}  // namespace jax_ssm::flash_attention
