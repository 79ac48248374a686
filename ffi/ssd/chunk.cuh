// A chunk of a sequence, and how a warpgroup moves its tiles.
#pragma once

#include "common/products.cuh"
#include "ssd/chunked.h"

namespace jax_ssm::ssd {

static_assert(kChunk == kTile);

struct Chunk {
  Sequence sequence;
  int first;  // position

  // The chunk that Sequences gives this number.
  __device__ static Chunk numbered(const Sequences& sequences, int number) {
    const int index = sequences.owner(number, kChunk);
    return {sequences.at(index), (number - sequences.first_chunk(index, kChunk)) * kChunk};
  }

  __device__ bool unused() const { return first >= sequence.length; }

  // The token at a place in the chunk, or -1 past the sequence's end.
  __device__ __forceinline__ int token(int place) const {
    return first + place < sequence.length ? sequence.token(first + place) : -1;
  }
};

// A thread's share of a tile: eight columns of four rows, with the row of a global array that each stands for, or -1.
struct Rows {
  int indices[4];

  __device__ __forceinline__ static int row(int r) { return threadIdx.x % kWarpgroup / 8 + 16 * r; }
  __device__ __forceinline__ static int column() { return threadIdx.x % 8 * 8; }

  template <typename F>
  __device__ __forceinline__ static Rows from(F index_of_row) {
    return {{index_of_row(row(0)), index_of_row(row(1)), index_of_row(row(2)), index_of_row(row(3))}};
  }

  __device__ __forceinline__ static Rows of(const Chunk& chunk, bool flipped = false) {
    return from([&](int row) { return chunk.token(flipped ? kChunk - 1 - row : row); });
  }

  template <typename T>
  __device__ __forceinline__ static T* in(Tile<T>& tile, int r) {
    return tile.at(row(0), column()) + 16 * r * kTile;
  }

  // Starts to copy the first `columns` columns of the rows of `array`. The rest of the tile becomes zero.
  template <typename T>
  __device__ __forceinline__ void fetch(Tile<T>& tile, const T* array, int stride, int columns) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const T* source = array + column() + int64_t{indices[r]} * stride;
#pragma unroll
      for (int e = 0; e < 8; e += Tile<T>::kVector) {
        ptx::copy_async(in(tile, r) + e, source + e, indices[r] >= 0 && column() < columns);
      }
    }
  }
};

__device__ __forceinline__ int next_in_ring(int i, int size) { return i + 1 == size ? 0 : i + 1; }

// Waits until at most `pending` of this thread's groups of copies are in flight, or fewer.
__device__ __forceinline__ void wait_copies(int pending) {
  if (pending >= 2) return ptx::wait_copies<2>();
  pending == 1 ? ptx::wait_copies<1>() : ptx::wait_copies<0>();
}

// Eight of a lane's elements in one row of a strip, which go to and from global memory together, at octet_column().
// That permutes the columns, and doing it twice restores them. A checkpoint is permuted once; so a product with it
// comes out permuted, and each of its octets holds true neighbours.
__device__ __forceinline__ int octet_column(int half) { return 32 * half + 8 * (lane_id() % 4); }

template <typename T>
__device__ __forceinline__ Vector<T, 8> octet(const Strip<T>& strip, int half, int i) {
  const int j = 4 * half;
  return {{strip.pair(j, i), strip.pair(j + 1, i), strip.pair(j + 2, i), strip.pair(j + 3, i)}};
}

template <typename T>
__device__ __forceinline__ void set_octet(Strip<T>& strip, int half, int i, const Vector<T, 8>& values) {
#pragma unroll
  for (int j = 0; j < 4; ++j) strip.pair(4 * half + j, i) = values.pairs[j];
}

// Where a row starts in one slice of a chunk's checkpoint.
__device__ __forceinline__ int64_t checkpoint_offset(const Extents& extents, int chunk, int head, int row, int slice) {
  return (((int64_t{chunk} * extents.heads + head) * extents.n_slices() + slice) * extents.p + row) * kChunk;
}

}  // namespace jax_ssm::ssd
