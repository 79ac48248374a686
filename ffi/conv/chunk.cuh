// A warp's chunk of a sequence: kChunk positions, and the halo around them that the filter reaches.
#pragma once

#include "common/uniform.cuh"
#include "conv/window.cuh"

namespace jax_ssm::conv {

constexpr int kChunk = 16;
static_assert(kChunk + 2 * (kMaxWidth - 1) <= 32, "each lane describes one position");

// The tokens of a chunk and its halo, and which of them see each other. Place i is position `first - kPast + i`, so the
// chunk's own places start at kPast. The whole warp constructs it.
template <typename S>
class Places {
 public:
  __device__ __forceinline__ Places(const Inputs& in, const Sequence& sequence, int first) {
    const int position = first - S::kPast + static_cast<int>(threadIdx.x % 32);
    const int nearest = max(0, min(position, sequence.length - 1));
    const bool real = position == nearest && sequence.length > 0;
    token_ = sequence.length > 0 ? sequence.token(nearest) : 0;
    const uint32_t fresh = __ballot_sync(~0u, real && sequence.fresh(nearest));
    sees_[0] = __ballot_sync(~0u, real);
#pragma unroll
    for (int back = 1; back < S::kWidth; ++back) {
      sees_[back] = back < in.width ? sees_[back - 1] & ~(fresh << (back - 1)) : 0;
    }
  }

  // Beyond the sequence's ends it gives some valid token, so that loads need no guard. The whole warp must call it.
  __device__ __forceinline__ int token(int place) const { return __shfl_sync(~0u, token_, place); }

  // Whether a place is real, and the input `back` places before it is within the filter's width and the same segment.
  __device__ __forceinline__ bool sees(int place, int back) const { return sees_[back] & 1u << place; }
  __device__ __forceinline__ bool real(int place) const { return sees(place, 0); }

  // Whether the chunk's places, and those that its inputs reach, all see a whole window.
  __device__ __forceinline__ bool plain() const {
    constexpr uint32_t kAll = ((1u << (kChunk + S::kPast)) - 1) << S::kPast;
    return (sees_[S::kWidth - 1] & kAll) == kAll;
  }

 private:
  int token_;
  uint32_t sees_[S::kWidth];
};

// A warp's 32 * kSize channels are a tile. Lanes past the last channel repeat the last one's work, and store nothing.
template <typename S>
struct Lane {
  int channel;
  bool stores;

  __host__ __device__ static int tiles(const Inputs& in) { return ceil_div(in.channels, 32 * S::kSize); }

  __device__ __forceinline__ Lane(const Inputs& in, int tile) {
    const int own = (32 * tile + threadIdx.x % 32) * S::kSize;
    channel = min(own, in.channels - S::kSize);
    stores = own == channel;
  }
};

struct Chunk {
  int index;  // of the sequence
  Sequence sequence;
  int first;  // position

  // `number` is as in Sequences::first_chunk, but counts from the start of `row`.
  __device__ __forceinline__ Chunk(const Sequences& sequences, int row, int number)
      : index(row), first(number * kChunk) {
    if (sequences.offsets) {
      number += row * sequences.chunks_per_row(kChunk);
      index = sequences.owner(number, kChunk);
      first = (number - sequences.first_chunk(index, kChunk)) * kChunk;
    }
    sequence = sequences.at(index);
  }

  // A sequence's first chunk handles its state, so it has work even without tokens.
  __device__ __forceinline__ bool has_work() const { return first == 0 || (first > 0 && first < sequence.length); }
};

// Zeroes the warp's tile of `array`, [token, d], at the padding among the places of chunk `number` of a row.
template <typename S>
__device__ __forceinline__ void clear_tile_padding(const Inputs& in, const Floats& array, int row, int number,
                                                   const Lane<S>& lane) {
  if (!in.sequences.has_padding()) return;
  const int own = threadIdx.x % 32;
  const int64_t place = int64_t{number} * kChunk + own;
  const int token = own < kChunk && place < in.sequences.tokens ? in.sequences.padding(row, place) : -1;
  const Column<S> column(array, in.channels, lane.channel);
  for (uint32_t left = __ballot_sync(~0u, token >= 0); left; left &= left - 1) {
    const int padding = __shfl_sync(~0u, token, __ffs(left) - 1);
    if (lane.stores) column[padding] = {};
  }
}

// The window of the inputs at a chunk's first kPast places.
template <typename S>
__device__ __forceinline__ Window<S> window_of(const typename Column<S>::Value* x) {
  Window<S> window;
#pragma unroll
  for (int place = 0; place < S::kPast; ++place) window.push(x[place]);
  return window;
}

// The window before a chunk: the sequence's state if the chunk is its first, and otherwise window_of(x).
template <typename S>
__device__ __forceinline__ Window<S> window_before(const Inputs& in, const Chunk& chunk, int channel,
                                                   const typename Column<S>::Value* x) {
  return chunk.first == 0 ? Window<S>(in, chunk.sequence, channel) : window_of<S>(x);
}

}  // namespace jax_ssm::conv
