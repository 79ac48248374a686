// What the gradient kernel's producer and consumers share. docs/kernels/delta_gradients.md has the mathematics.
#pragma once

#include "common/launch.cuh"
#include "common/mma/pipeline.cuh"
#include "delta/chunked.h"
#include "recurrent/chunk.cuh"

namespace jax_ssm::delta {

static_assert(kChunk == kTile);

constexpr int kGradientConsumerThreads = 2 * kWarpgroup, kGradientThreads = kGradientConsumerThreads + kWarpgroup;
constexpr int kGradientConsumerWarps = kGradientConsumerThreads / 32;
constexpr int kMaxTokenStages = 4, kMaxStateStages = 10;

// A kernel has accumulators for two slices of `n` or for four.
constexpr int kFewSlices = 2, kMostSlices = 4;

// Whether q and k stay in shared memory for a whole job. Otherwise the producer copies them again for each use.
template <typename Mma, int kSlices>
constexpr bool kKeepsVectors = std::is_same_v<Mma, Wgmma> && kSlices == kFewSlices;

struct GradientPass {
  GradientParams params;
  int jobs;  // chunks times groups
  int token_stages, state_stages;
  float inverse_scale;  // or 0 if the scale is 0
};

// One head slice's tiles of tokens. The epilogue of a job reuses the last one.
template <typename T>
struct TokenStage {
  Tile<T> cotangents[2];  // dY, and held * W
  Tile<T> residuals;
};

// The rest of a token stage.
struct alignas(16) TokenHeader {
  Factors factors;
  int tokens[kChunk];  // -1 past the sequence's end
  int head, group;     // the group is -1 after the block's last job
};

// One slice of `n`, either of S and dS' or of q and k.
template <typename T>
struct StateStage {
  Tile<T> tiles[2];
};

// The terms that add up to one head's gradients of beta and of the decays, by position. M is the sum of each score
// below the diagonal times its gradient, for P on side 0 and for A on side 1.
struct alignas(8) HeadTerms {
  float read[2][kChunk];                          // a side's row sum of M, and what the position reads from S
  float written[kChunk];                          // what it writes to S'
  float d_beta[kChunk];                           // times `held`
  float columns[kGradientConsumerWarps][kChunk];  // the sum of M over a warp's rows
  float passed[kWarpgroup / 32];                  // a warp's part of S . dS'
};

// The start of a block's shared memory. The tiles of the token stages follow it, then those of the state stages, and
// then q and k if they are kept.
struct alignas(1024) GradientControl {
  TokenHeader headers[kMaxTokenStages];
  HeadTerms terms[2];  // which heads use in turn
  Pipeline<kMaxTokenStages> tokens;
  Pipeline<kMaxStateStages> states;
};

template <typename T>
struct GradientMemory {
  int token_stages;
  char* base = nullptr;

  int bytes(int state_stages, bool keeps_vectors) const {
    if (keeps_vectors) state_stages += kFewSlices;
    return sizeof(GradientControl) + token_stages * sizeof(TokenStage<T>) + state_stages * sizeof(StateStage<T>);
  }

  __device__ GradientControl& control() const { return *reinterpret_cast<GradientControl*>(base); }
  __device__ TokenStage<T>& tokens(int i) const { return reinterpret_cast<TokenStage<T>*>(&control() + 1)[i]; }
  __device__ StateStage<T>& states(int i) const { return reinterpret_cast<StateStage<T>*>(&tokens(token_stages))[i]; }
};

}  // namespace jax_ssm::delta
