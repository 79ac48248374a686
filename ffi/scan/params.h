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

// How a launch is divided into blocks. Each block has one tile of channels, and one time split of one sequence.
struct Plan {
  int tiles;             // in all groups together; no tile spans two groups
  int time_split_size;   // in tokens, a multiple of kChunk
  int longest_whole;     // a sequence of up to this many tokens is not split: one block runs all of it
  int column;            // where this launch's slice of the state starts
  bool aligned_tokens;   // whether x and the arrays like it can move 8 channels at a time
  bool aligned_weights;  // whether B and C can move 16 bytes at a time
  int* queue;            // [time split], each row's in the order in which blocks take them; null without offsets

  __host__ __device__ int time_splits(const Sequences& s) const { return s.rows * s.chunks_per_row(time_split_size); }
};

// What a pass carries along a sequence: the state in the forward pass, and its gradient in the backward pass.
struct Carry {
  Floats from, to;  // [m, d, n], or absent; they may be one buffer
  float* starts;    // [time split, d, kSlice]; null if no sequence is split and more than `to` is wanted
  float* decays;    // as `starts`, but null if blocks are chained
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
  ChainFlags chain;  // flags [time split, tile, warp]; if present, a block writes carry.starts for the next one
  Checkpoints checkpoints;
  Floats y;     // [token, d], or absent
  float* sums;  // [token, tile, kTile], over the slices so far; null if there is one slice
};

struct BackwardParams {
  Inputs in;
  Plan plan;
  Carry carry;
  ChainFlags chain;  // as above, but a block writes carry.starts for the time split before its own
  Checkpoints checkpoints;
  Floats d_y;             // [token, d], or absent
  Floats d_x, d_dt, d_z;  // [token, d], or absent
  Floats d_B, d_C;        // as B and C, or absent; if constant, float32 [time split, d, n]
  float* d_A;             // [time split, d, n], or null
  float* d_D;             // [time split, d], or null
  float* d_dt_bias;       // [time split, d], or null
  float* d_weights;       // [token, tile, B or C, kSlice]; null unless d_B or d_C is wanted and varies by token
  float* sums;            // [token, tile, 3, kTile], over the slices so far; null if there is one slice
};

struct CarryParams {
  Inputs in;
  Plan plan;
  Carry carry;
  Floats d_y;   // backwards only, and may be absent
  bool finish;  // whether to go through each sequence's last time split too, and write carry.to
};

struct StepParams {
  Inputs in;
  Floats from, to;  // as in Carry
  Floats y;         // [token, d], or absent
};

// None of these writes the padding of y, d_x, d_dt or d_z.

// Serves a few tokens, and all slices at once. Only this kernel can store a state after each token.
void step(const StepParams& params, const Device& device);

// Fills plan.queue, if there is one.
void queue_time_splits(const Inputs& in, const Plan& plan, const Device& device);

// Fill carry.starts for one slice. A sequence of one time split needs none, and is left out unless `finish` is set.
void carry_forward(const CarryParams& params, const Device& device);
void carry_backward(const CarryParams& params, const Device& device);

// Serve one slice. Slices go in order, and the last writes the results that are sums over them.
void forward(const ForwardParams& params, const Device& device);
void backward(const BackwardParams& params, const Device& device);

}  // namespace jax_ssm::scan
