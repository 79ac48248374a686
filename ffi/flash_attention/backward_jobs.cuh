// How the backward pass is divided into jobs.
//
// A kernel owns one side, the queries or the keys, and computes gradients of that side. A job gives each of a block's
// consumers one tile of 64 owned tokens of one head, and streams past them the other side's tiles that any of them
// meets. A group's tiles are dealt by token and then by head, so where heads share their keys the consumers have equal
// ranges.
#pragma once

#include "common/mma/tile.cuh"
#include "flash_attention/ranges.cuh"

namespace jax_ssm::flash_attention::backward {

static_assert(kSummaryTokens == kTile);

struct OwnedTile {
  int row, tile, head;  // `tile` may lie past the row's end
};

struct Jobs {
  Side owned, streamed;
  int rows, groups;
  int consumers;
  bool of_queries;
  int* queue;  // the jobs' numbers, in the order in which they start

  static Jobs of(const BackwardParams& p, bool of_queries, int consumers) {
    const Inputs& in = p.in;
    return {.owned = of_queries ? in.queries : in.keys,
            .streamed = of_queries ? in.keys : in.queries,
            .rows = in.rows,
            .groups = in.keys.heads,
            .consumers = consumers,
            .of_queries = of_queries,
            .queue = of_queries ? p.query_jobs : p.key_jobs};
  }

  // The heads of a group on each side. One of the two numbers is 1.
  __host__ __device__ uint32_t owned_heads() const { return uint32_t(owned.heads) / groups; }
  __host__ __device__ uint32_t streamed_heads() const { return uint32_t(streamed.heads) / groups; }

  __host__ __device__ uint32_t per_group() const {
    return ceil_div(owned.summaries_per_row() * owned_heads(), consumers);
  }
  __host__ __device__ uint32_t count() const { return rows * groups * per_group(); }

  // Jobs are numbered by row and group, and then so that under a causal mask the longer ones come first.
  __device__ __forceinline__ OwnedTile tile_of(uint32_t job, int consumer) const {
    const uint32_t group = job / per_group(), within = job % per_group();
    const uint32_t place = (of_queries ? per_group() - 1 - within : within) * consumers + consumer;
    return {.row = static_cast<int>(group / groups),
            .tile = static_cast<int>(place / owned_heads()),
            .head = static_cast<int>(group % groups * owned_heads() + place % owned_heads())};
  }
};

// The tiles that hold the tokens of a Summary's `any`. An empty range stays empty.
__device__ __forceinline__ Range tiles_of(Range tokens) {
  return {tokens.low / kTile, static_cast<int>(ceil_div(uint32_t(tokens.high), kTile))};
}

// Fills the queues of both sides.
void queue_jobs(const Jobs& of_queries, const Jobs& of_keys, const Device& device);

}  // namespace jax_ssm::flash_attention::backward
