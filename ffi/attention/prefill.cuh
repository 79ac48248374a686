// What the producer and the consumers of prefill_sm90.cu share: sizes, jobs and shared memory.
#pragma once

#include "attention/softmax.cuh"
#include "common/mma/consumer.cuh"

namespace jax_ssm::attention::prefill {

constexpr int kConsumers = 2, kConsumerWarps = 4 * kConsumers, kQueries = kConsumers * kTile;

// The sizes for heads of up to `kWidth_` tiles of features.
template <typename T_, int kWidth_>
struct Shape {
  using T = T_;
  static constexpr int kWidth = kWidth_;
  static constexpr int kKeys = kWidth == 4 ? 80 : 128;                   // in a tile
  static constexpr int kStages = kWidth == 2 ? 3 : kWidth == 1 ? 4 : 2;  // of keys, and as many of values
  static constexpr bool kQueriesInRegisters = kWidth < 4;
  static constexpr int kConsumerRegisters = kWidth == 1 ? 208 : 224;  // the producer has the rest
};

// Up to kQueries queries of one row and group.
struct Job {
  Row row;
  int group, first_query;
  Range keys;      // that any of the queries sees
  int tiles;       // of those keys; 0 tells the consumers that no job is left
  Range unmasked;  // the tiles whose scores go to the softmax as they are
};

// Whether the logits are the scores times a positive number, which OnlineSoftmax then applies.
__device__ __forceinline__ bool only_scales(const Params& p) {
  return p.softcap == 0.f && !p.slopes && p.scale >= FLT_MIN;
}

// The rows of a tile of keys that its job appends to the cache.
struct alignas(16) NewCells {
  Range rows;
  int first_cell;  // where row 0 would go
  int group;
};

template <typename S>
struct SharedStorage {
  static constexpr int kJobs = 4, kRecentTiles = 8;
  static_assert(kRecentTiles >= S::kStages + 2);

  jax_ssm::Panel<typename S::T, S::kKeys, S::kWidth> panels[2][S::kStages];  // keys and values
  jax_ssm::Panel<typename S::T, kTile, S::kWidth> queries[kConsumers];
  Job jobs[kJobs];
  NewCells new_cells[kRecentTiles][kWarpgroup / 32];  // each of the producer's warps keeps its own
  Pipeline<S::kStages> pipelines[2];
  Pipeline<1> query_pipeline;
  Pipeline<kJobs> job_pipeline;
  uint32_t claims[2];  // through which one of the producer's threads tells the others the number of the next job
};

}  // namespace jax_ssm::attention::prefill
