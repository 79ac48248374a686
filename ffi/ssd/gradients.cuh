// What the warpgroups of the gradient kernel share: their work and their shared memory.
//
// A block has one chunk. The chunks of a span share their checkpoints, so where the chunk has a partner, one of the
// two states lies beyond that partner. Side 0 is d_y, C and the state, and side 1 is x, B and the state's gradient.
// The far side is the one whose state is beyond the partner: 0 in a span's later chunk, and 1 in its earlier one.
#pragma once

#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/tensor_map.h"
#include "recurrent/chunk_sums.cuh"
#include "ssd/chunk.cuh"

namespace jax_ssm::ssd {

constexpr int kGradientConsumerThreads = 3 * kWarpgroup, kMaxGradientStages = 3;

struct GradientPass {
  GradientParams params;
  int stages;
  int parts;                 // of `n`
  TensorMap checkpoints[2];  // on Hopper
};

// The terms that add up to one head slice's Slopes, by position. W[i, j] = (d_y[i] . x[j]) * G[i, j] * decay(j, i).
struct alignas(16) SlopeTerms {
  float across[2][kChunk];   // d_y . (the output from before the chunk), and the gradient of delta through all after it
  float delta[kChunk];       // a copy that outlives the ChunkWeights
  float rows[kChunk];        // the sum of W[i, j] * delta[j] over j < i
  float diagonal[kChunk];    // W[i, i]
  float columns[4][kChunk];  // the sum of W[i, j] over a warp's i > j

  // The parts of three sums, which one warp adds up together.
  float passed[32];      // of (the state's gradient . what is left of the incoming state)
  float skip[32];        // of d_y * x
  float beyond[kChunk];  // of the far side's terms that pass through the whole partner
};

// Whether `skip` is the trace of d_y * transpose(x). In float32 the tensor cores would double its error.
template <typename T>
constexpr bool kSkipFromScores = sizeof(T) == 2;

// One head's decays. One between two chunks is the product of one for each, from its position to their common border.
struct alignas(16) ChunkWeights {
  Decays decays;
  float to_state[2][kChunk];   // between a position and each side's state
  float to_border[2][kChunk];  // in the chunk, and in its partner. The partner's include delta if it is the earlier
  float kept;                  // over the whole span
};

// The pipeline's items are the factors, then each head slice, and then the factors again.
//
//               tokens                                           states
//   head slice  d_y, x, and the near side's of the partner       the state, and its gradient
//   factors     the partner's near factor, and a tile for d_G    C and B
template <typename T>
struct alignas(1024) GradientStage {
  static constexpr int kSlices = slices_at_once(sizeof(T)), kSpan = chunks_per_span(sizeof(T));
  Tile<T> tokens[1 + kSpan];
  Tile<T> states[2][kSlices];
  ChunkWeights weights;
  SlopeTerms terms;
};

struct GradientWork {
  int span, number;  // that Sequences gives the span and the chunk
  int group, part, head_split;
  int first_head_slice, head_slices;
  bool paired;  // whether the span has another chunk
  Chunk chunk;
  Slopes* slopes;  // of the first head slice
  float* d_skip;   // the chunk's, or null if another block writes it, or none

  __device__ __forceinline__ GradientWork(const GradientPass& pass, int chunks_per_span) {
    const GradientParams& params = pass.params;
    const Sequences& sequences = params.sequences;
    const int groups = params.extents.groups, per_group = params.extents.head_slices_per_group();
    const uint32_t job = blockIdx.x / chunks_per_span;
    const int place = blockIdx.x % chunks_per_span;
    part = job % pass.parts;
    head_split = job / pass.parts % params.head_splits;
    group = job / pass.parts / params.head_splits % groups;
    span = job / pass.parts / params.head_splits / groups;
    const int before = int64_t{per_group} * head_split / params.head_splits;
    first_head_slice = group * per_group + before;
    head_slices = int64_t{per_group} * (head_split + 1) / params.head_splits - before;

    const int size = chunks_per_span * kChunk, index = sequences.owner(span, size);
    const int within = span - sequences.first_chunk(index, size);
    const Sequence sequence = sequences.at(index);
    chunk = {sequence, within < 0 ? sequence.length : within * size + place * kChunk};
    number = sequences.first_chunk(index, kChunk) + chunk.first / kChunk;
    paired = chunks_per_span > 1 && !partner().unused();

    const Extents& extents = params.extents;
    slopes =
        params.slopes + (int64_t{number} * extents.heads * extents.p_slices() + first_head_slice) * pass.parts + part;
    const int64_t skips = int64_t{extents.heads} * (params.skip_per_channel ? extents.p : extents.p_slices());
    d_skip = params.d_skip && part == 0 ? params.d_skip + (int64_t{span} * chunks_per_span + place) * skips : nullptr;
  }

