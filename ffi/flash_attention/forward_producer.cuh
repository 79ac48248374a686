// The producer warpgroup of forward_sm90.cu. One warp makes the jobs and copies their queries, one copies their keys,
// and one their values.
#pragma once

#include "flash_attention/forward_sm90.cuh"

namespace jax_ssm::flash_attention::forward {

// A range that holds all the padding among `keys`, and is empty if there is none. A warp calls it.
__device__ __forceinline__ Range find_padding(const Side& side, int row, Range keys) {
  Range found = {INT_MAX, 0};
#pragma unroll 2
  for (int index = keys.low / kSummaryTokens + lane_id(); index <= (keys.high - 1) >> 6; index += 32) {
    const int first = index * kSummaryTokens;
    if (~summary_of(side, row, index).real & tokens_within(keys, first)) {
      found = {min(found.low, first), first + min(kSummaryTokens, keys.high - first)};
    }
  }
  return {__reduce_min_sync(~0u, found.low), __reduce_max_sync(~0u, found.high)};
}

// The whole tiles, before any padding, whose keys all of a run's queries see.
template <int kKeys>
__device__ __forceinline__ Range unmasked_tiles(const Run& run, Range padding) {
  const uint32_t from = run.shared.low - run.keys.low, to = max(min(run.shared.high, padding.low) - run.keys.low, 0);
  return {int(ceil_div(from, kKeys)), int(to / kKeys)};
}

// Takes tiles of queries from the counter until none is left, and makes a job of each of their runs. No result depends
// on which block takes a tile.
template <typename S>
__device__ __forceinline__ void produce_jobs(const HopperParams& p, SharedStorage<S>& shared) {
  const Inputs& in = p.in;
  const int consumer_tokens = kTile >> p.head_bits;
  TileOrder::Place place;
  int left = 0;  // of the tile's tokens
#pragma unroll 1
  for (uint32_t number = 0;; ++number) {
    if (left == 0) {
      uint32_t index = blockIdx.x;
      if (number > 0 && lane_id() == 0) index = gridDim.x + atomicAdd(p.job_counter, 1);
      index = __shfl_sync(~0u, index, 0);
      if (index < p.order.size()) {
        place = p.order[index];
        left = min(S::kConsumers * consumer_tokens, in.queries.tokens - place.token);
      }
    }
    const PipelineState state = shared.job_pipeline.at(number);
    auto& job = shared.jobs[state.stage];
    shared.job_pipeline.producer_acquire(state);
    if (left == 0) {
      if (lane_id() == 0) job.tiles = 0;
      return shared.job_pipeline.producer_commit(state);
    }

#pragma unroll 2
    for (int i = lane_id(); i < S::kConsumers * consumer_tokens; i += 32) {
      job.ranges[i] = range_of(in.queries, in.keys, place.row, place.token + i);
    }
    const Run run = find_run(left, [&](int i) { return job.ranges[i]; });
    const Range padding = find_padding(in.keys, place.row, run.keys);
    if (lane_id() == 0) {
      job.tiles = max(ceil_div(uint32_t(run.keys.high - run.keys.low), uint32_t{S::kKeys}), 1u);
      job.unmasked = p.scale.early == 1.f ? unmasked_tiles<S::kKeys>(run, padding) : Range{};
      job.row = place.row, job.token = place.token, job.head = place.head, job.run = run, job.padding = padding;
    }
    shared.job_pipeline.producer_commit(state);

    if (lane_id() == 0) {
#pragma unroll 1
      for (int consumer = 0; consumer < S::kConsumers; ++consumer) {
        const PipelineState state = shared.query_pipeline.at(number * S::kConsumers + consumer);
        auto& panel = shared.panels[state.stage];
        shared.query_pipeline.producer_acquire(state);
        ptx::MBarrier& full = shared.query_pipeline.producer_commit_after_bytes(state, sizeof(panel));
        const int token = place.token + consumer * consumer_tokens;
#pragma unroll
        for (int n = 0; n < S::kWidth; ++n) {
          ptx::copy_box(panel.elements[n], p.q, {n * kTile, place.head, token, place.row}, full);
        }
      }
    }
    __syncwarp();
    place.token += run.tokens, left -= run.tokens;
  }
}

// A tile's keys, which are its last columns.
template <int kKeys>
struct KeyTile {
  int first, zeros;

