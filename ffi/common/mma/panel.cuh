// Attention's two products on Hopper, with operands wider or taller than a Tile. A warpgroup multiplies 64 queries by a
// panel of keys, and their weights by a panel of values. Each of its warps holds 16 rows, as an array of fragments.
//
// The products are asynchronous. They come between Wgmma::begin and Wgmma::commit.
#pragma once

#include "common/mma/mma.cuh"

namespace jax_ssm {

// `kRows` rows of 64 * `kWidth` 16-bit features in shared memory, aligned to 1024 bytes. Each 64 features are stored
// together, in the swizzle of a Tile.
template <typename T, int kRows, int kWidth>
struct Panel {
  static_assert(kRows % 16 == 0);
  T elements[kWidth][kRows * kTile];

  // The 64 rows from `row` on, a multiple of 8, of the features from 64 * `n` on.
  __device__ __forceinline__ Tile<T>& tile(int n, int row = 0) {
    return reinterpret_cast<Tile<T>&>(elements[n][row * kTile]);
  }

  // For wgmma: the part that starts at a row and a feature, both multiples of 16.
  __device__ __forceinline__ uint64_t descriptor(int row, int feature) const {
    const uint32_t offset = ((feature / kTile * kRows + row) * kTile + feature % kTile) * sizeof(T);
    const uint64_t first = ptx::matrix_descriptor(ptx::shared_address(elements), kRows);
    const uint32_t low = static_cast<uint32_t>(first + ptx::matrix_descriptor(offset) - ptx::matrix_descriptor(0));
    return first >> 32 << 32 | low;  // the sum never carries, and saying so saves an instruction
  }
};

template <typename T, int kFragments>
__device__ __forceinline__ auto& registers_of(Fragment<T> (&fragments)[kFragments]) {
  using Register = std::conditional_t<sizeof(T) == 2, uint32_t, float>;
  return reinterpret_cast<Register(&)[kFragments * sizeof(Fragment<T>) / 4]>(fragments);
}

template <typename T>
__device__ __forceinline__ auto& registers_of(const Fragment<T>& fragment) {
  return reinterpret_cast<const uint32_t (&)[4]>(fragment);
}

// scores = queries * transpose(keys)
template <typename T, int kKeys, int kWidth>
__device__ __forceinline__ void multiply_keys(Fragment<float> (&scores)[kKeys / 16],
                                              const Panel<T, kTile, kWidth>& queries,
                                              const Panel<T, kKeys, kWidth>& keys) {
#pragma unroll
  for (int k = 0; k < kWidth * kTile; k += 16) {
    ptx::wgmma<T, kAsStored>(registers_of(scores), queries.descriptor(0, k), keys.descriptor(0, k), k > 0);
  }
}

// The same with the queries in registers.
template <typename T, int kKeys, int kWidth>
__device__ __forceinline__ void multiply_keys(Fragment<float> (&scores)[kKeys / 16],
                                              const Fragment<T> (&queries)[4 * kWidth],
                                              const Panel<T, kKeys, kWidth>& keys) {
#pragma unroll
  for (int k = 0; k < 4 * kWidth; ++k) {
    ptx::wgmma<T, kAsStored>(registers_of(scores), registers_of(queries[k]), keys.descriptor(0, 16 * k), k > 0);
  }
}

// sums = weights * values, plus sums if `add`
template <typename T, int kKeys, int kWidth>
__device__ __forceinline__ void multiply_values(Fragment<float> (&sums)[4 * kWidth],
                                                const Fragment<T> (&weights)[kKeys / 16],
                                                const Panel<T, kKeys, kWidth>& values, bool add) {
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) {
    ptx::wgmma<T, kTransposed>(registers_of(sums), registers_of(weights[k]), values.descriptor(16 * k, 0),
                               add || k > 0);
  }
}

}  // namespace jax_ssm
