// Turns each token's decay, weights and frequencies into its chunk's Weights and angles, and their gradients back.
#include "common/index.h"
#include "common/ptx/prefetch.cuh"
#include "mamba3/chunk.cuh"

namespace jax_ssm::mamba3 {
namespace {

constexpr float kForgetAll = -4096.f;  // the log-decay of a reset, in base 2
constexpr float kUnderflow = -126.f;
constexpr int kPadded = kPairs + 4;  // floats in a table's row, so that lanes can read down it without bank conflicts

__host__ __device__ int head_blocks(const Extents& extents) { return ceil_div(extents.heads, kWarps); }

// A block's chunk, by row, and the head of each warp. The whole block constructs it.
struct ChunkRows {
  struct Shared {
    int tokens[kRows];  // -1 in a row that holds none
    bool leads[kRows];  // whether it is its token's first row, which has the decay and the rotation
    uint32_t fresh[2];  // a bit for each: whether the state is cleared before it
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
      const uint32_t bits = __ballot_sync(~0u, rows.leads[row] && sequence.fresh(position));
      if (lane_id() == 0) rows.fresh[warp] = bits;
    }
    __syncthreads();
    fresh = uint64_t{rows.fresh[1]} << 32 | rows.fresh[0];
  }

  __device__ __forceinline__ bool is_fresh(int row) const { return fresh >> row & 1; }

  const int warp = threadIdx.x / 32;
  bool unused, exists;  // the second of the head
  int head_block, head;
  uint64_t fresh;
  int64_t record;  // the index in arrays that start [chunk, h]
};

// Fills a block's table of one slice's frequencies. They are zero but in rows that lead.
template <int kStride>
__device__ __forceinline__ void load_frequencies(float (&table)[kRows][kStride], const Params& params,
                                                 const ChunkRows::Shared& rows, int slice) {
  const int pair = slice * kPairs + pair_at(lane_id()), angles = params.extents.angles;
  float values[kRows / kWarps];
#pragma unroll
  for (int i = 0; i < kRows / kWarps; ++i) {
    const int row = i * kWarps + threadIdx.x / 32;
    const float value = params.frequency[flat(max(rows.tokens[row], 0), angles, min(pair, angles - 1))];
    values[i] = rows.leads[row] && pair < angles ? value : 0.f;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows / kWarps; ++i) table[i * kWarps + threadIdx.x / 32][lane_id()] = values[i];
  __syncthreads();
}

// Grid: a block for each chunk and four heads.
// Warps: one for each head. For the Weights a lane has two rows. For the angles it has a pair, and goes down the rows.
// Shared memory: the rows' tokens, step sizes and frequencies.
//
// Only the size of `T` matters.
template <typename T>
__global__ void __launch_bounds__(32 * kWarps) mamba3_weights(const __grid_constant__ Params params) {
  __shared__ ChunkRows::Shared rows;
  __shared__ float frequencies[kRows][kPairs];
  __shared__ __align__(16) float steps[kWarps][kRows];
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
    levels[e] = level += !rows.leads[row] ? 0.f : chunk.is_fresh(row) || bits < kForgetAll ? kForgetAll : bits;
  }

  float poison = 0.f;  // NaN if an angle is not finite, which fixed point cannot say
  for (int slice = 0; slice < params.extents.rotated_slices; ++slice) {
    load_frequencies(frequencies, params, rows, slice);
    if (!chunk.exists) continue;
    auto& own = static_cast<ChunkAngles<T>*>(params.angles)[chunk.record * params.extents.rotated_slices + slice];
    Angle<T>* angles = reinterpret_cast<Angle<T>*>(own.rows) + lane_id();
    constexpr int kDropped = 32 - 8 * sizeof(T);
    constexpr uint32_t kHalf = (1u << kDropped) / 2;
    uint32_t sum = kHalf;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float turns = steps[chunk.warp][row] * frequencies[row][lane_id()];
      poison = fmaf(turns, 0.f, poison);
      sum = chunk.is_fresh(row) ? kHalf : sum + __float2int_rn((turns - rintf(turns)) * 0x1p32f);
      angles[row * kPairs] = static_cast<Angle<T>>(sum >> kDropped);
    }
    reinterpret_cast<uint32_t*>(own.whole)[lane_id()] = sum - kHalf;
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

// The gradients of the log-decays in rows 2 * lane and the next, from those of their running sums. Each is the sum over
// the rest of its segment, and over `end` if that segment reaches the chunk's end.
__device__ __forceinline__ float2 sums_from_end(const ChunkRows& chunk, float2 levels, float end) {
  const int lane = lane_id();
  const uint64_t fresh = chunk.fresh >> 2 * lane;
  if (lane == 31) levels.y += end;
  float sum = fresh & 1 ? 0.f : levels.x + (fresh & 2 ? 0.f : levels.y);
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const float after = __shfl_down_sync(~0u, sum, step);
    if (lane + step < 32 && (fresh & ((uint64_t{1} << 2 * step) - 1)) == 0) sum += after;
  }
  const float after = __shfl_down_sync(~0u, sum, 1);
  return {sum, fresh & 2 ? 0.f : levels.y + (lane < 31 ? after : 0.f)};
}

