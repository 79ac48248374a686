// Products of 64x64 matrices by a warpgroup. Each of its warps holds a WarpTile of the accumulator.
//
// A kernel takes MmaSync or Wgmma as its template argument `Mma`. It starts a batch of products with begin(), closes it
// with commit(), and calls wait() before it touches their operands or accumulators again.
#pragma once

#include "common/mma/tile.cuh"
#include "common/ptx/wgmma.cuh"
#include "common/uniform.cuh"

namespace jax_ssm {

constexpr int kWarpgroup = 128;

// The warpgroup's index in the block, and the warp's in its warpgroup. Both are uniform().
__device__ __forceinline__ int warpgroup_id() { return uniform(threadIdx.x / kWarpgroup); }
__device__ __forceinline__ int warp_in_warpgroup() { return uniform(threadIdx.x % kWarpgroup / 32); }

// The row of a tile at which this warp's WarpTile starts.
__device__ __forceinline__ int warp_tile_row() { return threadIdx.x % kWarpgroup / 32 * 16; }

// Products by mma.sync, on any card. Each has ended when multiply() returns, so most of the other steps do nothing.
struct MmaSync {
  static constexpr bool kAvailable = true;

  // d = a * transpose(b), plus d if `add`. `kLayout` applies to b.
  template <Layout kLayout, typename T>
  __device__ __forceinline__ static void multiply(WarpTile<float>& d, const WarpTile<T>& a, const Tile<T>& b,
                                                  bool add) {
    if (!add) d = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int j = 0; j < 4; ++j) mma(d.fragments[j], a.fragments[k], load_fragment<kLayout>(b, 16 * j, 16 * k));
    }
  }

  template <Layout kLayout, typename T>
  __device__ __forceinline__ static void multiply(WarpTile<float>& d, const Tile<T>& a, const Tile<T>& b, bool add) {
    if (!add) d = {};
#pragma unroll(sizeof(T) == 2 ? 4 : 1)
    for (int k = 0; k < 4; ++k) {
      const Fragment<T> left = load_fragment<kAsStored>(a, warp_tile_row(), 16 * k);
#pragma unroll
      for (int j = 0; j < 4; ++j) mma(d.fragments[j], left, load_fragment<kLayout>(b, 16 * j, 16 * k));
    }
  }

  // Comes after a thread has written or copied to tiles, and before the barrier that hands them to a product.
  __device__ __forceinline__ static void publish() {}

  // Takes the warp tiles that the batch reads and that have just been written.
  template <typename... WarpTiles>
  __device__ __forceinline__ static void begin(WarpTiles&...) {}

  __device__ __forceinline__ static void commit() {}

  // Waits for all but the last `kPending` batches. Takes their accumulators.
  template <int kPending = 0, typename... WarpTiles>
  __device__ __forceinline__ static void wait(WarpTiles&...) {}

  // Raise and lower this warpgroup's registers to `kCount` a thread, where the card can. Raising waits until other
  // warpgroups of the block have given up enough.
  template <int kCount>
  __device__ __forceinline__ static void take_registers() {}

  template <int kCount>
  __device__ __forceinline__ static void keep_registers() {}
};

// Products by Hopper's asynchronous wgmma, for 16-bit types. MmaSync says what each function does.
struct Wgmma {
  static constexpr bool kAvailable = ptx::kHasWarpgroups;

  template <Layout kLayout, typename T>
  __device__ __forceinline__ static void multiply(WarpTile<float>& d, const WarpTile<T>& a, const Tile<T>& b,
                                                  bool add) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const auto& pairs = a.fragments[k].pairs;
      ptx::wgmma<T, kLayout>(elements(d), {pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]}, part<kLayout>(b, k),
                             add || k > 0);
    }
  }

  template <Layout kLayout, typename T>
  __device__ __forceinline__ static void multiply(WarpTile<float>& d, const Tile<T>& a, const Tile<T>& b, bool add) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      ptx::wgmma<T, kLayout>(elements(d), part<kAsStored>(a, k), part<kLayout>(b, k), add || k > 0);
    }
  }

  // One `a` with two tiles, in half as many instructions. MmaSync has no such form.
  template <Layout kLayout, typename T>
  __device__ __forceinline__ static void multiply(WarpTile<float> (&d)[2], const WarpTile<T>& a, const Tile<T> (&b)[2],
                                                  bool add) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const auto& pairs = a.fragments[k].pairs;
      ptx::wgmma<T, kLayout>(reinterpret_cast<float (&)[64]>(d), {pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]},
                             part<kLayout>(b[0], k), add || k > 0);
    }
  }

  __device__ __forceinline__ static void publish() { ptx::fence_async_proxy(); }

  template <typename... WarpTiles>
  __device__ __forceinline__ static void begin(WarpTiles&... warp_tiles) {
    (pin(warp_tiles), ...);
    ptx::wgmma_fence();
  }

  __device__ __forceinline__ static void commit() { ptx::wgmma_commit(); }

  template <int kPending = 0, typename... WarpTiles>
  __device__ __forceinline__ static void wait(WarpTiles&... warp_tiles) {
    ptx::wgmma_wait<kPending>();
    (pin(warp_tiles), ...);
  }

  template <int kCount>
  __device__ __forceinline__ static void take_registers() {
    ptx::raise_registers<kCount>();
  }

  template <int kCount>
  __device__ __forceinline__ static void keep_registers() {
    ptx::lower_registers<kCount>();
  }

 private:
  using Elements = float[32];
  __device__ __forceinline__ static Elements& elements(WarpTile<float>& d) { return reinterpret_cast<Elements&>(d); }

  // The sixteen columns from 16 k on, of the tile or of its transpose.
  template <Layout kLayout, typename T>
  __device__ __forceinline__ static uint64_t part(const Tile<T>& tile, int k) {
    const uint32_t step = (kLayout == kTransposed ? 16 * kTile : 16) * sizeof(T);
    const uint64_t first = ptx::matrix_descriptor(ptx::shared_address(tile.elements));
    return first + (ptx::matrix_descriptor(k * step) - ptx::matrix_descriptor(0));
  }

  template <typename T>
  __device__ __forceinline__ static void pin(Fragment<T>& fragment) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      Pair<T>& pair = fragment.pairs[k / 2][k % 2];
      if constexpr (sizeof(T) == 2) {
        ptx::pin(pair);
      } else {
        ptx::pin(pair.x);
        ptx::pin(pair.y);
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ static void pin(WarpTile<T>& warp_tile) {
    pin(warp_tile.fragments);
  }

  template <typename Part, int kCount>
  __device__ __forceinline__ static void pin(Part (&parts)[kCount]) {
#pragma unroll
    for (int s = 0; s < kCount; ++s) pin(parts[s]);
  }
};

}  // namespace jax_ssm
