// The backward pass's main kernel, which visits the chunks from the last to the first. docs/kernels/mamba3.md
// describes it. Products between a chunk's rows are taken transposed: their rows write, and their columns read.
#include "mamba3/job.cuh"

namespace jax_ssm::mamba3 {
namespace {

template <typename T>
struct GradientMemory {
  static constexpr int kSlices = Job<T>::kSlices;
  Tile<T> factors[2][kSlices];               // keys and queries
  Tile<T> state[kSlices], d_state[kSlices];  // on entering the chunk, and before it rotates at the chunk's end
  Tile<T> inputs;                            // and once they are in registers, the gradient of G
  Tile<T> d_outputs;
  Weights weights;
};

// Given a pair and its gradient, these add the gradients of the logarithm of its size, and of its angle.
__device__ __forceinline__ void add_stretch(float& sum, float2 v, float2 d) {
  sum = fmaf(v.x, d.x, fmaf(v.y, d.y, sum));
}
__device__ __forceinline__ void add_turn(float& sum, float2 v, float2 d) { sum = fmaf(v.x, d.y, fmaf(-v.y, d.x, sum)); }

// One chunk's steps, in the order of their calls.
template <typename T, typename Mma>
class ChunkGradients {
 public:
  static constexpr int kSlices = Job<T>::kSlices;
  using State = WarpTile<float>[kSlices];

  __device__ __forceinline__ ChunkGradients(const Job<T>& job, const LaneRows& rows) : job(job), rows(rows) {}

  // Fills the tiles.
  __device__ __forceinline__ void load(State& d_state) {
    RawFactors<T> raw[kSlices];
    Angles<float> whole[kSlices];
#pragma unroll
    for (int s = 0; s < kSlices; ++s)
      whole[s] = job.rotates(s) ? job.angles(rows, s)->whole[lane_id() % 4] : Angles<float>{};
    job.load(raw, rows);
    __syncthreads();
    job.fetch(memory.inputs, params.inputs, rows);
    job.fetch(memory.d_outputs, params.d_outputs, rows);
    job.fetch_weights(memory.weights, rows);
    const uint4* checkpoint = reinterpret_cast<const uint4*>(job.checkpoint(rows)) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < sizeof(memory.state) / sizeof(uint4); i += kWarpgroup)
      ptx::copy_async(reinterpret_cast<uint4*>(memory.state) + threadIdx.x + i, checkpoint + i);
    ptx::commit_copies();

#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      if (job.rotates(s))
        for_each_pair([&](int j, int i) { d_state[s].pair(j, i) = rotated(d_state[s].pair(j, i), whole[s][j]); });
      store_warp_tile<kAsStored>(round_to<T>(d_state[s]), memory.d_state[s], warp_tile_row());
      job.finish(raw[s], s);
#pragma unroll
      for (int side = 0; side < 2; ++side)
        store_warp_tile<kAsStored>(raw[s].factors[side], memory.factors[side][s], warp_tile_row());
    }
    ptx::wait_copies<0>();
    Mma::publish();
    __syncthreads();
  }

  // Takes the state's gradient to the chunk's start, stores d_x, and leaves the gradient of G in a tile.
  __device__ __forceinline__ void through_inputs(State& d_state) {
    WarpTile<float> g, d_scores, d_inputs;
    inputs = load_warp_tile<kAsStored>(memory.inputs, warp_tile_row());
    Mma::begin(inputs);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) Mma::template multiply<kAsStored>(g, keys(s), queries(s), s > 0);
    Mma::template multiply<kAsStored>(d_scores, inputs, memory.d_outputs, false);
    Mma::commit();

