// Matrices on the tensor cores: 64x64 tiles in shared memory, and 16x16 fragments in a warp's registers.
#pragma once

#include "common/ptx/instructions.cuh"
#include "common/vector.cuh"

namespace jax_ssm {

constexpr int kTile = 64;

// Rows are cut into 16-byte vectors, which are permuted within a row so that neither a fragment nor its transpose meets
// a bank conflict. For 16-bit types this is the 128-byte swizzle that wgmma reads; it needs 1024-byte alignment.
template <typename T>
struct Tile {
  static constexpr int kVector = Vector<T>::kSize;
  T elements[kTile * kTile];

  __device__ __forceinline__ static int offset(int row, int column) {
    const int key = sizeof(T) == 2 ? row % 8 : 2 * (row % 4 ^ row / 4 % 2);
    return row * kTile + (column ^ key * kVector);
  }
  __device__ __forceinline__ T* at(int row, int column) { return elements + offset(row, column); }
  __device__ __forceinline__ const T* at(int row, int column) const { return elements + offset(row, column); }
};

// A lane holds, in pairs[j][i], the two elements from column fragment_column(j) on, of row fragment_row(i). The tensor
// cores take operands and give results in this same layout, so one product's result feeds the next without moving.
template <typename T>
struct Fragment {
  Pair<T> pairs[2][2];
};

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }
__device__ __forceinline__ int fragment_row(int i) { return 8 * i + lane_id() / 4; }
__device__ __forceinline__ int fragment_column(int j) { return 8 * j + 2 * (lane_id() % 4); }

// Sixteen rows of a tile's width. The four warps of a warpgroup hold a tile between them.
template <typename T>
struct WarpTile {
  Fragment<T> fragments[4];

  // Columns fragment_column(j) and the next, of row fragment_row(i), for j < 8.
  __device__ __forceinline__ Pair<T>& pair(int j, int i) { return fragments[j / 2].pairs[j % 2][i]; }
  __device__ __forceinline__ const Pair<T>& pair(int j, int i) const { return fragments[j / 2].pairs[j % 2][i]; }
};

// Calls f(j, i) for each of a lane's pairs in a warp tile, unrolled.
template <typename F>
__device__ __forceinline__ void for_each_pair(F f) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
#pragma unroll
    for (int i = 0; i < 2; ++i) f(j, i);
  }
}

template <typename T>
__device__ __forceinline__ WarpTile<T> round_to(const WarpTile<float>& warp_tile) {
  WarpTile<T> rounded;
  for_each_pair([&](int j, int i) { rounded.pair(j, i) = pack<T>(warp_tile.pair(j, i)); });
  return rounded;
}

template <typename T>
__device__ __forceinline__ Fragment<T> round_to(const Fragment<float>& fragment) {
  const auto& x = fragment.pairs;
  return {{{pack<T>(x[0][0]), pack<T>(x[0][1])}, {pack<T>(x[1][0]), pack<T>(x[1][1])}}};
}

// Whether a tile is taken as it is stored, or transposed.
enum Layout : bool { kAsStored = false, kTransposed = true };

// Where this lane points ldmatrix and stmatrix for the fragment at (row, column) of the tile, or of its transpose.
template <Layout kLayout, typename T>
__device__ __forceinline__ int matrix_row_offset(int row, int column) {
  const int lane = lane_id(), down = lane & 8, across = lane / 16 * 8;
  return kLayout == kTransposed ? Tile<T>::offset(column + across + lane % 8, row + down)
                                : Tile<T>::offset(row + down + lane % 8, column + across);
}

// The fragment at (row, column), both multiples of 16, of the tile or of its transpose.
template <Layout kLayout, typename T>
__device__ __forceinline__ Fragment<T> load_fragment(const Tile<T>& tile, int row, int column) {
  if constexpr (sizeof(T) == 2) {
    uint32_t m[4];
    ptx::load_matrices<kLayout>(m, tile.elements + matrix_row_offset<kLayout, T>(row, column));
    return {{{m[0], m[1]}, {m[2], m[3]}}};
  } else {
    Fragment<T> fragment;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int r = row + fragment_row(k % 2), c = column + fragment_column(k / 2);
      fragment.pairs[k / 2][k % 2] = kLayout == kTransposed ? float2{*tile.at(c, r), *tile.at(c + 1, r)}
                                                            : *reinterpret_cast<const float2*>(tile.at(r, c));
    }
    return fragment;
  }
}

