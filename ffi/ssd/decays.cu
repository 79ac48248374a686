// From dt and A to each chunk's decays, and back. Eight lanes take a chunk of one head.
#include "common/any_vector.cuh"
#include "common/launch.cuh"
#include "common/step_size.cuh"
#include "ssd/chunk.cuh"

namespace jax_ssm::ssd {
namespace {

constexpr int kLanes = 8, kPerLane = kChunk / kLanes, kThreads = 128;
constexpr float kForgetAll = -4096.f;  // the log-decay of a reset. No growth within float32's range undoes it
constexpr float kUnderflow = -126.f;

// A lane's positions of its chunk and head.
struct Share {
  bool exists;
  int64_t index;  // in [chunk, h]
  int head, place;
  int tokens[kPerLane];  // -1 past the end
  bool fresh[kPerLane];
  float biased[kPerLane], rates[kPerLane];

  __device__ __forceinline__ explicit Share(const DecayParams& params) {
    const int64_t count = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(kChunk) * params.heads;
    const int64_t wanted = int64_t{blockIdx.x} * (kThreads / kLanes) + threadIdx.x / kLanes;
    exists = wanted < count;
    index = exists ? wanted : count - 1;
    head = index % params.heads;
    place = threadIdx.x % kLanes * kPerLane;

    const Chunk chunk = Chunk::numbered(params.sequences, index / params.heads);
    AnyVector<1> dt[kPerLane], rate[kPerLane];
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      tokens[e] = chunk.token(place + e);
      fresh[e] = tokens[e] >= 0 && chunk.sequence.fresh(chunk.first + place + e);
    }
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      const int64_t at = int64_t{max(tokens[e], 0)} * params.heads + head;
      dt[e] = AnyVector<1>::load(params.dt, at);
      rate[e] = AnyVector<1>::load(params.rate, params.rate_per_token ? at : head);
    }
    const float bias = params.bias ? params.bias[head] : 0.f;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      dt[e].to(params.dt.dtype, &biased[e]);
      rate[e].to(params.rate.dtype, &rates[e]);
      biased[e] += bias;
    }
  }

  // In bits.
  __device__ __forceinline__ float log_decay(int e, float delta) const {
    const float bits = delta * rates[e] * kLog2E;
    return tokens[e] < 0 ? 0.f : fresh[e] || bits < kForgetAll ? kForgetAll : bits;
  }
};

__global__ void __launch_bounds__(kThreads) decays_kernel(const DecayParams params) {
  const Share share(params);
  float delta[kPerLane];
  double sums[kPerLane], sum = 0;  // in float32, small steps would vanish beside a large one
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    delta[e] = share.tokens[e] < 0 ? 0.f : step_size(params.step_size, share.biased[e]);
    sums[e] = sum += share.log_decay(e, delta[e]);
  }
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const double before = __shfl_up_sync(~0u, sum, step);
    if (share.place >= step * kPerLane) sum += before;
  }
  const double before = __shfl_up_sync(~0u, sum, 1);

  float high[kPerLane], low[kPerLane];
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    const double total = sums[e] + (share.place ? before : 0.);
    high[e] = total;
    low[e] = total - high[e];
  }
  if (!share.exists) return;
  Decays& decays = params.decays[share.index];
  Vector<float, kPerLane>::from(high).store(decays.high + share.place);
  Vector<float, kPerLane>::from(low).store(decays.low + share.place);
  Vector<float, kPerLane>::from(delta).store(decays.delta + share.place);
}

__global__ void __launch_bounds__(kThreads) decay_gradients_kernel(const DecayGradientParams params) {
  const DecayParams& in = params.in;
  const Share share(in);
  float d_log_decay[kPerLane] = {}, d_weight[kPerLane] = {};
  for (int part = 0; part < params.parts && share.tokens[0] >= 0; ++part) {
    const Slopes& slopes = params.slopes[share.index * params.parts + part];
    float log_decay[kPerLane], weight[kPerLane];
    Vector<float, kPerLane>::load(slopes.log_decay + share.place).to(log_decay);
    Vector<float, kPerLane>::load(slopes.delta + share.place).to(weight);
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) d_log_decay[e] += log_decay[e], d_weight[e] += weight[e];
  }

  float d_rate = 0.f, d_bias = 0.f;
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    if (share.tokens[e] < 0 || !share.exists) continue;
    const float delta = step_size(in.step_size, share.biased[e]);
    // Where nothing survives the step, the sums that lead here hold only rounding errors.
    const float slope = share.log_decay(e, delta) < kUnderflow ? 0.f : d_log_decay[e];
    const float through_decay = slope == 0.f ? 0.f : slope * share.rates[e];
    const float d_dt = (d_weight[e] + through_decay) * step_size_slope(in.step_size, share.biased[e]);
    const int64_t at = int64_t{share.tokens[e]} * in.heads + share.head;
    params.d_dt.store(at, d_dt);
    if (in.rate_per_token) params.d_rate.store(at, slope * delta);
    d_rate += slope * delta;
    d_bias += d_dt;
  }
  d_rate = warp_sum(d_rate, kLanes);
  d_bias = warp_sum(d_bias, kLanes);
  if (share.place > 0 || !share.exists) return;
  if (!in.rate_per_token) params.d_rate.store(share.index, d_rate);
  params.d_bias[share.index] = d_bias;
}

Grid grid_of(const DecayParams& params) {
  const int64_t count = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(kChunk) * params.heads;
  return {ceil_div(count, kThreads / kLanes), kThreads};
}

}  // namespace

void compute_decays(const DecayParams& params, const Device& device) {
  launch(decays_kernel, grid_of(params), device, params);
}

void compute_decay_gradients(const DecayGradientParams& params, const Device& device) {
  launch(decay_gradients_kernel, grid_of(params.in), device, params);
}

}  // namespace jax_ssm::ssd
