// The warpgroup of a sweep that does all that needs no state: keys, queries, weights and scores.
#pragma once

#include "ssd/sweep.cuh"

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

// Turns a group's G into one head's causal, decayed scores.
template <typename T>
__device__ __forceinline__ void write_scores(const Strip<float>& g, const Weights& weights, Tile<T>& tile) {
  float level[2], take[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    level[i] = weights.level_and_give[strip_row() + block_row(i)].x;
    take[i] = weights.take[strip_row() + block_row(i)];
  }
  const int diagonal = strip_row() + block_row(0) - block_column(0);
  Strip<T> scores;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float4 q = *reinterpret_cast<const float4*>(&weights.level_and_give[block_column(j)]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float left = ptx::exp2(level[i] - q.x) * (g.pair(j, i).x * q.y * take[i]);
      const float right = ptx::exp2(level[i] - q.z) * (g.pair(j, i).y * q.w * take[i]);
      scores.pair(j, i) = pack<T>({8 * (j - i) <= diagonal ? left : 0.f, 8 * (j - i) < diagonal ? right : 0.f});
    }
  }
  store_strip<kAsStored>(scores, tile, strip_row());
}

template <typename T, int kSlices, typename Products>
__device__ __forceinline__ void feed(const Pass& pass, const Work& work) {
  const SweepParams& params = pass.params;
  const Extents& extents = params.extents;
  const SweepMemory<T, kSlices> memory = {pass.carriers, pass.stages, pass.depth, hold(shared_memory())};

  // Copies run `ahead` of the scores, which run ahead of the carriers if there is a second stage.
  const int ahead = max(pass.stages - 2, 0);
  const int offset = moved_offset<T>(), columns_left = hold(extents.n - pass.first_slice * kTile - moved_column());
  const int column = hold((work.group + 1) * extents.n - columns_left);
  const uint32_t stride_bytes = extents.groups * extents.n * sizeof(T);
  const int moved_place = work.moved_place();
  int filled_stage = 0;
  const auto fetch = [&](int k) {
    if (k < work.chunks) {
      const Rows rows = work.rows(k, moved_place);
      const auto fetch_slices = [&](Tile<T>* tiles, const void* array) {
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          rows.fetch(tiles[s].elements + offset, static_cast<const T*>(array) + column + s * kTile, stride_bytes,
                     columns_left > s * kTile);
        }
      };
      if (k >= pass.stages) ptx::barrier(stage_free(filled_stage), (1 + work.units) * kWarpgroup);
      fetch_slices(memory.keys(filled_stage), params.keys);
      if (params.outputs) fetch_slices(memory.queries(filled_stage), params.queries);
      filled_stage = next_in_ring(filled_stage, pass.stages);
    }
    ptx::commit_copies();
  };

  // A thread makes the weights of one row for one carrier.
  const int row = hold(threadIdx.x % kChunk), served = hold(threadIdx.x % kWarpgroup / kChunk);
  const int unit = work.first_unit + min(served, work.units - 1), head = hold(unit / extents.p_slices());
  const auto load_position = [&](int k) {
    return Position::load(params.decays[uint32_t(work.number(k)) * extents.heads + head],
                          params.backwards ? kChunk - 1 - row : row);
  };

  if (work.chunks == 0) return;
  Position position = load_position(0);
  float kept = 1.f;
  if (ahead) fetch(0);
  for (int k = 0, stage = 0; k < work.chunks; ++k, stage = next_in_ring(stage, pass.stages)) {
    fetch(k + ahead);
    if (served < work.units) position.write(memory.weights(stage, served), row, params.backwards);
    kept *= position.kept();
    position = load_position(min(k + 1, work.chunks - 1));
    wait_copies(ahead);
    Products::publish();
    if (!params.outputs) {
      for (int carrier = 0; carrier < work.units; ++carrier) ptx::arrive(stage_ready(stage, carrier), 2 * kWarpgroup);
      continue;
    }

    ptx::barrier(own_warpgroup(0), kWarpgroup);
    Strip<float> g;
    Products::begin();
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      Products::template multiply<kAsStored>(g, memory.queries(stage)[s], memory.keys(stage)[s], s > 0);
    }
    Products::commit();
    Products::wait(g);
#pragma unroll 1
    for (int carrier = 0; carrier < work.units; ++carrier) {
      write_scores(g, memory.weights(stage, carrier), memory.scores(stage, carrier));
      Products::publish();
      ptx::arrive(stage_ready(stage, carrier), 2 * kWarpgroup);
    }
  }
  if (pass.summarizes && row == 0 && served < work.units && unit % extents.p_slices() == 0) {
    params.pieces.kept[int64_t{work.slot} * extents.heads + head] = kept;
  }
}

}  // namespace jax_ssm::ssd