// The same fragment as load_fragment<kAsStored>, in the order of registers that mma() wants of its right operand.
template <typename T>
__device__ __forceinline__ Fragment<T> load_right_fragment(const Tile<T>& tile, int row, int column) {
  if constexpr (sizeof(T) == 2) {
    uint32_t m[4];
    ptx::load_matrices<kAsStored>(m, tile.elements + matrix_row_offset<kTransposed, T>(column, row));
    return {{{m[0], m[2]}, {m[1], m[3]}}};
  } else {
    return load_fragment<kAsStored>(tile, row, column);
  }
}

template <Layout kLayout, typename T>
__device__ __forceinline__ void store_fragment(const Fragment<T>& fragment, Tile<T>& tile, int row, int column) {
  if constexpr (sizeof(T) == 2) {
    const uint32_t m[4] = {fragment.pairs[0][0], fragment.pairs[0][1], fragment.pairs[1][0], fragment.pairs[1][1]};
    ptx::store_matrices<kLayout>(m, tile.elements + matrix_row_offset<kLayout, T>(row, column));
  } else {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int r = row + fragment_row(k % 2), c = column + fragment_column(k / 2);
      const float2 pair = fragment.pairs[k / 2][k % 2];
      if constexpr (kLayout == kTransposed) {
        *tile.at(c, r) = pair.x;
        *tile.at(c + 1, r) = pair.y;
      } else {
        *reinterpret_cast<float2*>(tile.at(r, c)) = pair;
      }
    }
  }
}

template <Layout kLayout, typename T>
__device__ __forceinline__ WarpTile<T> load_warp_tile(const Tile<T>& tile, int row) {
  WarpTile<T> warp_tile;
#pragma unroll
  for (int k = 0; k < 4; ++k) warp_tile.fragments[k] = load_fragment<kLayout>(tile, row, 16 * k);
  return warp_tile;
}

template <Layout kLayout, typename T>
__device__ __forceinline__ void store_warp_tile(const WarpTile<T>& warp_tile, Tile<T>& tile, int row) {
#pragma unroll
  for (int k = 0; k < 4; ++k) store_fragment<kLayout>(warp_tile.fragments[k], tile, row, 16 * k);
}

// A float as the sum of two TF32 numbers, to 22 bits.
struct SplitFloat {
  uint32_t high, low;

  __device__ __forceinline__ SplitFloat(float x) {
    constexpr uint32_t kDropped = (1u << 13) - 1;  // the mantissa bits that TF32 lacks
    high = __float_as_uint(x) & ~kDropped;
    low = __float_as_uint(x - __uint_as_float(high)) + (kDropped + 1) / 2;
  }
};

// d += a * transpose(b). Float32 operands get float32 accuracy from three TF32 products (Ootomo and Yokota, 2022),
// summed apart from `d` because the tensor cores round their sums towards zero.
template <typename T>
__device__ __forceinline__ void mma(Fragment<float>& d, const Fragment<T>& a, const Fragment<T>& b) {
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if constexpr (sizeof(T) == 2) {
      ptx::mma<T>(d.pairs[j][0], d.pairs[j][1], {a.pairs[0][0], a.pairs[0][1], a.pairs[1][0], a.pairs[1][1]},
                  b.pairs[0][j], b.pairs[1][j]);
    } else {
      float2 sum[2] = {};
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const SplitFloat a0 = a.pairs[k][0].x, a1 = a.pairs[k][1].x, a2 = a.pairs[k][0].y, a3 = a.pairs[k][1].y;
        const SplitFloat b0 = b.pairs[k][j].x, b1 = b.pairs[k][j].y;
        ptx::mma<T>(sum[0], sum[1], {a0.low, a1.low, a2.low, a3.low}, b0.high, b1.high);
        ptx::mma<T>(sum[0], sum[1], {a0.high, a1.high, a2.high, a3.high}, b0.low, b1.low);
        ptx::mma<T>(sum[0], sum[1], {a0.high, a1.high, a2.high, a3.high}, b0.high, b1.high);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) d.pairs[j][i] = {d.pairs[j][i].x + sum[i].x, d.pairs[j][i].y + sum[i].y};
    }
  }
}

}  // namespace jax_ssm
