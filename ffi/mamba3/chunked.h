// The chunked kernels' parameters and launchers. docs/kernels/mamba3.md has the mathematics.
//
// A chunk has 64 rows, one for each rank of each of its tokens. A token's place is its number within the chunk.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"
#include "common/sequences.h"

namespace jax_ssm::mamba3 {

constexpr int kRows = 64;          // of a chunk, and the size of a slice of `p` or of `n`
constexpr int kPairs = kRows / 2;  // of features, in a slice of `n`
constexpr int kWarps = 4;          // in a block

// The slices of `n` that one block takes, which make a part.
__host__ __device__ constexpr int slices_at_once(int element_bytes) { return element_bytes == 2 ? 2 : 1; }

struct Extents {
  int heads, groups, rank;
  int p, n;    // multiples of 8
  int angles;  // the pairs that rotate
  int places;  // of a chunk
  int p_slices, parts, rotated_slices;
};

// One chunk of one head, by row. Rows that hold no token neither decay nor add.
struct alignas(16) Weights {
  float high[kRows], low[kRows];           // their sum is the running sum of log_decay / ln 2 from the chunk's start
  float from_start[kRows], to_end[kRows];  // the decays between the row and the chunk's borders
  float now[kRows], later[kRows];
};

// The gradients of a chunk's Weights, as far as they come from one slice of `p` and one part of `n`.
struct Slopes {
  float level[kRows];  // of the running sum of log_decay
  float now[kRows], later[kRows];
  float end[kWarps];   // terms of the gradient of the whole chunk's sum
  float skip[kWarps];  // and of D's
};

// The gradients of a chunk's angles in one slice of `n`, as far as they come from one slice of `p`.
struct alignas(16) AngleSlopes {
  float rows[kRows][kPairs];
  float end[kWarps][kPairs];  // terms of the gradient of the whole chunk's angle
};

// What all the kernels of a call get. Those of the forward pass leave the fields from `d_outputs` on null.
struct Params {
  Sequences sequences;
  Extents extents;
  DType dtype;  // of every void* but `angles`

  const float *log_decay, *dt, *now, *later;  // [token, h]
  const float* frequency;                     // [token, angles]
  const float* skip;                          // D: [h]
  const void* inputs;                         // x: [token, h, rank, p]
  const void* factors[2];                     // B and C: [token, rank, g, n]
  const void* biases[2];                      // theirs: [h, rank, n]

  Weights* weights;       // [chunk, h]
  void* angles;           // [chunk, h, rotated slice], as ChunkAngles in chunk.cuh
  void* checkpoints;      // [chunk, h, p slice, part, its slices]: the tiles of the state on entering each chunk
  Floats initial, final;  // float32 [sequence, h, p, n]: the state, or on the way back its gradient
  void* outputs;          // [token, part, h, rank, p]: y, or on the way back d_x

  const void* d_outputs;                        // as `inputs`
  Slopes* slopes;                               // [chunk, h, p slice, part]
  AngleSlopes* angle_slopes;                    // [chunk, h, p slice, rotated slice]
  void* d_factors_by_head[2];                   // [token, h, p slice, rank, n]
  void* d_factors[2];                           // as `factors`
  float* d_biases[2];                           // [run of 64 tokens, p slice, h, rank, n]
  float *d_log_decay, *d_dt, *d_now, *d_later;  // [token, h]
  float* d_frequency;                           // [token, block of heads, angles]
  float* d_skip;                                // [chunk, h]

  __host__ __device__ int64_t chunks() const {
    return int64_t{sequences.rows} * sequences.chunks_per_row(extents.places);
  }
};

// Fills `weights` and `angles`.
void compute_weights(const Params& params, const Device& device);

// Writes `outputs`, `checkpoints` and `final`, unless they are null.
void chunk_scan(const Params& params, const Device& device);

// Writes `outputs`, `final`, both kinds of slopes and `d_factors_by_head`.
void chunk_gradients(const Params& params, const Device& device);

// Turns the slopes into the fields from `d_log_decay` on.
void compute_weight_gradients(const Params& params, const Device& device);

// Sums `d_factors_by_head` into `d_factors` and `d_biases`.
void sum_factor_gradients(const Params& params, const Device& device);

}  // namespace jax_ssm::mamba3
