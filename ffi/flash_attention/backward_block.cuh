// What a block of the backward pass computes, and what its warps share.
#pragma once

#include <algorithm>

#include "common/mma/mma.cuh"
#include "common/mma/pipeline.cuh"
#include "common/tensor_map.h"
#include "flash_attention/backward_jobs.cuh"

namespace jax_ssm::flash_attention::backward {

// The gradients that a kernel computes. Each step streams two operands. The table gives them in their order, each with
// the owned operand by which it is multiplied, and with the gradient whose sum it enters.
//
//                    first                   second
//   kQueries         v (d_out)               k (q), into d_q
//   kKeys            d_out (v)               q (k), into d_k
//   kValues          q (k)                   d_out, into d_v
//   kKeysAndValues   q (k), into d_k         d_out (v), into d_v
enum class Gradients { kQueries, kKeys, kValues, kKeysAndValues };

// Heads have up to `kWidth` tiles of features.
template <typename Mma_, typename T_, int kWidth_, Gradients kGradients_>
struct Config {
  using Mma = Mma_;
  using T = T_;
  static constexpr int kWidth = kWidth_;
  static constexpr Gradients kGradients = kGradients_;

  static constexpr bool kHopper = std::is_same_v<Mma, Wgmma>;
  static constexpr bool kOwnsQueries = kGradients == Gradients::kQueries;
  static constexpr bool kSumsValues = kGradients == Gradients::kValues || kGradients == Gradients::kKeysAndValues;
  static constexpr int kOwned = kGradients == Gradients::kValues ? 1 : 2;
  static constexpr int kSums = kGradients == Gradients::kKeysAndValues ? 2 : 1;
  static constexpr bool kOwnedInRegisters = kHopper && kWidth * (kOwned + 2 * kSums) <= 8;

  static constexpr int kConsumers = kHopper || kWidth == 1 ? 2 : 1;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup;

  using Operand = Tile<T>[kWidth];
  static constexpr int kSharedBytes = kHopper ? 227 * 1024 : kPortableSharedBytes;
  static constexpr int kStages = std::min<int>(
      12, (kSharedBytes - 512 - kConsumers * kOwned * sizeof(Operand)) / (sizeof(Operand) + sizeof(TileStatistics)));
};

// An array of tokens. Only Hopper uses the map.
struct Source {
  TensorMap map;
  const void* data;
};

struct GradientParams {
  Source q, k, v, out, d_out;
  BackwardParams call;
  Jobs jobs;
  int* job_counter;

  // The operands of the table above. `which` is 0 for the first, and 1 for the second.
  template <typename C>
  __device__ __forceinline__ const Source& streamed(int which) const {
    if constexpr (C::kOwnsQueries) return which == 0 ? v : k;
    return (which == 0) == C::kSumsValues ? q : d_out;
  }

  template <typename C>
  __device__ __forceinline__ const Source& owned(int which) const {
    if constexpr (C::kOwnsQueries) return which == 0 ? d_out : q;
    return (which == 0) == C::kSumsValues ? k : v;
  }

  __device__ __forceinline__ TileStatistics* statistics_of(int row, int head, int tile) const {
    const Side& queries = call.in.queries;
    return call.tile_statistics + (int64_t{row} * queries.heads + head) * queries.summaries_per_row() + tile;
  }
};

// One consumer's part in a job. It computes the steps from `begin` to `end`, and lets the others pass.
struct Task {
  OwnedTile own;
  int begin, end;
  int steps;      // of the job; negative when no job is left
  uint64_t real;  // as in the owned tile's Summary
};

// Describes the streamed tile that a stage holds.
struct alignas(16) StageHeader {
  enum Kind : int {
    kWhole,   // needs no mask
    kBorder,  // has a token that is padding, or that some owned token does not meet
    kEnd,     // holds nothing: the block has finished
  };
  uint64_t real;  // as in its Summary
  int first_token;
  Kind kind;
};

constexpr int kCleanerWarps = kWarpgroup / 32 - 1;

// A stage goes from the loader to the cleaners at `stream`'s full barrier, from them to the consumers at `cleaned`, and
// back to the loader at `stream`'s empty barrier.
template <typename C>
struct BackwardStorage {
  typename C::Operand owned[C::kConsumers][C::kOwned], stages[C::kStages];
  TileStatistics statistics[C::kStages];  // of streamed queries, with a step's second operand
  StageHeader headers[C::kStages];
  Task tasks[C::kConsumers];
  Pipeline<1> job;  // for `tasks` and `owned`
  Pipeline<C::kStages> stream;
  ptx::MBarrier cleaned[C::kStages];
};

}  // namespace jax_ssm::flash_attention::backward
