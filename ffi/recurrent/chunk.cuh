// A chunk of a sequence, which has as many positions as a tile has rows, and how a warpgroup moves its tiles.
#pragma once

#include "common/keep_in_register.cuh"
#include "common/mma/mma.cuh"
#include "common/sequences.h"

namespace jax_ssm {

struct Chunk {
  Sequence sequence;
  int first;  // position

  // The chunk that Sequences gives this number.
  __device__ static Chunk numbered(const Sequences& sequences, int number) {
    const int index = sequences.owner(number, kTile);
    const Sequence sequence = sequences.at(index);
    const int within = number - sequences.first_chunk(index, kTile);
    return {sequence, within < 0 ? sequence.length : within * kTile};
  }

  __device__ bool unused() const { return first >= sequence.length; }

  // The tokens at the places place, place + step and so on, or -1 past the sequence's end.
  template <int kCount>
  __device__ __forceinline__ void find_tokens(int place, int step, int (&tokens)[kCount]) const {
    const int position = first + place;
    if (sequence.order) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        tokens[i] = sequence.token(position + i * step < sequence.length ? position + i * step : 0);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) tokens[i] = sequence.token(position + i * step);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) tokens[i] = position + i * step < sequence.length ? tokens[i] : -1;
  }
};

__device__ __forceinline__ void sync_warpgroup() { ptx::barrier(1 + threadIdx.x / kWarpgroup, kWarpgroup); }

// When a warpgroup copies a tile, a thread moves eight columns of every sixteenth row, starting from these.
__device__ __forceinline__ int moved_row() { return threadIdx.x % kWarpgroup / 8; }
__device__ __forceinline__ int moved_column() { return threadIdx.x % 8 * 8; }

template <typename T>
__device__ __forceinline__ int moved_offset() {
  return keep_in_register(Tile<T>::offset(moved_row(), moved_column()));
}

// Starts to copy eight elements to shared memory, or zeros unless they exist.
template <typename T>
__device__ __forceinline__ void copy_octet(T* target, const T* source, bool exist) {
#pragma unroll
  for (int e = 0; e < 8; e += Tile<T>::kVector) ptx::copy_async(target + e, source + e, exist);
}

// The rows of a global array that a thread's rows of a tile stand for, or -1.
struct Rows {
  int indices[4];

  // `first` points at the thread's columns in row 0.
  template <typename T>
  __device__ __forceinline__ T* find(int r, T* first, uint32_t stride_bytes) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(first) + uint64_t{uint32_t(indices[r])} * stride_bytes);
  }

  // Starts to copy them to `target`, which is at moved_offset() in a tile. What does not exist becomes zero.
  template <typename T>
  __device__ __forceinline__ void fetch(T* target, const T* first, uint32_t stride_bytes, bool columns_exist) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      copy_octet(target + 16 * r * kTile, find(r, first, stride_bytes), indices[r] >= 0 && columns_exist);
    }
  }
};

// The weights of this lane's pair `j` of a warp tile, from an array with one for each column.
__device__ __forceinline__ float2 weights_at(const float* weights, int j) {
  return *reinterpret_cast<const float2*>(weights + fragment_column(j));
}

// Stores 16 bytes at a time. The compiler splits Vector::store into narrow stores where two branches end in the same
// one.
template <typename T>
__device__ __forceinline__ void store_whole(const Vector<T, 8>& vector, T* target) {
#pragma unroll
  for (int i = 0; i < sizeof(vector) / sizeof(uint4); ++i) {
    __stcs(reinterpret_cast<uint4*>(target) + i, reinterpret_cast<const uint4*>(&vector)[i]);
  }
}

// Waits until at most `pending` of this thread's groups of copies are in flight, or fewer.
__device__ __forceinline__ void wait_copies(int pending) {
  if (pending >= 2) return ptx::wait_copies<2>();
  pending == 1 ? ptx::wait_copies<1>() : ptx::wait_copies<0>();
}

}  // namespace jax_ssm
