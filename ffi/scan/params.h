// The arguments of the selective scan's kernels. docs/kernels/scan.md explains how they divide the work.
#pragma once

#include "common/chain_flags.h"
#include "common/device.h"
#include "common/dtype.h"
#include "common/sequences.h"
#include "recurrent/step_size.h"

namespace jax_ssm::scan {

// jax_ssm/_ops/scan/cuda.py sizes scratch by these three.
constexpr int kTile = 64;   // channels of a block
constexpr int kChunk = 16;  // tokens between checkpoints
constexpr int kSlice = 16;  // elements of a channel's state that one launch serves

// B or C.
struct Weights {
  Floats values;  // [token, groups, n], or [d, n] if constant
  int groups;     // 0 if constant

  __host__ __device__ bool constant() const { return groups == 0; }
};

struct Inputs {
  Sequences sequences;
  int channels, state_size;  // d and n
  int groups;                // the most that B or C has, and at least 1
  StepSize step_size;
  Floats x, dt, z;  // [token, d]; z may be absent
  Floats A;         // [d, n]
  Weights B, C;
  Floats D, dt_bias;  // [d], or absent
};

// How a launch is cut into blocks: each has one tile of channels, and one segment of one sequence.
struct Plan {
  int tiles;             // of all groups; none spans two
  int segment;           // tokens, a multiple of kChunk
  int whole;             // a sequence of up to this many tokens is one segment, though it has the numbers of several
  int column;            // where this launch's slice of the state starts
  bool aligned_tokens;   // whether x and the arrays like it can move 8 channels at a time
  bool aligned_weights;  // whether B and C can move 16 bytes at a time
  int* queue;            // [segment], each row's in the order in which blocks take them; null without offsets

  __host__ __device__ int segments(const Sequences& s) const { return s.rows * s.chunks_per_row(segment); }
};

// What a pass carries along a sequence: the state or, backwards, its gradient.
struct Carry {
  Floats from, to;  // [m, d, n], or absent; they may be one buffer
  float* starts;    // [segment, d, kSlice]; null unless sequences are split, or only `to` is wanted
  float* decays;    // likewise
};

// The state before each chunk.
struct Checkpoints {
  float* states;  // [chunk, d, width], or null
  int width;      // n, rounded up to a multiple of 4
};

struct ForwardParams {
  Inputs in;
  Plan plan;
  Carry carry;
  ChainFlags relay;  // [segment, tile, warp]; given this, each segment writes carry.starts for the one after it
  Checkpoints checkpoints;
  Floats y;     // [token, d], or absent
  float* sums;  // [token, tile, kTile], over the slices so far; null if there is one slice
};

struct BackwardParams {
  Inputs in;
  Plan plan;
  Carry carry;
  ChainFlags relay;  // as above, but for the segment before
  Checkpoints checkpoints;
  Floats d_y;             // [token, d], or absent
  Floats d_x, d_dt, d_z;  // [token, d], or absent
  Floats d_B, d_C;        // as B and C, or absent; if constant, float32 [segment, d, n]
  float* d_A;             // [segment, d, n], or null
  float* d_D;             // [segment, d], or null
  float* d_dt_bias;       // [segment, d], or null
  float* d_weights;       // [token, tile, B or C, kSlice]; null unless one that varies by token is wanted
  float* sums;            // [token, tile, 3, kTile], over the slices so far; null if there is one slice
};

struct CarryParams {
  Inputs in;
  Plan plan;
  Carry carry;
  Floats d_y;   // backwards only, and may be absent
  bool finish;  // whether to go through each sequence's last segment too, and write carry.to
};

struct StepParams {
  Inputs in;
  Floats from, to;  // as in Carry
  Floats y;         // [token, d], or absent
};

// None of these writes the padding of y, d_x, d_dt or d_z.

// For a few tokens, and all slices at once. It alone stores a state after each token.
void step(const StepParams& params, const Device& device);

// Fills plan.queue, if there is one.
void queue_segments(const Inputs& in, const Plan& plan, const Device& device);

// Fill carry.starts for one slice. A sequence of one segment needs none, and is left out unless `finish` is set.
void carry_forward(const CarryParams& params, const Device& device);
void carry_backward(const CarryParams& params, const Device& device);

// Serve one slice. Slices go in order, and the last writes the results that are sums over them.
void forward(const ForwardParams& params, const Device& device);
void backward(const BackwardParams& params, const Device& device);

}  // namespace jax_ssm::scan
