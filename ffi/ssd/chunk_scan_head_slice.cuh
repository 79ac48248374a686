// What a consumer of the chunk scan reads and writes in global memory: inputs, states, checkpoints and outputs.
#pragma once

#include "common/chain_flags.cuh"
#include "common/math.cuh"
#include "common/ptx/prefetch.cuh"
#include "ssd/chunk_scan.cuh"

namespace jax_ssm::ssd {

template <typename T, int kSlices>
struct HeadSlice {
  const Pass& pass;
  int head, first_row;  // rows of the state are columns of the inputs and outputs
  int offset, column;   // of this thread's elements in a tile, and in a token's row (-1 past `p`)
  int in_checkpoint;    // of this lane's first octet, in a slice of a head

  __device__ __forceinline__ HeadSlice(const Pass& pass, int head_slice) : pass(pass), offset(moved_offset<T>()) {
    const Extents& extents = pass.params.extents;
    head = head_slice / pass.by_p_slices;
    first_row = (head_slice - head * extents.p_slices()) * kTile;
    column =
        keep_in_register(first_row + moved_column() < extents.p ? head * extents.p + first_row + moved_column() : -1);
    in_checkpoint = keep_in_register((first_row + warp_tile_row() + fragment_row(0)) * kTile + octet_column(0));
  }

  __device__ __forceinline__ uint32_t stride_bytes() const {
    return pass.params.extents.heads * pass.params.extents.p * sizeof(T);
  }

  __device__ __forceinline__ void fetch_inputs(Tile<T>& tile, const Rows& rows) const {
    rows.fetch(tile.elements + offset, static_cast<const T*>(pass.params.inputs) + column, stride_bytes(), column >= 0);
  }

  // For a whole chunk, whose rows need no tests. `first` is the offset in bytes of this thread's first row, and
  // `step` that between its rows.
  __device__ __forceinline__ void fetch_inputs(Tile<T>& tile, int64_t first, int64_t step) const {
    const char* source = static_cast<const char*>(pass.params.inputs) + first;
#pragma unroll
    for (int r = 0; r < 4; ++r, source += step) {
      copy_octet(tile.elements + offset + 16 * r * kTile, reinterpret_cast<const T*>(source), column >= 0);
    }
  }

  // Likewise, unless the pass reads to store.
  __device__ __forceinline__ void store_outputs(const Tile<T>& tile, int64_t first, int64_t step) const {
    Vector<T, 8> outputs[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) outputs[r] = Vector<T, 8>::load(tile.elements + offset + 16 * r * kTile);
    char* target = static_cast<char*>(pass.params.outputs) + first;
#pragma unroll
    for (int r = 0; r < 4; ++r, target += step) {
      if (column >= 0) store_whole(outputs[r], reinterpret_cast<T*>(target));
    }
  }

  // D for one of this lane's two rows of the state. Only the first pass adds it.
  __device__ __forceinline__ float skip(int i) const {
    const ChunkScanParams& params = pass.params;
    const int row = first_row + warp_tile_row() + fragment_row(i);
    if (!params.skip || pass.first_slice > 0 || row >= params.extents.state_p) return 0.f;
    return params.skip[params.skip_per_channel ? head * params.extents.state_p + row : head];
  }

  __device__ __forceinline__ StateSlice state_slice() const {
    const Extents& extents = pass.params.extents;
    return {extents.heads, extents.state_p, extents.state_n, head, first_row, pass.first_slice * kTile};
  }