    decay(d_state);
    WarpTile<T> weighted =
        weighted_transpose(memory.d_outputs, [&](int j) { return weights_at(weights.from_start, j); });
    Mma::begin(d_state, weighted);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      Mma::template multiply<kTransposed>(d_state[s], weighted, queries(s), true);
      Mma::template multiply<kAsStored>(d_inputs, keys(s), memory.d_state[s], s > 0);
    }
    Mma::commit();

    Mma::template wait<1>(g, d_scores);
    WarpTile<T> scores = through_scores(g, d_scores);
    Mma::wait(d_state, d_inputs);
    const WarpTile<T> d_outputs = load_warp_tile<kAsStored>(memory.d_outputs, warp_tile_row());
    job.scale_and_skip(d_inputs, {stored(0), stored(1)}, job.skip(), d_outputs);
    Mma::begin(d_inputs, scores);
    Mma::template multiply<kTransposed>(d_inputs, scores, memory.d_outputs, true);
    Mma::commit();
    float d_skip[2] = {};
    for_each_pair(
        [&](int j, int i) { add_stretch(d_skip[i], unpack<T>(inputs.pair(j, i)), unpack<T>(d_outputs.pair(j, i))); });
    const float of_warp = warp_sum(d_skip[0] + d_skip[1]);
    if (lane_id() == 0) slopes().skip[threadIdx.x / 32] = of_warp;
    Mma::wait(d_inputs);
    job.store_outputs(d_inputs, rows);
    __syncthreads();
  }

  // Stores the gradients of one slice of B and C, and of its angles. Slices come in order.
  __device__ __forceinline__ void through_factors(int s) {
    const bool rotates = job.rotates(s);
    WarpTile<float> d[2];
    Mma::begin(inputs);
    Mma::template multiply<kTransposed>(d[0], inputs, memory.d_state[s], false);
    Mma::template multiply<kTransposed>(d[1], memory.d_outputs, memory.state[s], false);
    Mma::commit();
    const WarpTile<T> own_keys = load_warp_tile<kAsStored>(keys(s), warp_tile_row());
    Mma::wait(d);

    // What passes through the two states.
    const float scales[2][2] = {{stored(0), stored(1)},
                                {weights.from_start[lane_row(0)], weights.from_start[lane_row(1)]}};
    for_each_pair([&](int j, int i) {
      add_stretch(leaving[i], unpack<T>(own_keys.pair(j, i)), d[0].pair(j, i));
#pragma unroll
      for (int side = 0; side < 2; ++side)
        d[side].pair(j, i).x *= scales[side][i], d[side].pair(j, i).y *= scales[side][i];
    });
    if (rotates) {
      float turns[8] = {};
      for_each_pair([&](int j, int i) { add_turn(turns[j], unpack<T>(own_keys.pair(j, i)), d[0].pair(j, i)); });
      const float sum = column_sum(turns) + (s == 0 ? state_turns[0] : state_turns[kSlices - 1]);
      angle_slopes(s).end[threadIdx.x / 32][first_position() + lane_id() / 4] = -sum;
    }

    // What passes through G.
    WarpTile<T> d_g[2] = {load_warp_tile<kAsStored>(memory.inputs, warp_tile_row()),
                          load_warp_tile<kTransposed>(memory.inputs, warp_tile_row())};
    Mma::begin(d, d_g);
    Mma::template multiply<kTransposed>(d[0], d_g[0], queries(s), true);
    Mma::template multiply<kTransposed>(d[1], d_g[1], keys(s), true);
    Mma::commit();
    Angles<T> angles[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) angles[i] = job.row_angles(rows, s, i);
    Mma::wait(d);

    const WarpTile<T> own[2] = {load_warp_tile<kAsStored>(keys(s), warp_tile_row()),
                                load_warp_tile<kAsStored>(queries(s), warp_tile_row())};
    for_each_pair([&](int j, int i) {
#pragma unroll
      for (int side = 0; side < 2; ++side)
        add_stretch(sizes[side][i], unpack<T>(own[side].pair(j, i)), d[side].pair(j, i));
    });
    if (rotates) rotate_back(d, own, angles, angle_slopes(s));
    store_factors(d, s);
  }

  __device__ __forceinline__ void store_slopes() {
    float end = passed;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane_row(i);
      end += leaving[i] * stored(i);
      const float level = warp_sum(sizes[1][i] - sizes[0][i], 4), now = warp_sum(d_now[i], 4);
      const float later = warp_sum(d_later[i] + leaving[i] * weights.to_end[row], 4);
      if (lane_id() % 4 == 0) slopes().level[row] = level, slopes().now[row] = now, slopes().later[row] = later;
    }
    end = warp_sum(end);
    if (lane_id() == 0) slopes().end[threadIdx.x / 32] = end;
  }

 private:
  __device__ __forceinline__ const Tile<T>& keys(int s) const { return memory.factors[0][s]; }
  __device__ __forceinline__ const Tile<T>& queries(int s) const { return memory.factors[1][s]; }
  __device__ __forceinline__ Slopes& slopes() const { return params.slopes[job.piece(rows)]; }

  __device__ __forceinline__ AngleSlopes& angle_slopes(int s) const {
    return params.angle_slopes[(rows.record * extents.p_slices + job.p_slice) * extents.rotated_slices + job.slice(s)];
  }

  // The weight of a row's input in the state at the chunk's end.
  __device__ __forceinline__ float stored(int i) const {
    return weights.later[lane_row(i)] * weights.to_end[lane_row(i)];
  }

  // Decays the state's gradient, and multiplies it with the state that entered the chunk.
  __device__ __forceinline__ void decay(State& d_state) {
    each_element(d_state, [kept = weights.from_start[kRows - 1]](float& value) { value *= kept; });
    float sums[2] = {};
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      const WarpTile<T> state = load_warp_tile<kAsStored>(memory.state[s], warp_tile_row());
      for_each_pair([&](int j, int i) { add_stretch(sums[i], unpack<T>(state.pair(j, i)), d_state[s].pair(j, i)); });
      if (!job.rotates(s)) continue;
      float turns[8] = {};
      for_each_pair([&](int j, int i) { add_turn(turns[j], unpack<T>(state.pair(j, i)), d_state[s].pair(j, i)); });
      state_turns[s] = column_sum(turns);
    }
    passed = sums[0] + sums[1];
  }

  // Returns the scores, and puts the gradient of G where this warp's inputs were.
  __device__ __forceinline__ WarpTile<T> through_scores(const WarpTile<float>& g, const WarpTile<float>& d_scores) {
    WarpTile<T> scores, d_g;
    for_each_pair([&](int j, int i) {
      const int row = lane_row(i), unseen = job.token_row(i) - fragment_column(0), own = unseen + extents.rank;
      const float2 high = weights_at(weights.high, j), low = weights_at(weights.low, j);
      const float now = weights.now[row], later = weights.later[row];
      float2 score, d_product;
      const auto element = [&](int column, float float2::* e) {
        float any_decay = ptx::exp2((high.*e - weights.high[row]) + (low.*e - weights.low[row]));
        ptx::pin(any_decay);  // as in the scan's scores_of
        const float decay = column < unseen ? 0.f : any_decay, weight = column < own ? now : later;
        const float decayed = g.pair(j, i).*e * decay, d_score = d_scores.pair(j, i).*e;
        score.*e = decayed * weight, d_product.*e = d_score * (decay * weight);
        if (column < own) d_now[i] = fmaf(decayed, d_score, d_now[i]);
        if (column >= own) d_later[i] = fmaf(decayed, d_score, d_later[i]);
      };
      element(8 * j, &float2::x), element(8 * j + 1, &float2::y);
      scores.pair(j, i) = pack<T>(score), d_g.pair(j, i) = pack<T>(d_product);
    });
    __syncwarp();
    store_warp_tile<kAsStored>(d_g, memory.inputs, warp_tile_row());
    return scores;
  }

  // Stores the angles' gradients, and turns those of the keys and queries into those of B and C.
  __device__ __forceinline__ static void rotate_back(WarpTile<float> (&d)[2], const WarpTile<T> (&own)[2],
                                                     const Angles<T> (&angles)[2], AngleSlopes& slopes) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float turns[8] = {};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float2 by = angles[i][j];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          add_turn(turns[j], unpack<T>(own[side].pair(j, i)), d[side].pair(j, i));
          d[side].pair(j, i) = rotated_back(d[side].pair(j, i), by);
        }
      }
      store_whole(Vector<float, 8>::from(turns), slopes.rows[lane_row(i)] + first_position());
    }
  }

  __device__ __forceinline__ void store_factors(const WarpTile<float> (&d)[2], int s) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t head_slice = (int64_t{rows.tokens[i]} * extents.heads + job.head) * extents.p_slices + job.p_slice;
      const int64_t first = (head_slice * extents.rank + job.ranks[i]) * extents.n + job.feature(s, 0);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int side = k / 2, half = k % 2;
        float values[8];
        octet(d[side], half, i).to(values);
        T* target = static_cast<T*>(params.d_factors_by_head[side]) + first + 32 * half;
        if (rows.exist[i] && job.feature(s, half) < extents.n) store_whole(Vector<T, 8>::from(values), target);
      }
    }
  }

  const Job<T>& job;
  const LaneRows& rows;
  const Params& params = job.params;
  const Extents& extents = params.extents;
  GradientMemory<T>& memory = *reinterpret_cast<GradientMemory<T>*>(shared_memory());
  const Weights& weights = memory.weights;
  WarpTile<T> inputs;

  // This lane's terms of the Slopes. Arrays of two are by row.
  float d_now[2] = {}, d_later[2] = {};
  float sizes[2][2] = {};           // the keys times their gradients, and likewise the queries
  float leaving[2] = {};            // the gradient of stored()
  float passed = 0.f;               // what is left of the entering state, times its gradient
  float state_turns[kSlices] = {};  // the same for the angles, summed over the warp
};

