// Turns each token's decay, weights and frequencies into its chunk's Weights and angles, and their gradients back.
#include "mamba3/chunk.cuh"

namespace jax_ssm::mamba3 {
namespace {

constexpr float kForgetAll = -4096.f;  // the log-decay of a reset, in base 2
constexpr float kUnderflow = -126.f;

__host__ __device__ int head_blocks(const Extents& extents) { return ceil_div(extents.heads, kWarps); }

// A block's chunk, by row, and the head of each warp. The whole block constructs it.
struct ChunkRows {
  struct Shared {
    int tokens[kRows];  // -1 in a row that holds none
    bool leads[kRows];  // whether it is its token's first row, which has the decay and the rotation
    bool fresh[kRows];  // whether the state is cleared before it
  };

  __device__ __forceinline__ ChunkRows(const Params& params, Shared& rows) {
    const Extents& extents = params.extents;
    const int number = blockIdx.x / head_blocks(extents), index = params.sequences.owner(number, extents.places);
    const int within = number - params.sequences.first_chunk(index, extents.places);
    const Sequence sequence = params.sequences.at(index);
    unused = within < 0 || within * extents.places >= sequence.length;
    head_block = blockIdx.x % head_blocks(extents);
    exists = head_block * kWarps + warp < extents.heads;
    head = min(head_block * kWarps + warp, extents.heads - 1);
    record = int64_t{number} * extents.heads + head;
    if (const int row = threadIdx.x; row < kRows) {
      const int place = row / extents.rank, position = within * extents.places + place;
      const bool real = !unused && place < extents.places && position < sequence.length;
      rows.tokens[row] = real ? sequence.token(position) : -1;
      rows.leads[row] = real && row == place * extents.rank;
      rows.fresh[row] = rows.leads[row] && sequence.fresh(position);
    }
    __syncthreads();
  }

  const int warp = threadIdx.x / 32;
  bool unused, exists;  // the second of the head
  int head_block, head;
  int64_t record;  // the index in arrays that start [chunk, h]
};

// Fills a block's table of one slice's frequencies. They are zero but in rows that lead.
template <int kStride>
__device__ __forceinline__ void load_frequencies(float (&table)[kRows][kStride], const Params& params,
                                                 const ChunkRows::Shared& rows, int slice) {
  const int pair = slice * kPairs + pair_at(lane_id());
  float values[kRows / kWarps];
#pragma unroll
  for (int i = 0; i < kRows / kWarps; ++i) {
    const int row = i * kWarps + threadIdx.x / 32;
    const bool present = rows.leads[row] && pair < params.extents.angles;
    values[i] = present ? params.frequency[int64_t{rows.tokens[row]} * params.extents.angles + pair] : 0.f;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows / kWarps; ++i) table[i * kWarps + threadIdx.x / 32][lane_id()] = values[i];
  __syncthreads();
}

// Grid: a block for each chunk and four heads.
// Warps: one for each head. For the Weights a lane has two rows. For the angles it has a pair, and goes down the rows.
// Shared memory: the rows' tokens, step sizes and frequencies.
template <typename Fraction>
__global__ void __launch_bounds__(32 * kWarps) mamba3_weights(const __grid_constant__ Params params) {
  __shared__ ChunkRows::Shared rows;
  __shared__ float frequencies[kRows][kPairs], steps[kWarps][kRows];
  const ChunkRows chunk(params, rows);
  if (chunk.unused) return;

  float now[2], later[2];
  double levels[2], level = 0;  // in float32, small steps would vanish beside a large one
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int row = 2 * lane_id() + e;
    const bool real = rows.tokens[row] >= 0;
    const int64_t at = int64_t{max(rows.tokens[row], 0)} * params.extents.heads + chunk.head;
    const float bits = real ? params.log_decay[at] * kLog2E : 0.f;
    now[e] = real ? params.now[at] : 0.f, later[e] = real ? params.later[at] : 0.f;
    steps[chunk.warp][row] = real ? params.dt[at] / kTurn : 0.f;
    levels[e] = level += !rows.leads[row] ? 0.f : rows.fresh[row] || bits < kForgetAll ? kForgetAll : bits;
  }

  float poison = 0.f;  // NaN if an angle is not finite, which fixed point cannot say
  for (int slice = 0; slice < params.extents.rotated_slices; ++slice) {
    load_frequencies(frequencies, params, rows, slice);
    if (!chunk.exists) continue;
    Fraction* angles = static_cast<Fraction*>(params.angles) +
                       (chunk.record * params.extents.rotated_slices + slice) * kRows * kPairs + lane_id();
    constexpr int kDropped = 32 - 8 * sizeof(Fraction);
    constexpr uint32_t kHalf = (1u << kDropped) / 2;
    uint32_t sum = kHalf;
#pragma unroll 16
    for (int row = 0; row < kRows; ++row) {
      const float turns = steps[chunk.warp][row] * frequencies[row][lane_id()];
      poison = fmaf(turns, 0.f, poison);
      sum = rows.fresh[row] ? kHalf : sum + __float2int_rn((turns - rintf(turns)) * 0x1p32f);
      angles[row * kPairs] = static_cast<Fraction>(sum >> kDropped);
    }
  }

  const double through = warp_prefix_sum(level), whole = __shfl_sync(~0u, through, 31);
  const double before = __shfl_up_sync(~0u, through, 1);
  poison = warp_sum(poison);
  if (!chunk.exists) return;
  Weights& weights = params.weights[chunk.record];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int row = 2 * lane_id() + e;
    const double sum = levels[e] + (lane_id() ? before : 0.);
    const float high = sum;
    weights.high[row] = high, weights.low[row] = sum - high;
    weights.from_start[row] = ptx::exp2(high) + poison, weights.to_end[row] = ptx::exp2(whole - sum);
    weights.now[row] = now[e], weights.later[row] = later[e];
  }
}

