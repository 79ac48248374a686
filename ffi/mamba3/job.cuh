// What the scan and the gradient kernel share. A job is one sequence of one head, for one slice of `p` and one part of
// `n`. A block of one warpgroup does it, and each lane moves its own two rows of every tile.
#pragma once

#include "common/ptx/prefetch.cuh"
#include "mamba3/chunk.cuh"
#include "recurrent/state_slice.cuh"

namespace jax_ssm::mamba3 {

inline int64_t count_jobs(const Params& params) {
  return int64_t{params.sequences.count()} * params.extents.heads * params.extents.p_slices * params.extents.parts;
}

// A chunk, and the tokens of this lane's rows. A row that holds no token names the chunk's first.
struct LaneRows {
  int64_t record;  // the index in arrays that start [chunk, h]
  int tokens[2];
  bool exist[2];
};

// A lane's share of one slice of B and C, as they come from memory.
template <typename T>
struct RawFactors {
  WarpTile<T> factors[2];
  Angles<T> angles[2];
};

__device__ __forceinline__ int lane_row(int i) { return warp_tile_row() + fragment_row(i); }

template <typename T>
__device__ __forceinline__ Pair<T> add_pairs(Pair<T> a, Pair<T> b) {
  if constexpr (sizeof(T) == 4) {
    return {a.x + b.x, a.y + b.y};
  } else {
    using Packed = std::conditional_t<std::is_same_v<T, bfloat16>, __nv_bfloat162, __half2>;
    const Packed sum = __hadd2(reinterpret_cast<const Packed&>(a), reinterpret_cast<const Packed&>(b));
    return reinterpret_cast<const uint32_t&>(sum);
  }
}

template <typename T>
class Job {
 public:
  static constexpr int kSlices = slices_at_once(sizeof(T));

  __device__ __forceinline__ explicit Job(const Params& params) : params(params) {
    const uint32_t whole_head = blockIdx.x / (extents.p_slices * extents.parts);
    part = blockIdx.x % extents.parts, p_slice = blockIdx.x / extents.parts % extents.p_slices;
    head = whole_head % extents.heads, index = whole_head / extents.heads;
    group = head / (extents.heads / extents.groups);
    sequence = params.sequences.at(index).without_resets();
    chunks = ceil_div(sequence.length, extents.places);
    first_chunk = params.sequences.first_chunk(index, extents.places);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      places[i] = keep_in_register(lane_row(i) / extents.rank);
      ranks[i] = keep_in_register(lane_row(i) % extents.rank);
    }
  }