// Grid: a block for each job. Two share a multiprocessor, and hide each other's latencies.
// Warps: one warpgroup, whose accumulators hold the state's gradient as a p x n matrix.
// Shared memory: GradientMemory.
template <typename T, typename Mma>
__global__ void __launch_bounds__(kWarpgroup, 2) mamba3_chunk_gradients(const __grid_constant__ Params params) {
  if constexpr (Mma::kAvailable) {
    constexpr int kSlices = Job<T>::kSlices, kLine = 128;
    const Job<T> job(params);
    WarpTile<float> d_state[kSlices];
    job.load_state(d_state, true);
#pragma unroll 1
    for (int k = job.chunks - 1; k >= 0; --k) {
      const LaneRows rows = job.rows(k);
      ChunkGradients<T, Mma> chunk(job, rows);
      chunk.load(d_state);
      if (k > 0) {
        const LaneRows next = job.rows(k - 1);
        job.prefetch(params.inputs, next), job.prefetch(params.d_outputs, next), job.prefetch_angles(next);
        ptx::prefetch(reinterpret_cast<const char*>(job.checkpoint(next)) + kLine * threadIdx.x);
        ptx::prefetch(reinterpret_cast<const char*>(params.weights + next.record) +
                      sizeof(Weights) / kWarpgroup * threadIdx.x);
      }
      chunk.through_inputs(d_state);
#pragma unroll 1
      for (int s = 0; s < kSlices; ++s) chunk.through_factors(s);
      chunk.store_slopes();
    }
    job.store_state(d_state, true);
  }
}

}  // namespace

void chunk_gradients(const Params& params, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    static_assert(sizeof(GradientMemory<T>) <= kPortableSharedBytes);
    const Grid grid = {count_jobs(params), kWarpgroup, sizeof(GradientMemory<T>)};
    if constexpr (sizeof(T) == 2) {
      if (device.hopper) return launch(mamba3_chunk_gradients<T, Wgmma>, grid, device, params);
    }
    launch(mamba3_chunk_gradients<T, MmaSync>, grid, device, params);
  });
}

}  // namespace jax_ssm::mamba3
