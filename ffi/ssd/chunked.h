// The chunked kernels' parameters and launchers. docs/kernels/ssd.md has the mathematics.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"
#include "common/sequences.h"
#include "recurrent/step_size.h"

namespace jax_ssm::ssd {

constexpr int kChunk = 64;  // positions of a chunk, and rows and columns of a slice of the state

// A unit is a slice of one head's `p` axis. Units are as independent as heads.
struct Extents {
  int heads, groups;
  int p, n;              // of x, B and C: multiples of 8
  int state_p, state_n;  // of the state

  __host__ __device__ int p_slices() const { return ceil_div(p, kChunk); }
  __host__ __device__ int n_slices() const { return ceil_div(n, kChunk); }
  __host__ __device__ int units_per_group() const { return heads / groups * p_slices(); }
};

// The slices of the `n` axis that one block takes.
__host__ __device__ constexpr int slices_at_once(int element_bytes) { return element_bytes == 2 ? 2 : 1; }

// One chunk of one head. Positions past the sequence's end neither decay nor add.
struct alignas(16) Decays {
  float high[kChunk], low[kChunk];  // their sum is the running sum of delta * A / ln 2 from the chunk's start
  float delta[kChunk];
};

// What one unit, and one block's part of `n`, adds to a chunk's gradients.
struct alignas(16) Slopes {
  float log_decay[kChunk];  // of delta * A
  float delta[kChunk];      // of delta as the input's weight
};

struct DecayParams {
  Sequences sequences;
  int heads;
  StepSize step_size;
  Floats dt;    // [token, h]
  Floats bias;  // [h]
  Floats rate;  // A: [h], or [token, h]
  bool rate_per_token;
  Decays* decays;  // [chunk, h]
};

struct DecayGradientParams {
  DecayParams in;
  const Slopes* slopes;  // [chunk, h, parts]
  int parts;
  void* d_dt;     // as dt
  float* d_rate;  // [chunk, h], or [token, h]
  float* d_bias;  // [chunk, h]
};

struct alignas(8) Piece {
  int index;   // of the sequence
  int number;  // within it; negative if there is no such piece
};

// Long sequences are cut into pieces, which blocks sweep at the same time.
struct Pieces {
  int size;  // in positions, a multiple of kChunk
  int slots_per_row;
  float* states;  // [b, slot, h, state_p, state_n]; null if `size` covers a row
  float* kept;    // [b, slot, h], the share of the incoming state that outlasts the piece
  Piece* queue;   // [b, chunks_per_row(size)], in the order that blocks take them; null without offsets
};

// If a sweep's last wave of blocks would be half empty, it is run as twice as many blocks of half the length: first
// halves before all other blocks, and second halves after them.
struct Halves {
  int most;        // of blocks that the scratch has room for
  float4* states;  // [block, warp, register / 4, lane]
  int* flags;      // as in ChainFlags: the counter, and then [block, warp]
};

// Walks the chunks with the state in registers. Run backwards, on d_y with B and C swapped, it carries the state's
// gradient and puts out d_x. Whatever is null is not computed.
struct SweepParams {
  Sequences sequences;
  Extents extents;
  Pieces pieces;
  Halves halves;
  DType dtype;  // of every void*
  bool backwards;
  bool exact;            // whether the state also gets what rounding takes from the weighted inputs
  const Decays* decays;  // [chunk, h]
  const void* inputs;    // [token, h, p]
  const void* keys;      // [token, g, n], which write to the state
  const void* queries;   // [token, g, n], which read from it
  Floats skip;           // D: [h], or [h, state_p]
  bool skip_per_channel;
  Floats initial, final;  // [m, h, state_p, state_n]
  void* outputs;          // [token, h, p]
  void* checkpoints;      // [chunk, h, n slice, p, kChunk], the state on entering each chunk, as chunk.cuh orders it
  const void* gate;       // z
  const void* d_gated;    // d_y. Given this, `outputs` gets d_z, and ...
  void* d_ungated;        // ... this the gradient of the output before its gate
};

// The gradients that are sums over p. Arrays of two hold what leads to d_C, and then to d_B.
struct GradientParams {
  Sequences sequences;
  Extents extents;
  DType dtype;
  const Decays* decays;
  const void* tokens[2];       // d_y and x
  const void* checkpoints[2];  // of the state, and of its gradient
  const void* factors[2];      // C and B
  Floats d_factors[2];         // [token, splits, g, n]
  int splits;                  // of a group's units among blocks
  Slopes* slopes;              // [chunk, h, p slice, part of n]
  float* d_skip;               // [chunk, h, p slice], or [chunk, h, p]
  bool skip_per_channel;
};

void compute_decays(const DecayParams& params, const Device& device);
void compute_decay_gradients(const DecayGradientParams& params, const Device& device);
void queue_pieces(const SweepParams& params, const Device& device);
void sweep(const SweepParams& params, const Device& device);
void compute_gradients(const GradientParams& params, const Device& device);

// Turns each piece's own contribution to the state into the state on entering it, and writes the final states.
void join_pieces(const SweepParams& params, const Device& device);

}  // namespace jax_ssm::ssd
