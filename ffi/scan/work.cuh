// Which block and which thread owns what, in the kernels that run along a sequence chunk by chunk.
//
// A thread has two roles. In a chunk's prologue and epilogue it serves one token (its `row`) and 8 channels of the tile
// (its `octet`). In the recurrence between them it holds 2 channels by 4 state elements for all tokens (its `Cell`).
#pragma once

#include "common/any_vector.cuh"
#include "common/math.cuh"
#include "scan/params.h"

namespace jax_ssm::scan {

constexpr int kThreads = 128;

// A kernel that is compiled for a floating type serves only the usual calls, which dispatch_tokens defines. The one
// that is compiled for `Any` takes every call, and reads types and alignments at run time.
struct Any {};

template <typename T>
constexpr bool kIsAny = std::is_same_v<T, Any>;

// Tells the compiler that an array's type is T.
template <typename T>
__device__ __forceinline__ Floats known(const Floats& array) {
  if constexpr (kIsAny<T>) {
    return array;
  } else {
    constexpr DType kHalf = std::is_same_v<T, bfloat16> ? DType::kBfloat16 : DType::kFloat16;
    return {array.data, sizeof(T) == 4 ? DType::kFloat32 : kHalf};
  }
}

// Whether those of the arrays that are present have this type.
template <typename... Arrays>
bool all_are(DType dtype, const Arrays&... arrays) {
  return ((!arrays || arrays.dtype == dtype) && ...);
}

// Calls f(i) for each i below kCount, unrolled.
template <int kCount, typename F>
__device__ __forceinline__ void unrolled(F f) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) f(i);
}

// Calls f(c, s) for each of a cell's channels and state elements.
template <typename F>
__device__ __forceinline__ void for_cell(F f) {
  unrolled<8>([&](int i) { f(i / 4, i % 4); });
}

__device__ __forceinline__ int own_row() { return threadIdx.x / 8; }
__device__ __forceinline__ int own_octet() { return threadIdx.x % 8; }

// A block's channels and tokens.
struct Work {
  int tile, group;
  int channel, channels;  // the tile's first, and how many it has
  int time_split, index;  // the numbers of the time split and of its sequence
  Sequence sequence;
  int begin, end;  // positions within the sequence

  __device__ __forceinline__ Work(const Inputs& in, const Plan& plan, uint32_t block = blockIdx.x) {
    const int width = in.channels / in.groups, tiles_per_group = plan.tiles / in.groups;
    tile = block % plan.tiles;
    group = tile / tiles_per_group;
    channel = group * width + tile % tiles_per_group * kTile;
    channels = min(kTile, (group + 1) * width - channel);
    time_split = block / plan.tiles;
    index = in.sequences.owner(time_split, plan.time_split_size);
    sequence = in.sequences.at(index);
    begin = (time_split - in.sequences.first_chunk(index, plan.time_split_size)) * plan.time_split_size;
    const int size = sequence.length > plan.longest_whole ? plan.time_split_size : begin == 0 ? plan.longest_whole : 0;
    end = begin + min(size, sequence.length - begin);
  }

  // An empty sequence has one time split, which copies its initial state to its final one.
  __device__ __forceinline__ bool exists() const { return begin == 0 || (begin > 0 && begin < end); }
  __device__ __forceinline__ bool first() const { return begin == 0; }
  __device__ __forceinline__ bool last() const { return end == sequence.length; }
  __device__ __forceinline__ bool whole() const { return first() && last(); }
  __device__ __forceinline__ int last_chunk() const { return begin + ((end - begin - 1) & -kChunk); }
};