  // The chunk's place in its span, which is also its near side.
  template <typename T>
  __device__ __forceinline__ static int place() {
    return blockIdx.x % GradientStage<T>::kSpan;
  }

  __device__ __forceinline__ Chunk partner() const { return {chunk.sequence, chunk.first ^ kChunk}; }

  // How many of this block's slices of `n` exist.
  template <typename T>
  __device__ __forceinline__ int slices(const Extents& extents) const {
    constexpr int kSlices = GradientStage<T>::kSlices;
    return min(kSlices, extents.n_slices() - part * kSlices);
  }

  // Where the gradient of D goes for a row of the k-th head slice, if D has a value for each channel. Null past `p`.
  __device__ __forceinline__ float* d_skip_of_row(const Extents& extents, int k, int row) const {
    const int head_slice = first_head_slice + k, channel = head_slice % extents.p_slices() * kTile + row;
    return channel < extents.p ? d_skip + head_slice / extents.p_slices() * extents.p + channel : nullptr;
  }
};

// A float32 product in shared memory. Each thread reads only the elements that it stored.
struct ParkedTile {
  float4 quads[8][kWarpgroup];

  __device__ __forceinline__ void store(const WarpTile<float>& x) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      quads[j][threadIdx.x % kWarpgroup] = {x.pair(j, 0).x, x.pair(j, 0).y, x.pair(j, 1).x, x.pair(j, 1).y};
    }
  }

  // The pairs (j, 0) and (j, 1).
  __device__ __forceinline__ void load(int j, float2 (&pairs)[2]) const {
    const float4 quad = quads[j][threadIdx.x % kWarpgroup];
    pairs[0] = {quad.x, quad.y}, pairs[1] = {quad.z, quad.w};
  }
};

// A block's shared memory, which holds what the consumers have no registers for. The stages follow it.
template <typename T>
struct alignas(1024) GradientMemory {
  ParkedTile g[GradientStage<T>::kSpan];  // G, and the far factor times the partner's near one
  Pipeline<kMaxGradientStages> pipeline;
  GradientWork work;

  static int bytes(int stages) { return sizeof(GradientMemory) + stages * sizeof(GradientStage<T>); }

  __device__ __forceinline__ static GradientMemory& get() {
    return *reinterpret_cast<GradientMemory*>(keep_in_register(shared_memory()));
  }

  __device__ __forceinline__ GradientStage<T>& stage(PipelineState item) {
    return reinterpret_cast<GradientStage<T>*>(this + 1)[item.stage];
  }
};

// Sums parts[i] over the four lanes of row fragment_row(i), where i is the lane's parity.
__device__ __forceinline__ float row_sum(const float (&parts)[2]) {
  const bool odd = lane_id() % 2;
  const float half = (odd ? parts[1] : parts[0]) + __shfl_xor_sync(~0u, odd ? parts[0] : parts[1], 1);
  return half + __shfl_xor_sync(~0u, half, 2);
}

// Waits for an item, and lets the tensor cores see its copies.
template <typename Mma, typename T>
__device__ __forceinline__ GradientStage<T>& await_item(GradientMemory<T>& memory, PipelineState item) {
  memory.pipeline.consumer_wait(item);
  Mma::publish();
  return memory.stage(item);
}

// Computes a * transpose(b) over this block's slices of `n`.
template <typename Mma, typename T>
__device__ __forceinline__ void multiply_factors(ParkedTile& g, const Tile<T>* a, const Tile<T>* b) {
  WarpTile<float> product;
  Mma::begin();
#pragma unroll
  for (int s = 0; s < GradientStage<T>::kSlices; ++s) Mma::template multiply<kAsStored>(product, a[s], b[s], s > 0);
  Mma::commit();
  Mma::wait(product);
  g.store(product);
}

__device__ __forceinline__ void sync_consumers() { ptx::barrier(1, kGradientConsumerThreads); }

}  // namespace jax_ssm::ssd