// Grid: a block for each chunk and four heads.
// Warps: one for each head. For the Slopes a lane has two rows. For the angles it has a pair, and sums up the rows into
//   a table. The warp then sums along the table's rows for dt, and the block over its heads for the frequencies.
// Shared memory: those tables, and the rows' tokens, step sizes and frequencies.
__global__ void __launch_bounds__(32 * kWarps, 4) mamba3_weight_gradients(const __grid_constant__ Params params) {
  __shared__ ChunkRows::Shared rows;
  __shared__ __align__(16) float tables[kWarps][kRows][kPadded], frequencies[kRows][kPadded];
  __shared__ __align__(16) float steps[kRows][kWarps];
  const ChunkRows chunk(params, rows);
  const Extents& extents = params.extents;
  const int lane = lane_id(), pieces = extents.p_slices * extents.parts;
  if (chunk.unused) {
    if (chunk.exists && lane == 0) params.d_skip[chunk.record] = 0.f;
    return;
  }
  const AngleSlopes* angle_slopes = params.angle_slopes + chunk.record * extents.p_slices * extents.rotated_slices;
  if (lane == 0) ptx::prefetch_bulk(angle_slopes, sizeof(AngleSlopes));
  auto& table = tables[chunk.warp];
  const auto at = [&](int row) { return int64_t{rows.tokens[row]} * extents.heads + chunk.head; };

  // The decays, the inputs' weights and D.
  float log_decay[2], step[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int row = 2 * lane + e;
    log_decay[e] = rows.leads[row] ? params.log_decay[at(row)] : 0.f;
    step[e] = rows.leads[row] && chunk.exists ? params.dt[at(row)] : 0.f;
  }
  float end = 0.f, d_skip = 0.f, level[2] = {}, now[2] = {}, later[2] = {};
#pragma unroll 1
  for (int piece = 0; piece < pieces; ++piece) {
    const Slopes& slopes = params.slopes[chunk.record * pieces + piece];
    const float skip = slopes.skip[lane % kWarps];
    end += slopes.end[lane % kWarps], d_skip += piece % extents.parts == 0 ? skip : 0.f;
#pragma unroll
    for (int e = 0; e < 2; ++e)
      level[e] += slopes.level[2 * lane + e], now[e] += slopes.now[2 * lane + e],
          later[e] += slopes.later[2 * lane + e];
  }
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int row = 2 * lane + e;
    table[row][kPairs] = now[e], table[row][kPairs + 1] = later[e], steps[row][chunk.warp] = step[e];
  }
  d_skip = warp_sum(d_skip, kWarps);
  const float2 d_log_decay = sums_from_end(chunk, {level[0], level[1]}, warp_sum(end, kWarps));
  __syncwarp();
  if (chunk.exists && lane == 0) params.d_skip[chunk.record] = d_skip;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int row = 2 * lane + e;
    if (!chunk.exists || !rows.leads[row]) continue;
#pragma unroll 1
    for (int r = 1; r < extents.rank; ++r) now[e] += table[row + r][kPairs], later[e] += table[row + r][kPairs + 1];
    params.d_now[at(row)] = now[e], params.d_later[at(row)] = later[e];
    // Where the decay underflows, its true gradient is zero and the sum holds only rounding errors.
    params.d_log_decay[at(row)] = log_decay[e] * kLog2E < kUnderflow ? 0.f : e ? d_log_decay.y : d_log_decay.x;
  }

  // The angles.
  float d_dt[2] = {};
#pragma unroll 1
  for (int slice = 0; slice < extents.rotated_slices; ++slice) {
    load_frequencies(frequencies, params, rows, slice);
#pragma unroll 1
    for (int p_slice = 0; p_slice < extents.p_slices; ++p_slice) {
      const AngleSlopes& own = angle_slopes[p_slice * extents.rotated_slices + slice];
      float terms[kRows], sum = 0.f;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += __ldcs(&own.end[warp][lane]);
#pragma unroll
      for (int row = kRows - 1; row >= 0; --row) terms[row] = __ldcs(&own.rows[row][lane]);
#pragma unroll
      for (int row = kRows - 1; row >= 0; --row) terms[row] = sum = chunk.is_fresh(row) ? 0.f : sum + terms[row];
      if (p_slice > 0) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) terms[row] += table[row][lane];
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) table[row][lane] = terms[row];
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < 2 * kPairs; i += 4) {
      const int row = i / kPairs * 32 + lane;
      const float4 a = reinterpret_cast<const float4&>(table[row][i % kPairs]);
      const float4 b = reinterpret_cast<const float4&>(frequencies[row][i % kPairs]);
      d_dt[i / kPairs] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    }
    const int pair = slice * kPairs + pair_at(lane);
    float* d_frequency = params.d_frequency + int64_t{chunk.head_block} * extents.angles + pair;
    const uint32_t stride = head_blocks(extents) * extents.angles;
#pragma unroll
    for (int i = 0; i < kRows; i += kWarps) {
      const int row = i + chunk.warp;
      float sum = 0.f;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += tables[warp][row][lane] * steps[row][warp];
      if (rows.leads[row] && pair < extents.angles) d_frequency[flat(rows.tokens[row], stride, 0)] = sum;
    }
  }
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    if (chunk.exists && rows.leads[32 * e + lane]) params.d_dt[at(32 * e + lane)] = d_dt[e];
  }
}

Grid grid_of(const Params& params) { return {params.chunks() * head_blocks(params.extents), 32 * kWarps}; }

}  // namespace

void compute_weights(const Params& params, const Device& device) {
  const auto kernel = size_of(params.dtype) == 2 ? mamba3_weights<float16> : mamba3_weights<float>;
  launch(kernel, grid_of(params), device, params);
}

void compute_weight_gradients(const Params& params, const Device& device) {
  launch(mamba3_weight_gradients, grid_of(params), device, params);
}

}  // namespace jax_ssm::mamba3
