// The chunked kernels' parameters and launchers. docs/kernels/delta.md has the mathematics.
//
// For one chunk of one head, with q and k normalized and q scaled, and S the state before the chunk:
//
//   L[i, j] = the decay over j < m <= i      a[i] = the decay from the start through i      e[j] = L[63, j]
//   A = strictly_lower(K K^T o L)            P = lower(Q K^T o L)
//
//   Z  = V - diag(a) K S^T - A U             the residuals: what the state gets wrong about each value
//   U  = diag(beta) Z
//   Y  = diag(a) Q S^T + P U
//   S' = a[63] S + U^T diag(e) K
//
//   W  = diag(e) K dS'^T + P^T dY - A^T dV   the whole gradient of U
//   dV = diag(beta) W                        which is also that of Z
//   dS = a[63] dS' + dY^T diag(a) Q - dV^T diag(a) K
//
// So d_beta[j] = W[j] . Z[j], dA = -strictly_lower(dV U^T) and dP = lower(dY U^T), and none of them needs V.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/dtype.h"
#include "common/sequences.h"
#include "recurrent/extents.h"

namespace jax_ssm::delta {

constexpr int kChunk = Extents::kSlice;  // positions of a chunk

// Checkpoints are an array [chunk, h, p slice, n slice] of Tile<T>, each swizzled as in shared memory. A tile's rows
// are `p` and its columns `n`, and it is zero past both. This is the index of a head slice's first tile.
__host__ __device__ inline int64_t checkpoint_tile(const Extents& extents, int chunk, int head, int p_slice) {
  return ((int64_t{chunk} * extents.heads + head) * extents.p_slices() + p_slice) * extents.n_slices();
}

// The base-2 log-decay of a reset, and the least of any position. No growth within float32's range undoes it.
constexpr float kForgetAll = -4096.f;

// One chunk of one head, by position. Positions past the sequence's end do not decay, and have beta = 0 and held = 1.
// Chunks are numbered by Sequences::first_chunk, and nothing is written for a number that is unused.
struct alignas(16) Factors {
  float high[kChunk], low[kChunk];  // their sum is log2(a). A position that resets the state adds kForgetAll
  float beta[kChunk];
  float held[kChunk];         // GradientParams::d_updates holds held * W. It is beta, or 1 where that might underflow
  float key_scale[kChunk];    // the reciprocal norm of k, or 1 without `normalize`
  float query_scale[kChunk];  // the same of q, times `scale`
};

// The triangular systems of a chunk are solved by one product with C = -A (I + diag(beta) A)^-1:
//
//   Z = R + C diag(beta) R        where R = V - diag(a) K S^T
//   W = R + C^T diag(beta) R      where R = diag(e) K dS'^T + P^T dY
//
// An Inverse is C^T, cut into 8x8 matrices. It holds those on and above the diagonal.
template <typename T>
struct alignas(16) Inverse {
  T matrices[36][8 * 8];

  __host__ __device__ static constexpr int index(int row, int column) { return column * (column + 1) / 2 + row; }
};

// What the kernels of a call share. Every void* here and below has `dtype`, and is aligned to 16 bytes.
struct Problem {
  Sequences sequences;
  Extents extents;
  DType dtype;
  bool normalize;  // whether the kernels find the norms of q and k
  float scale;
  const void* queries;  // [token, g, n]
  const void* keys;     // [token, g, n]
  Factors* factors;     // [chunk, h]. With `normalize`, it is the scan of kGradients that writes query_scale
  void* inverses;       // [chunk, h]

  __host__ __device__ int64_t chunk_heads() const {
    return int64_t{sequences.rows} * sequences.chunks_per_row(kChunk) * extents.heads;
  }
};

struct InverseParams {
  Problem problem;
  Floats log_decay;           // [token, h], or absent
  Floats beta;                // [token, h]
  const float* query_scales;  // [token, g], or null. Without `normalize`, they stand for the reciprocal norms
  const float* key_scales;    // likewise
};

// What a scan writes for each token.
enum class Yield {
  kOutputs,    // Y, from V
  kResiduals,  // Z, from V
  kGradients,  // held * W, from dY. It runs backwards, and its state is dS
};

// A scan visits a sequence's chunks in order, with the state in registers. A result that is null is not written.
struct Scan {
  Yield yield;
  const void* inputs;     // [token, h, p]
  void* outputs;          // [token, h, p]
  void* checkpoints;      // the state on entering each chunk; null with kOutputs
  Floats initial, final;  // [m, h, state_p, state_n]

  __host__ __device__ bool backwards() const { return yield == Yield::kGradients; }
  __host__ __device__ bool reads_queries() const { return yield != Yield::kResiduals; }
};

// The two scans of a backward pass do not depend on each other, so they share a launch.
struct ScanParams {
  Problem problem;
  int* queue;          // [b, s], the sequences in the order that blocks take them; null without offsets
  Scan first, second;  // the second has no inputs if there is only one

  __host__ __device__ int scans() const { return second.inputs ? 2 : 1; }
};

struct ValueGradientParams {
  Problem problem;
  void* d_values;  // [token, h, p]: held * W, which becomes dV
};

// The gradients that are sums over p. Padding tokens hold anything, and the handler zeroes them in the results.
struct GradientParams {
  Sequences sequences;
  Extents extents;
  DType dtype;
  bool normalize;
  float scale;
  const Factors* factors;  // [chunk, h]
  const void* queries;     // [token, g, n], as the caller gave them
  const void* keys;        // [token, g, n], likewise
  const void* d_outputs;   // [token, h, p]: dY
  const void* residuals;   // [token, h, p]: Z
  const void* d_updates;   // [token, h, p]: held * W
  const void* states;      // checkpoints of S, the state before each chunk
  const void* d_states;    // checkpoints of dS', the gradient of the state after each chunk
  void* d_queries;         // [token, g, n]
  void* d_keys;            // [token, g, n]
  Floats d_beta;           // [token, h]
  Floats d_log_decay;      // [token, h], or absent. It is zero where a position's decay underflows, as at a reset
};

void invert(const InverseParams& params, const Device& device);
void queue_sequences(const ScanParams& params, const Device& device);
void staged_chunk_scan(const ScanParams& params, const Device& device);  // for Hopper, 16-bit types and n <= 128
void streamed_chunk_scan(const ScanParams& params, const Device& device);
void finish_value_gradients(const ValueGradientParams& params, const Device& device);
void gradients(const GradientParams& params, const Device& device);

}  // namespace jax_ssm::delta