// The number of the work of the block with this index. Rows take turns: each gives the next entry of its queue or, if
// blocks are chained, its next time split in the direction of the pass. So a chained block waits for a lower index.
template <bool kBackward>
__device__ __forceinline__ uint32_t own_work(const Inputs& in, const Plan& plan, bool chained, uint32_t block) {
  if (!chained && !plan.queue) return block;
  const uint32_t tiles = plan.tiles, time_splits = in.sequences.chunks_per_row(plan.time_split_size);
  const uint32_t turn = block / tiles / in.sequences.rows, row = block / tiles % in.sequences.rows;
  const uint32_t in_order = row * time_splits + (kBackward ? time_splits - 1 - turn : turn);
  return (plan.queue ? plan.queue[row * time_splits + turn] : in_order) * tiles + block % tiles;
}

// The token of this thread's row, in the chunk that starts at a position.
struct Token {
  int code = -1;  // 2 * index + fresh in one register, or negative outside the time split

  __device__ __forceinline__ Token(const Work& work, int chunk) {
    const int position = chunk + own_row();
    if (position >= work.begin && position < work.end) {
      code = 2 * work.sequence.token(position) + work.sequence.fresh(position);
    }
  }

  __device__ __forceinline__ bool real() const { return code >= 0; }
  __device__ __forceinline__ uint32_t index() const { return max(code, 0) / 2; }  // safe to address, real or not

  __device__ __forceinline__ bool fresh() const { return real() && code % 2; }

  // Added to the exponent of the token's decay, so that a reset of the state takes no instruction of its own.
  __device__ __forceinline__ float reset_exponent() const { return fresh() ? -INFINITY : 0.f; }
};

// A thread's part of the state.
//
// Warp w has channels 2w and 2w + 1 of each octet. Lanes that differ in bit 0 read the same B and C, and lanes that
// differ in bit 1 the same channels, so shared memory serves either kind of load at twice its usual rate.
struct Cell {
  int pair, octet, quad;         // it has channels 8 * octet + 2 * pair + {0, 1}, and elements 4 * quad + {0, 1, 2, 3}
  int channel_xor, element_xor;  // register (c, s) holds channel c ^ channel_xor and element s ^ element_xor

  // With `staggered`, lanes hold their values in different orders. In a sum across lanes each can then keep its low
  // registers and send its high ones, with no selects.
  __device__ __forceinline__ explicit Cell(bool staggered) {
    const int lane = threadIdx.x % 32;
    pair = threadIdx.x / 32;
    octet = lane % 2 + lane / 8 * 2;
    quad = lane / 2 % 4;
    channel_xor = staggered ? quad / 2 : 0;
    element_xor = staggered ? lane / 8 : 0;
  }

  // The cell whose place in memory this thread copies, so that neighbouring lanes copy neighbouring bytes.
  __device__ __forceinline__ static Cell in_memory_order() {
    Cell cell(false);
    cell.octet = threadIdx.x % 32 / 4, cell.quad = threadIdx.x % 4;
    return cell;
  }

  // The thread that has this cell in memory order.
  __device__ __forceinline__ int loading_thread() const { return 32 * pair + 4 * octet + quad; }
  __device__ __forceinline__ int channel(int c) const { return 8 * octet + 2 * pair + (c ^ channel_xor); }
  __device__ __forceinline__ int element(int s) const { return 4 * quad + (s ^ element_xor); }
};

using Values = float[2][4];

// Where a cell lies in the arrays that end in the axes (d, n) or (d, kSlice). What lies outside them loads as zero.
struct CellView {
  const Inputs& in;
  const Plan& plan;
  const Work& work;
  const Cell& cell;

  __device__ __forceinline__ bool has(int c, int s) const {
    return cell.channel(c) < work.channels && plan.column + cell.element(s) < in.state_size;
  }

  __device__ __forceinline__ int64_t channel(int row, int c) const {
    return int64_t{row} * in.channels + work.channel + cell.channel(c);
  }

  // Calls f(c, s, element) for each of the cell's elements in `row` of an array whose last axis has `size` of them.
  template <typename T, typename F>
  __device__ __forceinline__ void visit(T* array, int row, int size, int column, F f) const {
    unrolled<2>([&](int c) {
      T* elements = array + channel(row, c) * size + column;
      unrolled<4>([&](int s) {
        if (has(c, s)) f(c, s, elements[cell.element(s)]);
      });
    });
  }

