// The selective scan for a few tokens, as in decoding. The state is read once and written once.
#include <bit>

#include "common/index.h"
#include "common/launch.cuh"
#include "recurrent/step_size.cuh"
#include "scan/work.cuh"

namespace jax_ssm::scan {
namespace {

constexpr int kMambaState = 16;  // n in every published Mamba-1 model

constexpr int lane_bits_of(int state_size) { return std::bit_width(static_cast<unsigned>(state_size - 1) / 8); }

constexpr int kMambaLaneBits = lane_bits_of(kMambaState);

struct Params : StepParams {
  int lane_bits;  // a channel has 2^lane_bits lanes
  int blocks;     // how many blocks serve one sequence
  Divisor by_blocks;
};

// A thread's 8 of a channel's n elements, not yet converted, as vectors of kSize. Those past n are zero.
template <int kSize>
struct PackedElements {
  AnyVector<kSize> vectors[8 / kSize] = {};

  __device__ __forceinline__ void to(DType dtype, float (&values)[8]) const {
    unrolled<8 / kSize>([&](int i) { vectors[i].to(dtype, values + i * kSize); });
  }
};

// Tells the compiler what `step` has checked. Otherwise most instructions would only compute addresses.
template <typename T, Steps kSteps, bool kMamba>
__device__ __forceinline__ Params with_known_values(Params params) {
  Inputs& in = params.in;
  in.sequences = in.sequences.known<kSteps>();
  if constexpr (!kIsAny<T>) {
    for (Floats* array : {&in.x, &in.dt, &in.z, &in.B.values, &in.C.values, &params.y}) *array = known<T>(*array);
    for (Floats* array : {&in.A, &in.D, &in.dt_bias, &params.from, &params.to}) *array = known<float>(*array);
  }
  if constexpr (kMamba) {
    in.state_size = kMambaState, params.lane_bits = kMambaLaneBits;
    in.groups = in.B.groups = in.C.groups = 1;
  }
  return params;
}

// Grid: for each sequence, as many blocks as cover its channels.
// Warps: four, all alike. A thread holds 8 elements of one channel's state, and a channel's lanes add up S·C.
// Shared memory: none.
template <typename T, int kSize, Steps kSteps = Steps::kAny, bool kMamba = false>
__global__ void __launch_bounds__(kThreads) scan_step(const Params given) {
  const Params params = with_known_values<T, kSteps, kMamba>(given);
  const Inputs& in = params.in;
  const int lanes = 1 << params.lane_bits, lane = threadIdx.x & (lanes - 1), n = in.state_size;
  const int index = blockIdx.x / params.by_blocks, block = blockIdx.x - index * params.blocks;
  const int wanted = block * (kThreads >> params.lane_bits) + (threadIdx.x >> params.lane_bits);
  // Spare threads repeat the last channel and store nothing, since the shuffles need whole warps.
  const bool spare = wanted >= in.channels;
  const uint32_t channel = spare ? in.channels - 1 : wanted;
  const int group = in.groups > 1 ? channel / (in.channels / in.groups) : 0;
  const Sequence sequence = in.sequences.at(index);

  const auto column = [&](int i) { return (i * lanes + lane) * kSize; };
  const auto load = [&](const Floats& array, int64_t run) {
    PackedElements<kSize> packed;
    unrolled<8 / kSize>([&](int i) {
      if (column(i) < n) packed.vectors[i] = AnyVector<kSize>::load(array, run * n + column(i));
    });
    return packed;
  };
  const auto load_weights = [&](const Weights& weights, int64_t token) {
    return load(weights.values,
                weights.constant() ? channel : token * weights.groups + (weights.groups > 1 ? group : 0));
  };
  const auto load_one = [](const Floats& array, int64_t i) {
    return array ? AnyVector<1>::load(array, i) : AnyVector<1>{};
  };
  const auto value_of = [](AnyVector<1> bits, const Floats& array) {
    float value;
    bits.to(array.dtype, &value);
    return value;
  };

  float state[8];
  const auto store_state = [&](int row) {
    if (row < 0 || spare) return;
    const int64_t run = flat(row, in.channels, channel);
    unrolled<8 / kSize>([&](int i) {
      if (column(i) < n) AnyVector<kSize>::store(params.to, run * n + column(i), state + i * kSize);
    });
  };

  // Nothing is converted until the first token's loads are in flight too, so one token waits for memory once.
  PackedElements<kSize> start;
  if (sequence.read >= 0) start = load(params.from, flat(sequence.read, in.channels, channel));
  const PackedElements<kSize> A_bits = load(in.A, channel);
  const AnyVector<1> D = load_one(in.D, channel), dt_bias = load_one(in.dt_bias, channel);
  const auto begin = [&] {
    start.to(params.from.dtype, state);
    if (sequence.read == kMissingRow) unrolled<8>([&](int i) { state[i] = sequence.blank(); });
  };
  if (sequence.length == 0) begin();

#pragma unroll 1
  for (int position = 0; position < (kIsAny<T> ? sequence.length : min(sequence.length, 1)); ++position) {
    const int token = sequence.token(position);
    const int64_t at = flat(token, in.channels, channel);
    const AnyVector<1> x_bits = AnyVector<1>::load(in.x, at), dt = AnyVector<1>::load(in.dt, at),
                       z = load_one(in.z, at);
    const PackedElements<kSize> B_bits = load_weights(in.B, token), C_bits = load_weights(in.C, token);
    if (position == 0) begin();
    if (sequence.fresh(position)) unrolled<8>([&](int i) { state[i] = 0.f; });

    float A[8], B[8], C[8], sum = 0.f;
    A_bits.to(in.A.dtype, A);
    B_bits.to(in.B.values.dtype, B);
    C_bits.to(in.C.values.dtype, C);
    const float x = value_of(x_bits, in.x);
    const float delta = step_size(in.step_size, value_of(dt, in.dt) + value_of(dt_bias, in.dt_bias));
    unrolled<8>([&](int i) {
      state[i] = fmaf(ptx::exp2(kLog2E * delta * A[i]), state[i], delta * x * B[i]);
      sum = fmaf(state[i], C[i], sum);
    });
    float y = fmaf(value_of(D, in.D), x, warp_sum(sum, lanes));
    if (in.z) y *= silu(value_of(z, in.z));
    if (params.y && lane == 0 && !spare) params.y.store(at, y);
    store_state(in.sequences.write_after(token));
  }
  store_state(sequence.write);
}

}  // namespace

void step(const StepParams& params, const Device& device) {
  const Inputs& in = params.in;
  const int lane_bits = lane_bits_of(in.state_size);
  const int blocks = ceil_div(in.channels, kThreads >> lane_bits);
  const bool aligned =
      in.state_size % 4 == 0 && start_aligned(4, in.A, in.B.values, in.C.values, params.from, params.to);
  const bool usual = aligned && in.sequences.steps() != Steps::kAny &&
                     all_are(in.x.dtype, in.dt, in.z, in.B.values, in.C.values) &&
                     all_are(DType::kFloat32, in.A, in.D, in.dt_bias, params.from, params.to);
  const bool mamba = in.state_size == kMambaState && in.B.groups == 1 && in.C.groups == 1;
  auto kernel = aligned ? scan_step<Any, 4> : scan_step<Any, 1>;
  if (usual) {
    dispatch(in.x.dtype, [&]<typename T>(T) {
      kernel = mamba ? scan_step<T, 4, Steps::kOne, true> : scan_step<T, 4, Steps::kOne>;
      if (mamba && in.sequences.steps() == Steps::kPlain) kernel = scan_step<T, 4, Steps::kPlain, true>;
    });
  }
  launch(kernel, {int64_t{in.sequences.count()} * blocks, kThreads}, device, Params{params, lane_bits, blocks, blocks});
}

}  // namespace jax_ssm::scan
