// A unit's inputs and outputs in a sweep, which a warpgroup moves between global memory and a tile.
#pragma once

#include "common/math.cuh"
#include "common/prefetch.cuh"
#include "ssd/sweep.cuh"

namespace jax_ssm::ssd {

template <typename T>
struct Tokens {
  using Octet = Vector<T, 8>;

  const Pass& pass;
  int offset, column;  // of what this thread moves: in a tile, and in a token's row or -1
  uint32_t stride_bytes;

  __device__ __forceinline__ static Tokens of(const Pass& pass, int offset, int unit) {
    const Extents& extents = pass.params.extents;
    const int within = unit % extents.p_slices() * kTile + moved_column();
    const int column = within < extents.p ? unit / extents.p_slices() * extents.p + within : -1;
    return {pass, offset, hold(column), uint32_t(hold(extents.heads * extents.p * sizeof(T)))};
  }

  __device__ __forceinline__ void fetch_inputs(Tile<T>& tile, const Rows& rows) const {
    rows.fetch(tile.elements + offset, static_cast<const T*>(pass.params.inputs) + column, stride_bytes, column >= 0);
  }

  __device__ __forceinline__ bool adds() const { return pass.first_slice > 0; }
  __device__ __forceinline__ bool gates() const { return pass.params.gate && pass.last; }
  __device__ __forceinline__ bool reads_to_store() const { return adds() || gates(); }

  // This thread's columns of its row `r`, in an array like the inputs.
  __device__ __forceinline__ T* find(const void* array, const Rows& rows, int r) const {
    return rows.find(r, static_cast<T*>(const_cast<void*>(array)) + column, stride_bytes);
  }

  __device__ __forceinline__ void prefetch_for_store(const Rows& rows) const {
    const SweepParams& params = pass.params;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (column < 0 || rows.indices[r] < 0) continue;
      if (adds()) ptx::prefetch(find(params.outputs, rows, r));
      if (gates()) ptx::prefetch(find(params.gate, rows, r));
      if (gates() && params.d_gated) ptx::prefetch(find(params.d_gated, rows, r));
    }
  }

  __device__ __forceinline__ Octet staged(const Tile<T>& tile, int r) const {
    return Octet::load(tile.elements + offset + 16 * r * kTile);
  }

  // Stores the outputs, unless reads_to_store().
  __device__ __forceinline__ void copy_outputs(const Tile<T>& tile, const Rows& rows) const {
    const Octet outputs[4] = {staged(tile, 0), staged(tile, 1), staged(tile, 2), staged(tile, 3)};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (T* target = find(pass.params.outputs, rows, r); (rows.indices[r] | column) >= 0)
        store_whole(outputs[r], target);
    }
  }

  // Stores them otherwise. What it reads should be in L2 by now.
  __device__ __forceinline__ void finish_outputs(const Tile<T>& tile, const Rows& rows) const {
    const SweepParams& params = pass.params;
    if (column < 0) return;
#pragma unroll 1
    for (int r = 0; r < 4; r += 2) {
      const Rows two = {{r ? rows.indices[2] : rows.indices[0], r ? rows.indices[3] : rows.indices[1]}};
      Octet earlier[2] = {}, gate[2] = {}, d_gated[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (two.indices[i] < 0) continue;
        if (adds()) earlier[i] = Octet::load(find(params.outputs, two, i));
        if (gates()) gate[i] = Octet::load(find(params.gate, two, i));
        if (gates() && params.d_gated) d_gated[i] = Octet::load(find(params.d_gated, two, i));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (two.indices[i] < 0) continue;
        Octet outputs = staged(tile, r + i);
        finish(outputs, earlier[i], gate[i], d_gated[i]);
        store_whole(outputs, find(params.outputs, two, i));
        if (gates() && params.d_gated) store_whole(d_gated[i], find(params.d_ungated, two, i));
      }
    }
  }

  // Adds the earlier passes' outputs and applies the gate. Given `d`, the gradient after the gate, it leaves the gate's
  // gradient in `outputs`, and in `d` the gradient before the gate.
  __device__ __forceinline__ void finish(Octet& outputs, const Octet& earlier, const Octet& gate, Octet& d) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 own = unpack<T>(outputs.pairs[j]), before = unpack<T>(earlier.pairs[j]);
      float2 y = {own.x + before.x, own.y + before.y};
      if (gates()) {
        const float2 z = unpack<T>(gate.pairs[j]), after = unpack<T>(d.pairs[j]), value = {silu(z.x), silu(z.y)};
        const float2 slope = {after.x * silu_slope(z.x), after.y * silu_slope(z.y)};
        const float2 factor = pass.params.d_gated ? slope : value;
        y = {y.x * factor.x, y.y * factor.y};
        d.pairs[j] = pack<T>({after.x * value.x, after.y * value.y});
      }
      outputs.pairs[j] = pack<T>(y);
    }
  }
};

}  // namespace jax_ssm::ssd