// Replaces each row's gradient of a running sum by that of its own term: the sum over the rest of its segment.
template <int kStride>
__device__ __forceinline__ void sum_from_end(float (&table)[kRows][kStride], int column, float end,
                                             const ChunkRows::Shared& rows) {
#pragma unroll 16
  for (int row = kRows - 1; row >= 0; --row)
    table[row][column] = end = rows.fresh[row] ? 0.f : end + table[row][column];
}

// Grid: a block for each chunk and four heads.
// Warps: one for each head. It adds up the head's slopes in a table, sums them down its columns, and then along its
//   rows. The block sums the gradients of the frequencies over its heads.
// Shared memory: those tables, with a column for each pair and a last one for the decays.
__global__ void __launch_bounds__(32 * kWarps) mamba3_weight_gradients(const __grid_constant__ Params params) {
  __shared__ ChunkRows::Shared rows;
  __shared__ float tables[kWarps][kRows][kPairs + 1], frequencies[kRows][kPairs + 1], steps[kWarps][kRows];
  const ChunkRows chunk(params, rows);
  const Extents& extents = params.extents;
  const int lane = lane_id(), pieces = extents.p_slices * extents.parts;
  if (chunk.unused) {
    if (chunk.exists && lane == 0) params.d_skip[chunk.record] = 0.f;
    return;
  }
  auto& table = tables[chunk.warp];
  const auto at = [&](int row) { return int64_t{rows.tokens[row]} * extents.heads + chunk.head; };

  // The decays, the inputs' weights and D.
  const Slopes* slopes = params.slopes + chunk.record * pieces;
  float end = 0.f, d_skip = 0.f, level[2] = {}, d_now[2] = {}, d_later[2] = {}, d_dt[2] = {};
  for (int piece = 0; piece < pieces; ++piece) {
    end += slopes[piece].end[lane % kWarps];
    if (piece % extents.parts == 0) d_skip += slopes[piece].skip[lane % kWarps];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int row = 32 * e + lane;
      level[e] += slopes[piece].level[row];
      for (int r = 0; r < extents.rank && rows.leads[row]; ++r)
        d_now[e] += slopes[piece].now[row + r], d_later[e] += slopes[piece].later[row + r];
    }
  }
  float log_decay[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int row = 32 * e + lane;
    table[row][kPairs] = level[e];
    log_decay[e] = rows.leads[row] ? params.log_decay[at(row)] : 0.f;
    steps[chunk.warp][row] = rows.leads[row] ? params.dt[at(row)] : 0.f;
  }
  end = warp_sum(end, kWarps), d_skip = warp_sum(d_skip, kWarps);
  __syncwarp();
  if (lane == 0) sum_from_end(table, kPairs, end, rows);

  // The angles.
  const int heads = min(kWarps, extents.heads - chunk.head_block * kWarps);
  for (int slice = 0; slice < extents.rotated_slices; ++slice) {
    load_frequencies(frequencies, params, rows, slice);
    float whole = 0.f, sums[kRows] = {};
    for (int p_slice = 0; p_slice < extents.p_slices; ++p_slice) {
      const AngleSlopes& own =
          params.angle_slopes[(chunk.record * extents.p_slices + p_slice) * extents.rotated_slices + slice];
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[row] += own.rows[row][lane];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) whole += own.end[warp][lane];
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) table[row][lane] = sums[row];
    sum_from_end(table, lane, whole, rows);
    __syncthreads();

#pragma unroll 8
    for (int position = 0; position < kPairs; ++position) {
#pragma unroll
      for (int e = 0; e < 2; ++e) d_dt[e] += table[32 * e + lane][position] * frequencies[32 * e + lane][position];
    }
    const int pair = slice * kPairs + pair_at(lane);
#pragma unroll 4
    for (int row = chunk.warp; row < kRows; row += kWarps) {
      if (!rows.leads[row] || pair >= extents.angles) continue;
      float sum = 0.f;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += warp < heads ? tables[warp][row][lane] * steps[warp][row] : 0.f;
      const int64_t first = int64_t{rows.tokens[row]} * head_blocks(extents) + chunk.head_block;
      params.d_frequency[first * extents.angles + pair] = sum;
    }
  }

  if (!chunk.exists) return;
  if (lane == 0) params.d_skip[chunk.record] = d_skip;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int row = 32 * e + lane;
    if (!rows.leads[row]) continue;
    // Where the decay underflows, its true gradient is zero and the sum holds only rounding errors.
    params.d_log_decay[at(row)] = log_decay[e] * kLog2E < kUnderflow ? 0.f : table[row][kPairs];
    params.d_dt[at(row)] = d_dt[e], params.d_now[at(row)] = d_now[e], params.d_later[at(row)] = d_later[e];
  }
}

Grid grid_of(const Params& params) { return {params.chunks() * head_blocks(params.extents), 32 * kWarps}; }

}  // namespace

void compute_weights(const Params& params, const Device& device) {
  const auto kernel = size_of(params.dtype) == 2 ? mamba3_weights<Angle<float16>> : mamba3_weights<Angle<float>>;
  launch(kernel, grid_of(params), device, params);
}

void compute_weight_gradients(const Params& params, const Device& device) {
  launch(mamba3_weight_gradients, grid_of(params), device, params);
}

}  // namespace jax_ssm::mamba3
