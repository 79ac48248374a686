// Turns dt and A into each chunk's Decays, and their gradients back into those of dt, dt_bias and A.
#include "common/launch.cuh"
#include "recurrent/step_size.cuh"
#include "ssd/chunk.cuh"

namespace jax_ssm::ssd {
namespace {

constexpr int kLanes = 8, kPerLane = kChunk / kLanes, kThreads = 128;
constexpr float kForgetAll = -4096.f;  // the log-decay of a reset. No growth within float32's range undoes it
constexpr float kUnderflow = -126.f;

// How many Decays there are. Each takes 768 bytes of device memory, so the count fits 32 bits.
__host__ __device__ uint32_t count_of(const DecayParams& params) {
  return uint32_t(params.sequences.rows) * params.sequences.chunks_per_row(kChunk) * params.heads;
}

// The inputs at one lane's eight positions of a chunk and a head. `T` is the type of dt.
template <typename T>
struct LanePositions {
  bool exists;
  uint32_t index;  // in [chunk, h]
  int head, place;
  int to_partner;        // from `index` to that of the other chunk in a span of two, or 0 if there is none
  int tokens[kPerLane];  // -1 past the end
  uint32_t fresh = 0;    // a bit for each
  float biased[kPerLane], rates[kPerLane];

  __device__ __forceinline__ explicit LanePositions(const DecayParams& params) {
    index = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
    exists = index < count_of(params);
    if (!exists) index = 0;
    head = index % params.heads;
    place = threadIdx.x % kLanes * kPerLane;

    const Chunk chunk = Chunk::numbered(params.sequences, index / params.heads);
    chunk.find_tokens(place, 1, tokens);
    to_partner = chunk.first & kChunk ? -params.heads : chunk.first + kChunk < chunk.sequence.length ? params.heads : 0;
    if (chunk.sequence.order) {
#pragma unroll
      for (int e = 0; e < kPerLane; ++e)
        fresh |= (tokens[e] >= 0 && chunk.sequence.fresh(chunk.first + place + e)) << e;
    }
    const float bias = params.bias ? params.bias[head] : 0.f, rate = params.rate[head];
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      biased[e] = static_cast<float>(static_cast<const T*>(params.dt.data)[at(params, e)]) + bias;
      rates[e] = rate;
    }
    if (!params.rate_per_token) return;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) rates[e] = params.rate[at(params, e)];
  }

  // The index of position `e` in a [token, h] array.
  __device__ __forceinline__ int64_t at(const DecayParams& params, int e) const {
    return int64_t{max(tokens[e], 0)} * params.heads + head;
  }

  // In base 2.
  __device__ __forceinline__ float log_decay(int e, float delta) const {
    const float bits = delta * rates[e] * kLog2E;
    return tokens[e] < 0 ? 0.f : (fresh >> e & 1) || bits < kForgetAll ? kForgetAll : bits;
  }
};

// Grid: eight lanes for each chunk of each head.
// Warps: all alike. A lane sums its eight positions, and shuffles join the lanes' sums.
// Shared memory: none.
template <typename T>
__global__ void __launch_bounds__(kThreads) ssd_decays(const DecayParams params) {
  const LanePositions<T> own(params);
  float delta[kPerLane];
  double sums[kPerLane], sum = 0;  // in float32, small steps would vanish beside a large one
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    const float size = step_size(params.step_size, own.biased[e]);
    delta[e] = own.tokens[e] < 0 ? 0.f : size;
    sums[e] = sum += own.log_decay(e, delta[e]);
  }
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const double before = __shfl_up_sync(~0u, sum, step);
    if (own.place >= step * kPerLane) sum += before;
  }
  const double before = __shfl_up_sync(~0u, sum, 1);

  float high[kPerLane], low[kPerLane];
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    const double total = sums[e] + (own.place ? before : 0.);
    high[e] = total;
    low[e] = total - high[e];
  }
  if (!own.exists) return;
  Decays& decays = params.decays[own.index];
  Vector<float, kPerLane>::from(high).store(decays.high + own.place);
  Vector<float, kPerLane>::from(low).store(decays.low + own.place);
  Vector<float, kPerLane>::from(delta).store(decays.delta + own.place);
}

// Grid: eight lanes for each chunk of each head.
// Warps: all alike. A lane adds up the Slopes of its eight positions, and applies the chain rule to them.
// Shared memory: none.
template <typename T>
__global__ void __launch_bounds__(kThreads) ssd_decay_gradients(const DecayGradientParams params) {
  const DecayParams& in = params.in;
  const LanePositions<T> own(in);
  float d_log_decay[kPerLane] = {}, d_weight[kPerLane] = {};
  for (int part = 0; part < params.parts && own.tokens[0] >= 0; ++part) {
    const Slopes& slopes = params.slopes[int64_t{own.index} * params.parts + part];
    float log_decay[kPerLane], weight[kPerLane];
    Vector<float, kPerLane>::load(slopes.log_decay + own.place).to(log_decay);
    Vector<float, kPerLane>::load(slopes.delta + own.place).to(weight);
    const Slopes& partner = (&slopes)[int64_t{own.to_partner} * params.parts];
    const float through = own.to_partner ? partner.for_partner[0] : 0.f;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) d_log_decay[e] += log_decay[e] + through, d_weight[e] += weight[e];
  }

  float d_rate = 0.f, d_bias = 0.f;
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    if (own.tokens[e] < 0 || !own.exists) continue;
    const float delta = step_size(in.step_size, own.biased[e]);
    // Where the decay underflows, its true gradient is zero and the sum holds only rounding errors.
    const float slope = own.log_decay(e, delta) < kUnderflow ? 0.f : d_log_decay[e];
    const float through_decay = slope == 0.f ? 0.f : slope * own.rates[e];
    const float d_dt = (d_weight[e] + through_decay) * step_size_slope(in.step_size, own.biased[e]);
    static_cast<T*>(params.d_dt)[own.at(in, e)] = d_dt;
    if (in.rate_per_token) params.d_rate[own.at(in, e)] = slope * delta;
    d_rate += slope * delta;
    d_bias += d_dt;
  }
  d_rate = warp_sum(d_rate, kLanes);
  d_bias = warp_sum(d_bias, kLanes);
  if (own.place > 0 || !own.exists) return;
  if (!in.rate_per_token) params.d_rate[own.index] = d_rate;
  params.d_bias[own.index] = d_bias;
}

Grid grid_of(const DecayParams& params) { return {ceil_div(count_of(params), kThreads / kLanes), kThreads}; }

}  // namespace

void compute_decays(const DecayParams& params, const Device& device) {
  dispatch(params.dt.dtype, [&]<typename T>(T) { launch(ssd_decays<T>, grid_of(params), device, params); });
}

void compute_decay_gradients(const DecayGradientParams& params, const Device& device) {
  dispatch(params.in.dt.dtype,
           [&]<typename T>(T) { launch(ssd_decay_gradients<T>, grid_of(params.in), device, params); });
}

}  // namespace jax_ssm::ssd