  // Stores the accumulators in a job's first chained block (`gives`), or waits for them and loads them in its second.
  __device__ __forceinline__ void pass_state(WarpTile<float> (&state)[kSlices], int job, int consumer,
                                             bool gives) const {
    const ChainedBlocks& chained_blocks = pass.params.chained_blocks;
    const int warp = (job * kMaxConsumers + consumer) * 4 + warp_tile_row() / 16;
    float4* quads = chained_blocks.states + warp * kSlices * 8 * 32 + lane_id();
    if (!gives) wait_for_flag({chained_blocks.flags}, warp);
#pragma unroll
    for (int j = 0; j < 8 * kSlices; ++j) {
      float2 &upper = state[j / 8].pair(j % 8, 0), &lower = state[j / 8].pair(j % 8, 1);
      if (gives) {
        quads[32 * j] = {upper.x, upper.y, lower.x, lower.y};
      } else {
        const float4 quad = __ldcg(quads + 32 * j);
        upper = {quad.x, quad.y}, lower = {quad.z, quad.w};
      }
    }
    if (gives) signal_flag({chained_blocks.flags}, warp);
  }

  __device__ __forceinline__ void store_checkpoint(const WarpTile<T> (&state)[kSlices], int span) const {
    const Extents& extents = pass.params.extents;
    T* rows = static_cast<T*>(pass.params.checkpoints) + checkpoint_offset(extents, span, head, 0, pass.first_slice) +
              in_checkpoint;
#pragma unroll
    for (int s = 0; s < kSlices; ++s, rows += extents.p * kTile) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (in_checkpoint >= (extents.p - 8 * i) * kTile) continue;
#pragma unroll
        for (int half = 0; half < 2; ++half) store_whole(octet(state[s], half, i), rows + 8 * i * kTile + 32 * half);
      }
    }
  }

  __device__ __forceinline__ bool adds() const { return pass.first_slice > 0; }
  __device__ __forceinline__ bool gates() const { return pass.params.gate && pass.last; }

  // This thread's columns of its row `r`, in an array like the inputs.
  __device__ __forceinline__ T* find(const void* array, const Rows& rows, int r) const {
    return rows.find(r, static_cast<T*>(const_cast<void*>(array)) + column, stride_bytes());
  }

  __device__ __forceinline__ void prefetch_for_store(const Rows& rows) const {
    const ChunkScanParams& params = pass.params;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (column < 0 || rows.indices[r] < 0) continue;
      if (adds()) ptx::prefetch(find(params.outputs, rows, r));
      if (gates()) ptx::prefetch(find(params.gate, rows, r));
      if (gates() && params.d_gated) ptx::prefetch(find(params.d_gated, rows, r));
    }
  }

  // A chunk's epilogue: adds the earlier passes' outputs to those in `tile`, applies the gate, and stores them.
  __device__ __forceinline__ void store_outputs(Tile<T>& tile, const Rows& rows) const {
    using Octet = Vector<T, 8>;
    const ChunkScanParams& params = pass.params;
    if (column < 0) return;
    const auto at = [&](const void* array, int r) { return find(array, rows, r); };
    const auto staged = [&](int r) { return Octet::load(tile.elements + offset + 16 * r * kTile); };
    Octet earlier[4] = {}, gate[4] = {}, d_gated[4] = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (rows.indices[r] < 0) continue;
      if (adds()) earlier[r] = Octet::load(at(params.outputs, r));
      if (gates()) gate[r] = Octet::load(at(params.gate, r));
      if (gates() && params.d_gated) d_gated[r] = Octet::load(at(params.d_gated, r));
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (rows.indices[r] < 0) continue;
      float y[8], before[8], z[8], d[8];
      staged(r).to(y), earlier[r].to(before), gate[r].to(z), d_gated[r].to(d);
#pragma unroll
      for (int e = 0; e < 8; ++e) y[e] += before[e];
      if (gates()) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const float slope = d[e] * silu_slope(z[e]), value = silu(z[e]);
          y[e] *= params.d_gated ? slope : value;
          d[e] *= value;
        }
      }
      store_whole(Octet::from(y), at(params.outputs, r));
      if (gates() && params.d_gated) store_whole(Octet::from(d), at(params.d_ungated, r));
    }
  }
};

}  // namespace jax_ssm::ssd
