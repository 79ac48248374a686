// A panel is a tile of queries, keys or values in shared memory, one in each row. This file loads the tensor cores'
// fragments from panels.
//
// From 8-bit cells, ldmatrix gives a lane four neighbouring features, where mma expects two pairs that are 8 apart.
// Instead of moving bytes between lanes, we permute the features: within each 16, column 8j + 2c + e stands for feature
// 4c + 2e + j. The queries are stored in that order too, and the epilogue puts the accumulator back in order.
#pragma once

#include "attention/features.cuh"
#include "common/keep_in_register.cuh"
#include "common/mma/tile.cuh"

namespace jax_ssm::attention {

// Two copies of the power of two whose last mantissa bit is worth 1: 128 in bfloat16, and 1024 in float16. It is kept
// in a register because an instruction takes only one constant, and `widen` needs a mask too.
template <typename T>
__device__ __forceinline__ uint32_t integer_powers() {
  return keep_in_register(std::is_same_v<T, bfloat16> ? 0x43004300 : 0x64006400);
}

// Converts four cells exactly to a 16-bit type: bytes 0 and 2 to the pair `even`, and bytes 1 and 3 to `odd`.
template <typename T, DType kCell>
__device__ __forceinline__ void widen(uint32_t bytes, uint32_t powers, uint32_t& even, uint32_t& odd) {
  using Two = std::conditional_t<std::is_same_v<T, bfloat16>, __nv_bfloat162, __half2>;
  const auto bits = [](auto two) { return reinterpret_cast<const uint32_t&>(two); };
  if constexpr (kCell == DType::kFloat8) {
    const auto convert = [&](uint32_t two) {
      return std::is_same_v<T, float16> ? bits(from_float8(two)) : pack<T>(__half22float2(from_float8(two)));
    };
    const uint32_t sorted = __byte_perm(bytes, 0, 0x3120);
    even = convert(sorted), odd = convert(sorted >> 16);
  } else {
    // A signed byte is its lower seven bits minus its top bit. Putting either in the mantissa of `powers` adds its
    // integer value to that power, and the subtraction cancels the power.
    const auto convert = [&](uint32_t x) {
      const uint32_t lower = (x & 0x007f007f) | powers, top = (x & 0x00800080) | powers;
      return bits(__hsub2(reinterpret_cast<const Two&>(lower), reinterpret_cast<const Two&>(top)));
    };
    even = convert(bytes), odd = convert(bytes >> 8);
  }
}

// The 16-byte vectors of a row are swizzled, so that reading one vector from each of eight rows has no bank conflict.
template <typename Cell, int kHeadSize>
struct Panel {
  static constexpr int kRowBytes = kHeadSize * sizeof(Cell), kVectors = kRowBytes / 16;
  char* memory;

  __device__ __forceinline__ char* vector(int row, int i) const {
    return memory + row * kRowBytes + 16 * (i ^ (kVectors < 8 ? row / 2 % 4 : row % 8));
  }

  __device__ __forceinline__ Cell* at(int row, int feature) const {
    constexpr int kPerVector = 16 / sizeof(Cell);
    return reinterpret_cast<Cell*>(vector(row, feature / kPerVector)) + feature % kPerVector;
  }

  __device__ __forceinline__ void store(const Features& x, int row, int feature) const {
#pragma unroll
    for (int i = 0; i < kFeatures; i += Vector<Cell>::kSize) Vector<Cell>::from(x.at + i).store(at(row, feature + i));
  }

  // The same in the permuted order, for queries that will be multiplied by 8-bit keys.
  __device__ __forceinline__ void store_for_bytes(const Features& x, int row, int feature) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float four[] = {x.at[j], x.at[2 + j], x.at[4 + j], x.at[6 + j]};
      Vector<Cell, 4>::from(four).store(at(row, feature / 16 * 16 + 8 * j + feature % 16 / 2));
    }
  }

  // Loads vectors `i` and `i + 1` of the 16 rows from `row` on. Word 2j + k comes from vector i + j and rows 8k to 8k +
  // 7.
  template <bool kTransposed>
  __device__ __forceinline__ void load_words(uint32_t (&words)[4], int row, int i) const {
    ptx::load_matrices<kTransposed>(words, vector(row + lane_id() % 16, i + lane_id() / 16));
  }

  // The 16 rows from `row` on, and their 16 features from 16k on.
  __device__ __forceinline__ Fragment<Cell> fragment(int row, int k) const {
    Fragment<Cell> fragment;
    if constexpr (sizeof(Cell) == 4) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const Cell* pair = at(row + fragment_row(n % 2), 16 * k + fragment_column(n / 2));
        fragment.pairs[n / 2][n % 2] = *reinterpret_cast<const float2*>(pair);
      }
    } else {
      uint32_t words[4];
      load_words<false>(words, row, 2 * k);
      fragment = {{{words[0], words[1]}, {words[2], words[3]}}};
    }
    return fragment;
  }

  // Calls f(k, fragment) for the features from 16k on of the 16 keys from `row` on.
  template <typename T, DType kCell = DType::kInt8, typename F>
  __device__ __forceinline__ void for_each_key_fragment(int row, int head_size, F f) const {
    const uint32_t powers = sizeof(Cell) == 1 ? integer_powers<T>() : 0;
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      if constexpr (sizeof(Cell) > 1) {
        if (sizeof(Cell) == 2 || 16 * k < head_size) f(k, fragment(row, k));
      } else if (k % 2 == 0) {
        uint32_t words[4];
        load_words<false>(words, row, k);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          Fragment<T> wide;
#pragma unroll
          for (int i = 0; i < 2; ++i) widen<T, kCell>(words[2 * j + i], powers, wide.pairs[0][i], wide.pairs[1][i]);
          f(k + j, wide);
        }
      }
    }
  }

  // The same for values, transposed. The two halves of keep[j] are masks for key fragment_column(j) and the next one. A
  // value whose mask is 0 is read as zeros.
  template <typename T, DType kCell = DType::kInt8, typename F>
  __device__ __forceinline__ void for_each_value_fragment(int row, int head_size, const uint32_t* keep, F f) const {
    const uint32_t powers = sizeof(Cell) == 1 ? integer_powers<T>() : 0;
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      if constexpr (sizeof(Cell) == 4) {
        if (16 * k >= head_size) continue;
        Fragment<T> fragment;
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const int key = row + fragment_column(n / 2), feature = 16 * k + fragment_row(n % 2);
          fragment.pairs[n / 2][n % 2] = {keep[n / 2] & 1 ? *at(key, feature) : 0.f,
                                          keep[n / 2] >> 16 ? *at(key + 1, feature) : 0.f};
        }
        f(k, fragment);
      } else if constexpr (sizeof(Cell) == 2) {
        uint32_t words[4];
        load_words<true>(words, row, 2 * k);
        f(k, Fragment<T>{{{words[0] & keep[0], words[2] & keep[0]}, {words[1] & keep[1], words[3] & keep[1]}}});
      } else if (k % 2 == 0) {
        uint32_t words[4];
        load_words<true>(words, row, k);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          Fragment<T> wide;
#pragma unroll
          for (int i = 0; i < 2; ++i)
            widen<T, kCell>(words[2 * j + i] & keep[i], powers, wide.pairs[i][0], wide.pairs[i][1]);
          f(k + j, wide);
        }
      }
    }
  }
};

}  // namespace jax_ssm::attention
