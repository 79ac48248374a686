// What the producer and the consumers of forward_sm90.cu share: sizes, parameters, jobs and shared memory.
#pragma once

#include "common/mma/consumer.cuh"
#include "flash_attention/forward.cuh"

namespace jax_ssm::flash_attention::forward {

// The sizes for heads of up to `kWidth_` tiles of features.
template <typename T_, int kWidth_>
struct Shape {
  using T = T_;
  static constexpr int kWidth = kWidth_;
  static constexpr int kConsumers = kWidth == 1 ? 3 : 2;
  static constexpr int kKeys = kWidth == 4 ? 80 : 128;  // in a tile
  static constexpr int kStages = kWidth == 1 ? 4 : 2;   // of keys, and as many of values
  static constexpr bool kQueriesInRegisters = kWidth == 2;
  static constexpr int kQueryStages = kWidth == 1 ? 2 : 1;  // for each consumer
  static constexpr bool kStagesOutput = kWidth < 4;         // whether it goes through shared memory
  static constexpr int kJobs = kWidth == 4 ? 2 : 4;
};

struct HopperParams : ForwardParams {
  TensorMap q;
  TokenMap k, v;
  TileOrder order;
  Scale scale;
  int head_bits;  // a job has 2^head_bits heads of a group
};

// A run of queries. Row r of its matrices is token r >> head_bits, and the other bits of r give the head.
template <int kMostTokens>
struct Job {
  int tiles;  // of keys: at least 1, or 0 if no job is left
  int row, token, head;
  Run run;
  Range unmasked;             // the tiles whose scores go to the softmax as they are
  Range padding;              // holds all the padding among its keys
  Range ranges[kMostTokens];  // of its tokens
};

// What the mask needs to know of a tile of keys. A job's last tile may start with columns of zeros (TokenMap).
struct Columns {
  int origin;          // the key that column 0 is, or would be
  ColumnMask real[4];  // by lane: the columns that are neither those zeros nor padding
};

template <typename S>
struct SharedStorage {
  static constexpr int kQueryPanels = S::kQueryStages * S::kConsumers;
  using Queries = Panel<typename S::T, kTile, S::kWidth>;
  using Keys = Panel<typename S::T, S::kKeys, S::kWidth>;
  using Job = forward::Job<S::kConsumers * kTile>;

  Keys keys[S::kStages], values[S::kStages];
  Queries panels[kQueryPanels + (S::kStagesOutput ? S::kConsumers : 0)];  // the queries, and then the outputs
  Job jobs[S::kJobs];
  Pipeline<S::kJobs> job_pipeline;
  Pipeline<kQueryPanels> query_pipeline;
  Pipeline<S::kStages> key_pipeline, value_pipeline;
  ptx::MBarrier padded_values;      // where values that have padding land, before its rows are cleared
  Columns columns[2 * S::kStages];  // twice as many as keys, because the mask comes after their release

  __device__ __forceinline__ Columns& columns_of(uint32_t item) { return columns[item % (2 * S::kStages)]; }
};

}  // namespace jax_ssm::flash_attention::forward
