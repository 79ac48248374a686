// The chunked kernels' parameters and launchers. docs/kernels/ssd.md has the mathematics.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"
#include "common/sequences.h"
#include "recurrent/extents.h"
#include "recurrent/step_size.h"

namespace jax_ssm::ssd {

constexpr int kChunk = Extents::kSlice;  // positions of a chunk

// The slices of the `n` axis that one block takes.
__host__ __device__ constexpr int slices_at_once(int element_bytes) { return element_bytes == 2 ? 2 : 1; }

// The backward pass stores a checkpoint for each span: some chunks of a sequence, counted from its start.
__host__ __device__ constexpr int chunks_per_span(int element_bytes) { return element_bytes == 2 ? 2 : 1; }

// One chunk of one head. Positions past the sequence's end neither decay nor add.
struct alignas(16) Decays {
  float high[kChunk], low[kChunk];  // their sum is the running sum of delta * A / ln 2 from the chunk's start
  float delta[kChunk];
};

// The gradients of a chunk's Decays, as far as they come from one head slice and one block's part of `n`.
struct alignas(16) Slopes {
  float log_decay[kChunk];  // of delta * A
  float delta[kChunk];      // of delta as the input's weight
  float for_partner[8];     // adds to each log_decay of the span's other chunk, if any. It is repeated to fill a sector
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

struct alignas(8) TimeSplit {
  int index;   // of the sequence
  int number;  // within it; negative if there is no such time split
};

// A long sequence is cut into time splits, which different blocks scan at the same time.
struct TimeSplits {
  int size;  // in positions, a multiple of kChunk
  int slots_per_row;
  float* states;     // [b, slot, h, state_p, state_n]; null if `size` covers a row
  float* kept;       // [b, slot, h], the decay over the whole time split
  TimeSplit* queue;  // [b, chunks_per_row(size)], in the order that blocks take them; null without offsets
};

// One block normally does a whole job. If the last wave of jobs would leave half the card idle, that many jobs each run
// as two chained blocks. The first scans half of the chunks and starts before all other jobs. The second starts after
// them, from the first's state.
struct ChainedBlocks {
  int most;        // how many jobs the scratch has room for
  float4* states;  // [job, warp, register / 4, lane]
  int* flags;      // as in ChainFlags: the counter, which is always there, and then [job, warp]
};

// The chunk scan visits the chunks in order with the state in registers. Run backwards, on d_y with B and C swapped,
// its state is the state's gradient and its output is d_x. A result that is null is not computed.
struct ChunkScanParams {
  Sequences sequences;
  Extents extents;
  TimeSplits time_splits;
  ChainedBlocks chained_blocks;
  DType dtype;  // of every void*
  bool backwards;
  bool exact;            // whether the inputs' rounding errors are added to the state before a checkpoint
  const Decays* decays;  // [chunk, h]
  const void* inputs;    // [token, h, p]
  const void* keys;      // [token, g, n], which write to the state
  const void* queries;   // [token, g, n], which read from it
  Floats skip;           // D: [h], or [h, state_p]
  bool skip_per_channel;
  Floats initial, final;  // [m, h, state_p, state_n]
  void* outputs;          // [token, h, p]
  void* checkpoints;      // [span, h, n slice, p, kChunk], the state on entering each span, as chunk.cuh orders it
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
  Floats d_factors[2];         // [token, head split, g, n]
  int head_splits;             // how many blocks divide a group's head slices
  Slopes* slopes;              // [chunk, h, p slice, part of n]
  float* d_skip;               // [span, its chunk, h, p slice], or [span, its chunk, h, p]
  bool skip_per_channel;
};

void compute_decays(const DecayParams& params, const Device& device);
void compute_decay_gradients(const DecayGradientParams& params, const Device& device);
void queue_time_splits(const ChunkScanParams& params, const Device& device);
void chunk_scan(const ChunkScanParams& params, const Device& device);
void compute_gradients(const GradientParams& params, const Device& device);

// Turns each time split's own contribution to the state into the state on entering it, and writes the final states.
void join_time_splits(const ChunkScanParams& params, const Device& device);

}  // namespace jax_ssm::ssd
