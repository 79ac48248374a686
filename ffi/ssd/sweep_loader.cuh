// Fills a sweep's stages from global memory, with keys, queries, inputs and weights.
#pragma once

#include "ssd/sweep_tokens.cuh"

namespace jax_ssm::ssd {

// One position's entries of Decays, and the chunk's last.
struct Position {
  float high, low, delta, last_high, last_low;

  __device__ __forceinline__ static Position load(const Decays& decays, int place) {
    return {decays.high[place], decays.low[place], decays.delta[place], decays.high[kChunk - 1],
            decays.low[kChunk - 1]};
  }

  __device__ __forceinline__ float kept() const { return ptx::exp2(last_high + last_low); }

  // `low` is small, so its share of a decay can be split between the two tokens without overflow.
  __device__ __forceinline__ void write(Weights& weights, int row, bool backwards) const {
    const float as_later = ptx::exp2(low), as_earlier = delta * ptx::exp2(-low);
    const float from_start = ptx::exp2(high + low), to_end = delta * ptx::exp2((last_high - high) + (last_low - low));
    weights.level_and_give[row] = backwards ? float2{-high, as_later} : float2{high, as_earlier};
    weights.take[row] = backwards ? as_earlier : as_later;
    weights.carry[row] = backwards ? to_end : from_start;
    weights.store[row] = backwards ? from_start : to_end;
    if (row == 0) weights.kept = kept();
  }
};

// A whole warpgroup calls each method for the chunks in order, and the first three in their order.
template <typename T, int kSlices>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Pass& pass, const Work& work, const SweepMemory<T, kSlices>& memory)
      : pass(pass), work(work), memory(memory) {}

  // Until the carriers have done with the chunk that was in the stage before chunk `k`.
  __device__ __forceinline__ void wait(int k, int stage) const {
    if (k >= memory.stages) ptx::barrier(stage_free(stage), (1 + work.units) * kWarpgroup);
  }

  // Starts to copy the keys and queries.
  __device__ __forceinline__ void fetch_keys(int stage) const {
    if (moved_column() == 0) memory.header(stage).rows[moved_row()] = rows;
    const auto fetch_slices = [&](Tile<T>* tiles, const void* array) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const T* source = rows.find(r, static_cast<const T*>(array) + column, stride_bytes);
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          copy_octet(tiles[s].elements + offset + 16 * r * kTile, source + s * kTile,
                     rows.indices[r] >= 0 && columns_left > s * kTile);
        }
      }
    };
    fetch_slices(memory.keys(stage), params.keys);
    if (params.outputs) fetch_slices(memory.queries(stage), params.queries);
  }

  __device__ __forceinline__ void fetch_inputs(int k, int stage) {
#pragma unroll
    for (int carrier = 0; carrier < kMaxCarriers; ++carrier) {
      if (carrier >= work.units) break;
      tokens[carrier].fetch_inputs(memory.tokens(stage, carrier), rows);
      if (prefetches) tokens[carrier].prefetch_for_store(rows);
    }
    if (pass.knob & 1 && k + 3 < work.chunks) {
      const int position = (work.start + (k + 3) * work.step) * kChunk + row;
      if (position < work.sequence.length) {
        const int64_t token = work.sequence.token(position);
        ptx::prefetch(static_cast<const T*>(params.inputs) + token * extents.heads * extents.p + unit * 64);
        if (pass.knob & 2) {
          ptx::prefetch(static_cast<const T*>(params.keys) + (token * extents.groups + work.group) * extents.n +
                        served * 64);
          ptx::prefetch(static_cast<const T*>(params.queries) + (token * extents.groups + work.group) * extents.n +
                        served * 64);
        }
      }
      if (row < 6)
        ptx::prefetch(
            reinterpret_cast<const char*>(params.decays + uint32_t(work.number(k + 3)) * extents.heads + head) +
            128 * row);
    }
    rows = work.rows(min(k + 1, work.chunks - 1), moved_place);
  }

  // A thread makes the weights of one row for one carrier.
  __device__ __forceinline__ void weigh(int k, int stage) {
    if (served < work.units) position.write(memory.weights(stage, served), row, params.backwards);
    kept *= position.kept();
    position = load_position(min(k + 1, work.chunks - 1));
  }

  __device__ __forceinline__ void finish() const {
    if (pass.summarizes && row == 0 && served < work.units && unit % extents.p_slices() == 0) {
      params.pieces.kept[int64_t{work.slot} * extents.heads + head] = kept;
    }
  }

 private:
  __device__ __forceinline__ Position load_position(int k) const {
    return Position::load(params.decays[uint32_t(work.number(k)) * extents.heads + head],
                          params.backwards ? kChunk - 1 - row : row);
  }

  const Pass& pass;
  const Work& work;
  const SweepMemory<T, kSlices>& memory;
  const SweepParams& params = pass.params;
  const Extents& extents = params.extents;
  const int offset = moved_offset<T>();
  const uint32_t stride_bytes = hold(extents.groups * extents.n * sizeof(T));
  const int columns_left = hold(extents.n - pass.first_slice * kTile - moved_column());
  const int column = hold((work.group + 1) * extents.n - columns_left);
  const int row = threadIdx.x % kChunk, served = threadIdx.x % kWarpgroup / kChunk;
  const int unit = work.first_unit + min(served, work.units - 1), head = hold(unit / extents.p_slices());
  const Tokens<T> tokens[kMaxCarriers] = {Tokens<T>::of(pass, offset, work.first_unit),
                                          Tokens<T>::of(pass, offset, work.first_unit + 1)};
  const bool prefetches = params.outputs && tokens[0].reads_to_store();
  const int moved_place = work.moved_place();
  Rows rows = work.rows(0, moved_place);
  Position position = load_position(0);
  float kept = 1.f;
};

}  // namespace jax_ssm::ssd
