// Queries, keys or values in shared memory, a row each, and the operands that the tensor cores take from them.
//
// With 8-bit cells, a lane gets four neighbouring features where it would get two pairs. So in each block of 16, column
// 8j + 2c + e stands for feature 4c + 2e + j, in the queries and the sums too, and no byte has to change lanes.
#pragma once

#include "attention/features.cuh"
#include "common/keep_in_register.cuh"
#include "common/mma/tile.cuh"

namespace jax_ssm::attention {

// Twice the power of two whose last place is 1. In a register, since an instruction takes only one constant.
template <typename T>
__device__ __forceinline__ uint32_t integer_powers() {
  return keep_in_register(std::is_same_v<T, bfloat16> ? 0x43004300 : 0x64006400);
}

// Bytes 0 and 2, and bytes 1 and 3, as pairs of a 16-bit type. Both conversions are exact.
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
    // In the mantissa of those powers, bits count as an integer; and a byte is its lower seven bits less its top one.
    const auto convert = [&](uint32_t x) {
      const uint32_t lower = (x & 0x007f007f) | powers, top = (x & 0x00800080) | powers;
      return bits(__hsub2(reinterpret_cast<const Two&>(lower), reinterpret_cast<const Two&>(top)));
    };
    even = convert(bytes), odd = convert(bytes >> 8);
  }
}

// A row's 16-byte vectors are permuted, so that eight rows' meet no bank conflict.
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

  // The same for queries that will meet 8-bit cells.
  __device__ __forceinline__ void store_for_bytes(const Features& x, int row, int feature) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float four[] = {x.at[j], x.at[2 + j], x.at[4 + j], x.at[6 + j]};
      Vector<Cell, 4>::from(four).store(at(row, feature / 16 * 16 + 8 * j + feature % 16 / 2));
    }
  }

  // Rows `row` to `row + 15` of vectors `i` and `i + 1`. Word 2j + k is of vector j and of the rows' half k.
  template <bool kTransposed>
  __device__ __forceinline__ void load_words(uint32_t (&words)[4], int row, int i) const {
    ptx::load_matrices<kTransposed>(words, vector(row + lane_id() % 16, i + lane_id() / 16));
  }

  // Rows `row` to `row + 15`, and block `k` of their features.
  __device__ __forceinline__ Fragment<Cell> block(int row, int k) const {
    Fragment<Cell> block;
    if constexpr (sizeof(Cell) == 4) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const Cell* pair = at(row + fragment_row(n % 2), 16 * k + fragment_column(n / 2));
        block.pairs[n / 2][n % 2] = *reinterpret_cast<const float2*>(pair);
      }
    } else {
      uint32_t words[4];
      load_words<false>(words, row, 2 * k);
      block = {{{words[0], words[1]}, {words[2], words[3]}}};
    }
    return block;
  }

  // Calls f(k, block) for each block k of the features of keys `row` to `row + 15`.
  template <typename T, DType kCell = DType::kInt8, typename F>
  __device__ __forceinline__ void for_each_key_block(int row, int head_size, F f) const {
    const uint32_t powers = sizeof(Cell) == 1 ? integer_powers<T>() : 0;
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      if constexpr (sizeof(Cell) > 1) {
        if (sizeof(Cell) == 2 || 16 * k < head_size) f(k, block(row, k));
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

  // The same for values, transposed. Each half of keep[j] says whether to keep a key from fragment_column(j) on, or to
  // take zeros for it.
  template <typename T, DType kCell = DType::kInt8, typename F>
  __device__ __forceinline__ void for_each_value_block(int row, int head_size, const uint32_t* keep, F f) const {
    const uint32_t powers = sizeof(Cell) == 1 ? integer_powers<T>() : 0;
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      if constexpr (sizeof(Cell) == 4) {
        if (16 * k >= head_size) continue;
        Fragment<T> block;
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const int key = row + fragment_column(n / 2), feature = 16 * k + fragment_row(n % 2);
          block.pairs[n / 2][n % 2] = {keep[n / 2] & 1 ? *at(key, feature) : 0.f,
                                       keep[n / 2] >> 16 ? *at(key + 1, feature) : 0.f};
        }
        f(k, block);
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