  // For the sequence's k-th chunk.
  __device__ __forceinline__ LaneRows rows(int k) const {
    LaneRows rows = {int64_t{first_chunk + k} * extents.heads + head};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int first = k * extents.places;
      rows.exist[i] = places[i] < extents.places && first + places[i] < sequence.length;
      rows.tokens[i] = sequence.token(rows.exist[i] ? first + places[i] : first);
    }
    return rows;
  }

  // The first row of the token that holds row `i`.
  __device__ __forceinline__ int token_row(int i) const { return lane_row(i) - ranks[i]; }

  __device__ __forceinline__ int slice(int s) const { return part * kSlices + s; }
  __device__ __forceinline__ bool rotates(int s) const { return slice(s) < extents.rotated_slices; }
  __device__ __forceinline__ int feature(int s, int half) const { return slice(s) * kTile + octet_column(half); }
  __device__ __forceinline__ float skip() const { return part == 0 ? params.skip[head] : 0.f; }

  // The index in arrays that start [chunk, h, p slice, part].
  __device__ __forceinline__ int64_t piece(const LaneRows& rows) const {
    return (rows.record * extents.p_slices + p_slice) * extents.parts + part;
  }

  __device__ __forceinline__ Tile<T>* checkpoint(const LaneRows& rows) const {
    return static_cast<Tile<T>*>(params.checkpoints) + piece(rows) * kSlices;
  }

  __device__ __forceinline__ const ChunkAngles<T>* angles(const LaneRows& rows, int s) const {
    return static_cast<const ChunkAngles<T>*>(params.angles) + rows.record * extents.rotated_slices + slice(s);
  }

  // This lane's angles in its row `i`, or zeros if the slice does not rotate.
  __device__ __forceinline__ Angles<T> row_angles(const LaneRows& rows, int s, int i) const {
    return rotates(s) ? angles(rows, s)->rows[lane_row(i)][lane_id() % 4] : Angles<T>{};
  }

  // Starts to copy the chunk's rows of an array like x. What does not exist becomes zero.
  __device__ __forceinline__ void fetch(Tile<T>& tile, const void* array, const LaneRows& rows) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T* source = input_row(array, rows, i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = octet_column(half);
        copy_octet(tile.at(lane_row(i), column), source + column, rows.exist[i] && column < channels());
      }
    }
  }

  __device__ __forceinline__ void prefetch(const void* array, const LaneRows& rows) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (16 * (lane_id() % 4) < channels()) ptx::prefetch(input_row(array, rows, i) + 16 * (lane_id() % 4));
    }
  }

  __device__ __forceinline__ void prefetch_angles(const LaneRows& rows) const {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      constexpr int kStep = sizeof(ChunkAngles<T>) / kWarpgroup;
      if (rotates(s)) ptx::prefetch(reinterpret_cast<const char*>(angles(rows, s)) + kStep * threadIdx.x);
    }
  }

  __device__ __forceinline__ void fetch_weights(Weights& weights, const LaneRows& rows) const {
    if (threadIdx.x >= sizeof(Weights) / sizeof(uint4)) return;
    ptx::copy_async(reinterpret_cast<uint4*>(&weights) + threadIdx.x,
                    reinterpret_cast<const uint4*>(params.weights + rows.record) + threadIdx.x);
  }

  // The block's last threads copy these, since the first ones copy the weights.
  __device__ __forceinline__ void fetch_whole_angles(Angles<float> (&target)[kSlices][4], const LaneRows& rows) const {
    constexpr int kVectors = sizeof(target[0]) / sizeof(uint4);
    const int i = kWarpgroup - 1 - threadIdx.x, s = i / kVectors;
    const uint4* source = reinterpret_cast<const uint4*>(angles(rows, s)->whole) + i % kVectors;
    if (s < kSlices && rotates(s)) ptx::copy_async(reinterpret_cast<uint4*>(target) + i, source);
  }

  __device__ __forceinline__ void load(RawFactors<T> (&raw)[kSlices], const LaneRows& rows) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t first = ((int64_t{rows.tokens[i]} * extents.rank + ranks[i]) * extents.groups + group) * extents.n;
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
#pragma unroll
        for (int side = 0; side < 2; ++side) load_row(raw[s].factors[side], params.factors[side], first, s, i);
        raw[s].angles[i] = row_angles(rows, s, i);
      }
    }
  }

  // Adds the biases and rotates, which turns B into keys and C into queries.
  __device__ __forceinline__ void finish(RawFactors<T>& raw, int s) const {
    WarpTile<T> biases[2];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int64_t first = (int64_t{head} * extents.rank + ranks[k % 2]) * extents.n;
      load_row(biases[k / 2], params.biases[k / 2], first, s, k % 2);
    }
    if (rotates(s)) {
      for_each_pair([&](int j, int i) {
        const float2 by = raw.angles[i][j];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const float2 own = unpack<T>(raw.factors[side].pair(j, i)), bias = unpack<T>(biases[side].pair(j, i));
          raw.factors[side].pair(j, i) = pack<T>(rotated({own.x + bias.x, own.y + bias.y}, by));
        }
      });
    } else {
      for_each_pair([&](int j, int i) {
#pragma unroll
        for (int side = 0; side < 2; ++side)
          raw.factors[side].pair(j, i) = add_pairs<T>(raw.factors[side].pair(j, i), biases[side].pair(j, i));
      });
    }
  }

  // Multiplies each row of a product by its `scale`, and adds D times the same row of `tile`.
  __device__ __forceinline__ void scale_and_skip(WarpTile<float>& product, const float (&scale)[2], float skip,
                                                 const WarpTile<T>& tile) const {
    for_each_pair([&](int j, int i) {
      const float2 value = product.pair(j, i), own = unpack<T>(tile.pair(j, i));
      product.pair(j, i) = {value.x * scale[i] + skip * own.x, value.y * scale[i] + skip * own.y};
    });
  }

  __device__ __forceinline__ void store_outputs(const WarpTile<float>& outputs, const LaneRows& rows) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = ((int64_t{rows.tokens[i]} * extents.parts + part) * extents.heads + head) * extents.rank;
      T* target = static_cast<T*>(params.outputs) + (row + ranks[i]) * extents.p + p_slice * kTile + fragment_column(0);
      const int columns = rows.exist[i] ? channels() : 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (8 * j < columns) *reinterpret_cast<Pair<T>*>(target + 8 * j) = pack<T>(outputs.pair(j, i));
      }
    }
  }

  // Loads the state that the job starts from or, `backwards`, the gradient of the one that it ends with.
  __device__ __forceinline__ void load_state(WarpTile<float> (&state)[kSlices], bool backwards) const {
    each_element(state, [](float& value) { value = 0.f; });
    const Ends ends(params.initial, params.final, backwards, sequence, index);
    each_octet(params.initial, ends.read, [&](float* octet, int s, int half, int i) {
      set_octet(state[s], half, i, Vector<float, 8>::load(octet));
    });
  }

  __device__ __forceinline__ void store_state(WarpTile<float> (&state)[kSlices], bool backwards) const {
    const Ends ends(params.initial, params.final, backwards, sequence, index);
    if (ends.erase) each_element(state, [](float& value) { value = 0.f; });
    each_octet(params.final, ends.write,
               [&](float* target, int s, int half, int i) { octet(state[s], half, i).store(target); });
  }

  const Params& params;
  const Extents& extents = params.extents;
  int head, p_slice, chunks;
  int ranks[2];  // of this lane's rows

 private:
  __device__ __forceinline__ int channels() const { return extents.p - p_slice * kTile; }

  __device__ __forceinline__ const T* input_row(const void* array, const LaneRows& rows, int i) const {
    const int64_t row = (int64_t{rows.tokens[i]} * extents.heads + head) * extents.rank + ranks[i];
    return static_cast<const T*>(array) + row * extents.p + p_slice * kTile;
  }

  __device__ __forceinline__ void load_row(WarpTile<T>& tile, const void* array, int64_t first, int s, int i) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* source = static_cast<const T*>(array) + first + feature(0, 0) + s * kTile + 32 * half;
      set_octet(tile, half, i, feature(s, half) < extents.n ? Vector<T, 8>::load(source) : Vector<T, 8>{});
    }
  }

  // Calls f(address, s, half, i) for each of this lane's octets in one row of a state.
  template <typename F>
  __device__ __forceinline__ void each_octet(const Floats& array, int row, F f) const {
    if (row < 0) return;
#pragma unroll
    for (int k = 0; k < 4 * kSlices; ++k) {
      const int s = k / 4, half = k / 2 % 2, i = k % 2;
      const int64_t channel = (int64_t{row} * extents.heads + head) * extents.p + p_slice * kTile + lane_row(i);
      if (lane_row(i) < channels() && feature(s, half) < extents.n)
        f(static_cast<float*>(array.data) + channel * extents.n + feature(s, half), s, half, i);
    }
  }

  int index, group, part, first_chunk, places[2];
  Sequence sequence;
};

// The transpose of this warp's columns of `tile`, with each of the tile's rows multiplied by its weight.
template <typename T, typename F>
__device__ __forceinline__ WarpTile<T> weighted_transpose(const Tile<T>& tile, F weights_of_pair) {
  WarpTile<T> weighted = load_warp_tile<kTransposed>(tile, warp_tile_row());
  for_each_pair([&](int j, int i) {
    const float2 value = unpack<T>(weighted.pair(j, i)), weights = weights_of_pair(j);
    weighted.pair(j, i) = pack<T>({value.x * weights.x, value.y * weights.y});
  });
  return weighted;
}

}  // namespace jax_ssm::mamba3