  __device__ __forceinline__ void load(const Floats& array, int row, Values& values) const {
    AnyVector<8> bits = {};
    if (array.dtype == DType::kFloat32) {
      visit(static_cast<const uint32_t*>(array.data), row, in.state_size, plan.column,
            [&](int c, int s, uint32_t word) { bits.words[4 * c + s] = word; });
    } else {
      uint32_t halves[8] = {};
      visit(static_cast<const uint16_t*>(array.data), row, in.state_size, plan.column,
            [&](int c, int s, uint16_t half) { halves[4 * c + s] = half; });
      unrolled<4>([&](int i) { bits.words[i] = halves[2 * i] | halves[2 * i + 1] << 16; });
    }
    float flat[8];
    bits.to(array.dtype, flat);
    for_cell([&](int c, int s) { values[c][s] = flat[4 * c + s]; });
  }

  template <typename T>
  __device__ __forceinline__ void store(T* array, int row, const Values& values) const {
    visit(array, row, in.state_size, plan.column, [&](int c, int s, T& element) { element = T(values[c][s]); });
  }

  __device__ __forceinline__ void store(const Floats& array, int row, const Values& values) const {
    if (array.dtype == DType::kFloat32) return store(static_cast<float*>(array.data), row, values);
    if (array.dtype == DType::kBfloat16) return store(static_cast<bfloat16*>(array.data), row, values);
    store(static_cast<float16*>(array.data), row, values);
  }

  __device__ __forceinline__ void fill(float value, Values& values) const {
    for_cell([&](int c, int s) { values[c][s] = has(c, s) ? value : 0.f; });
  }

  __device__ __forceinline__ void load_slice(const float* array, Values& values) const {
    fill(0.f, values);
    visit(array, work.time_split, kSlice, 0, [&](int c, int s, float element) { values[c][s] = element; });
  }

  __device__ __forceinline__ void store_slice(float* array, const Values& values, int splits_ahead = 0) const {
    visit(array, work.time_split + splits_ahead, kSlice, 0,
          [&](int c, int s, float& element) { element = values[c][s]; });
  }

  // The number of the flag that says whether this warp's part of such a slice has been written.
  __device__ __forceinline__ int64_t flag(int splits_ahead = 0) const {
    return (int64_t{work.time_split + splits_ahead} * plan.tiles + work.tile) * (kThreads / 32) + cell.pair;
  }

  // A, scaled for exp2.
  __device__ __forceinline__ void load_rates(Values& rates) const {
    load(in.A, 0, rates);
    for_cell([&](int c, int s) { rates[c][s] *= kLog2E; });
  }

  // B or C is treated as a factor for each channel times a factor for each token, one of which is 1. This loads the
  // first.
  __device__ __forceinline__ void load_constant(const Weights& weights, Values& values) const {
    weights.constant() ? load(weights.values, 0, values) : fill(1.f, values);
  }
};

// Steps through an unstaggered cell's place in the checkpoints: four neighbouring elements for each of its channels.
struct CheckpointCursor {
  float* elements;  // of the lower channel
  int channels;     // how many of the two exist

  __device__ __forceinline__ CheckpointCursor(const CellView& view, const Checkpoints& checkpoints, int position) {
    const int chunk = view.in.sequences.first_chunk(view.work.index, kChunk) + position / kChunk;
    const int column = view.plan.column + 4 * view.cell.quad;
    elements = checkpoints.states + view.channel(chunk, 0) * checkpoints.width + column;
    channels = column < checkpoints.width ? view.work.channels - view.cell.channel(0) : 0;
  }

  __device__ __forceinline__ void move(const Inputs& in, const Checkpoints& checkpoints, int chunks) {
    elements += int64_t{chunks} * in.channels * checkpoints.width;
  }
};

}  // namespace jax_ssm::scan