  __device__ __forceinline__ KeyTile(Range keys, int tile)
      : first(keys.low + tile * kKeys), zeros(max(kKeys - (keys.high - first), 0)) {}

  __device__ __forceinline__ int origin() const { return first - zeros; }
  __device__ __forceinline__ bool meets(Range range) const { return range.high > first && range.low - first < kKeys; }
};

// Copies each job's tiles of keys, or of values. Padding among the keys can stay, since the mask replaces its scores.
template <typename S, bool kValues>
__device__ __forceinline__ void produce_tiles(const HopperParams& p, SharedStorage<S>& shared) {
  auto& pipeline = kValues ? shared.value_pipeline : shared.key_pipeline;
  uint32_t item = 0, padded_tiles = 0;
#pragma unroll 1
  for (uint32_t number = 0;; ++number) {
    const auto& job = shared.jobs[await(shared.job_pipeline, number)];
    const int tiles = job.tiles;
    if (tiles == 0) return;
    const int row = job.row, group = job.head / p.in.heads_per_group();
    const Range keys = job.run.keys, padding = job.padding;
    release(shared.job_pipeline, number);

#pragma unroll 1
    for (int index = 0; index < tiles; ++index, ++item) {
      const KeyTile<S::kKeys> tile(keys, index);
      const PipelineState state = pipeline.at(item);
      auto& panel = (kValues ? shared.values : shared.keys)[state.stage];
      const bool clears = kValues && tile.meets(padding);
      if constexpr (!kValues) {
        ColumnMask real = columns_within({tile.zeros, S::kKeys});
        if (tile.meets(padding)) {
          const auto from = [&](int key) { return columns_among(real_tokens(p.in.keys, row, key)); };
          real &= from(tile.origin()) | from(tile.origin() + kTile) << 16;
        }
        pipeline.producer_acquire(state);
        if (lane_id() < 4) shared.columns_of(item).real[lane_id()] = real;
        if (lane_id() == 0) shared.columns_of(item).origin = tile.origin();
        if (lane_id() > 0) pipeline.producer_commit(state);
      }
      if (lane_id() == 0) {
        if (kValues) pipeline.producer_acquire(state);
        if (clears) shared.padded_values.arrive_expecting(sizeof(panel));
        auto& landed = clears ? shared.padded_values : pipeline.producer_commit_after_bytes(state, sizeof(panel));
#pragma unroll
        for (int n = 0; n < S::kWidth; ++n) {
          (kValues ? p.v : p.k).copy(panel.elements[n], row, tile.first, tile.zeros, group, n * kTile, landed);
        }
      }
      __syncwarp();
      if (!clears) continue;

      shared.padded_values.wait(padded_tiles++);
#pragma unroll 1
      for (int first = 0; first < S::kKeys; first += kTile) {
        const uint64_t rows = ~real_tokens(p.in.keys, row, tile.origin() + first) & tokens_within({0, S::kKeys}, first);
#pragma unroll 1
        for (int n = 0; rows && n < S::kWidth; ++n) clear_rows(panel.elements[n] + first * kTile, rows);
      }
      __syncwarp();
      if (lane_id() == 0) pipeline.producer_commit(state);
    }
  }
}

template <typename S>
__device__ __forceinline__ void produce(const HopperParams& p, SharedStorage<S>& shared) {
  const int warp = warp_id();
  if (warp == 0) produce_jobs(p, shared);
  if (warp == 1) produce_tiles<S, false>(p, shared);
  if (warp == 2) produce_tiles<S, true>(p, shared);
}

}  // namespace jax_ssm::flash_attention::forward
