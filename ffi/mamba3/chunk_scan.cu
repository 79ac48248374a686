// The chunk scan: the forward pass. docs/kernels/mamba3.md describes it.
#include "mamba3/job.cuh"

namespace jax_ssm::mamba3 {
namespace {

template <typename T>
struct ScanMemory {
  Tile<T> keys[Job<T>::kSlices], state[Job<T>::kSlices];
  Tile<T> inputs[2];  // of this chunk and the next, in turn
  Weights weights[2];
  Angles<float> whole[2][Job<T>::kSlices][4];
};

// Applies the decays and the inputs' weights to G = queries * transpose(keys).
template <typename T>
__device__ __forceinline__ WarpTile<T> scores_of(const Job<T>& job, const WarpTile<float>& g, const Weights& weights) {
  WarpTile<T> scores;
  const float highs[2] = {weights.high[lane_row(0)], weights.high[lane_row(1)]};
  const float lows[2] = {weights.low[lane_row(0)], weights.low[lane_row(1)]};
  const float now[2] = {weights.now[lane_row(0)], weights.now[lane_row(1)]};
  for_each_pair([&](int j, int i) {
    const int earlier = job.token_row(i) - fragment_column(0), seen = earlier + job.extents.rank;
    const float2 high = weights_at(weights.high, j), low = weights_at(weights.low, j);
    const float2 later = weights_at(weights.later, j);
    const auto score = [&](int column, float float2::* e) {
      float past = ptx::exp2((highs[i] - high.*e) + (lows[i] - low.*e)) * later.*e;
      ptx::pin(past);  // or each element's steps would stand under its own predicate, one after another
      const float weight = column < earlier ? past : now[i];
      return column < seen ? g.pair(j, i).*e * weight : 0.f;
    };
    scores.pair(j, i) = pack<T>({score(8 * j, &float2::x), score(8 * j + 1, &float2::y)});
  });
  return scores;
}

// Decays the state, and starts to add the chunk's inputs to it.
template <typename Mma, typename T, int kSlices>
__device__ __forceinline__ void start_update(WarpTile<float> (&state)[kSlices], const ScanMemory<T>& memory,
                                             int stage) {
  const Weights& weights = memory.weights[stage];
  WarpTile<T> weighted = weighted_transpose(memory.inputs[stage], [&](int j) {
    const float2 later = weights_at(weights.later, j), to_end = weights_at(weights.to_end, j);
    return float2{later.x * to_end.x, later.y * to_end.y};
  });
  each_element(state, [kept = weights.from_start[kRows - 1]](float& value) { value *= kept; });
  Mma::begin(state, weighted);
#pragma unroll
  for (int s = 0; s < kSlices; ++s) Mma::template multiply<kTransposed>(state[s], weighted, memory.keys[s], true);
  Mma::commit();
}

template <typename T, int kSlices>
__device__ __forceinline__ void store_checkpoint(Tile<T>* target, const Tile<T> (&state)[kSlices]) {
#pragma unroll
  for (int i = 0; i < sizeof(state) / sizeof(uint4); i += kWarpgroup)
    __stcs(reinterpret_cast<uint4*>(target) + i + threadIdx.x, reinterpret_cast<const uint4*>(state)[i + threadIdx.x]);
}

template <typename T, typename Mma>
__device__ __forceinline__ void scan_chunks(const Job<T>& job, WarpTile<float> (&state)[Job<T>::kSlices]) {
  constexpr int kSlices = Job<T>::kSlices;
  ScanMemory<T>& memory = *reinterpret_cast<ScanMemory<T>*>(shared_memory());
  const auto fetch = [&](const LaneRows& rows, int stage) {
    job.fetch(memory.inputs[stage], job.params.inputs, rows);
    job.fetch_weights(memory.weights[stage], rows);
    job.fetch_whole_angles(memory.whole[stage], rows);
    ptx::commit_copies();
  };
  const float skip = job.skip();
  LaneRows rows = job.rows(0);
  RawFactors<T> raw[kSlices];
  fetch(rows, 0);
  job.load(raw, rows);

#pragma unroll 1
  for (int k = 0; k < job.chunks; ++k) {
    // Put the keys and the state in tiles, once all warps have finished with the last chunk's.
    const int stage = k % 2;
    const Weights& weights = memory.weights[stage];
    WarpTile<T> queries[kSlices];
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      store_warp_tile<kAsStored>(round_to<T>(state[s]), memory.state[s], warp_tile_row());
      job.finish(raw[s], s);
      store_warp_tile<kAsStored>(raw[s].factors[0], memory.keys[s], warp_tile_row());
      queries[s] = raw[s].factors[1];
    }
    ptx::wait_copies<0>();
    Mma::publish();
    __syncthreads();

    // Multiply the queries with both. The last chunk fetches itself again, which spares a branch.
    WarpTile<float> g, outputs;
    Mma::begin(queries);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      Mma::template multiply<kAsStored>(g, queries[s], memory.keys[s], s > 0);
      Mma::template multiply<kAsStored>(outputs, queries[s], memory.state[s], s > 0);
    }
    Mma::commit();
    const LaneRows next = job.rows(min(k + 1, job.chunks - 1));
    fetch(next, 1 - stage);
    job.prefetch_angles(next);
    if (job.params.checkpoints) store_checkpoint(job.checkpoint(rows), memory.state);
    start_update<Mma>(state, memory, stage);

    // Add what the chunk's own tokens give to the outputs.
    Mma::template wait<1>(g, outputs);
    WarpTile<T> scores = scores_of(job, g, weights);
    job.scale_and_skip(outputs, {weights.from_start[lane_row(0)], weights.from_start[lane_row(1)]}, skip,
                       load_warp_tile<kAsStored>(memory.inputs[stage], warp_tile_row()));
    Mma::begin(outputs, scores);
    Mma::template multiply<kTransposed>(outputs, scores, memory.inputs[stage], true);
    Mma::commit();
    job.load(raw, next);
    Mma::wait(outputs, state);
    if (job.params.outputs) job.store_outputs(outputs, rows);

    // The next chunk counts its angles from its own start.
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      if (!job.rotates(s)) continue;
      const Angles<float> whole = memory.whole[stage][s][lane_id() % 4];
      for_each_pair([&](int j, int i) { state[s].pair(j, i) = rotated_back(state[s].pair(j, i), whole[j]); });
    }
    rows = next;
  }
  ptx::wait_copies<0>();
}

// Grid: a block for each job. Two share a multiprocessor, and hide each other's latencies.
// Warps: one warpgroup, whose accumulators hold the state as a p x n matrix.
// Shared memory: ScanMemory.
template <typename T, typename Mma>
__global__ void __launch_bounds__(kWarpgroup, 2) mamba3_chunk_scan(const __grid_constant__ Params params) {
  if constexpr (Mma::kAvailable) {
    const Job<T> job(params);
    WarpTile<float> state[Job<T>::kSlices];
    job.load_state(state, false);
    if (job.chunks > 0) scan_chunks<T, Mma>(job, state);
    job.store_state(state, false);
  }
}

}  // namespace

void chunk_scan(const Params& params, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    const Grid grid = {count_jobs(params), kWarpgroup, sizeof(ScanMemory<T>)};
    if constexpr (sizeof(T) == 2) {
      if (device.hopper) return launch(mamba3_chunk_scan<T, Wgmma>, grid, device, params);
    }
    launch(mamba3_chunk_scan<T, MmaSync>, grid, device, params);
  });
}

}  // namespace jax_ssm::mamba3
