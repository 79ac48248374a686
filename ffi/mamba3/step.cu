// All that Mamba-3 does between its projections, token by token. docs/kernels/mamba3.md describes it.
#include "common/launch.cuh"
#include "recurrent/matrix_state.cuh"

namespace jax_ssm::mamba3 {
namespace {

constexpr int kMaxThreads = 256, kAtOnce = 4;  // the second is how many features a lane loads before it uses one

struct StepParams : StateParams {
  int rank, angles;
  float min_rate, epsilon;
  Floats z;                 // [token, head, p]
  Floats factors[2];        // B and C: [token, rank, group, n]
  Floats dt, A, trapezoid;  // [token, head]
  Floats angle;             // [token, angles]
  Floats dt_bias, D;        // [head]
  Floats scales[2];         // [n]
  Floats biases[2];         // [head, rank, n]
  Floats mimo[3];           // of x, z and the output: [head, rank, p]; null at rank 1
  Floats previous;          // [m, head, p + rank * n], which is updated in place

  // Of an element of `previous`.
  __device__ __forceinline__ int64_t kept(int slot, int head, int i) const {
    return (int64_t{slot} * heads + head) * (p + rank * n) + i;
  }

  // Where the projections and the parameters have a feature of the state.
  __device__ __forceinline__ int source(int feature) const {
    return rank == 1 ? feature : feature / 2 + feature % 2 * (n / 2);
  }
};

// A block's shared memory. Its vectors are in the order of the state's features.
struct StepMemory {
  float *last, *before, *factors[2];  // [rank, n]: B after its norm; and with their biases the B before it, B and C
  float *own, *other;                 // [n]: the decay and the rotation, for StatePart::mix_pairs
  float* mimo;                        // [3, rank, p]

  static int bytes(const StepParams& params) {
    return sizeof(float) * (params.rank * (4 * params.n + 3 * params.p) + 2 * params.n);
  }

  __device__ __forceinline__ explicit StepMemory(const StepParams& params) {
    const int size = params.rank * params.n;
    last = reinterpret_cast<float*>(shared_memory());
    before = last + size, factors[0] = before + size, factors[1] = factors[0] + size;
    own = factors[1] + size, other = own + params.n, mimo = other + params.n;
  }
};

// Loads the last B and the ranks' weights.
__device__ __forceinline__ void load_head(const StepParams& params, const StepMemory& memory, const Sequence& sequence,
                                          int head) {
  const int features = params.rank * params.n, channels = params.rank * params.p;
#pragma unroll 2
  for (int i = threadIdx.x; i < max(features, channels); i += blockDim.x) {
    const bool reads = sequence.read >= 0 && i < features;
    const auto last = Element<>::load(params.previous, params.kept(sequence.read, head, params.p + i), reads);
    Element<> mimo[3];
#pragma unroll
    for (int k = 0; k < 3; ++k)
      mimo[k] = Element<>::load(params.mimo[k], flat(head, channels, i), params.mimo[k] && i < channels);
    if (i < features) memory.last[i] = reads ? last.value(params.previous) : sequence.blank();
#pragma unroll
    for (int k = 0; k < 3 && i < channels; ++k)
      memory.mimo[k * channels + i] = params.mimo[k] ? mimo[k].value(params.mimo[k]) : 1.f;
  }
}

// A warp normalises one rank of B or C and adds its bias. Until the sum of squares is known, `factor` holds the bias.
__device__ __forceinline__ void load_factor(const StepParams& params, const StepMemory& memory, int token, int head,
                                            int side, int r) {
  const Floats &raw = params.factors[side], &scale = params.scales[side], &bias = params.biases[side];
  const int64_t first =
      ((int64_t{token} * params.rank + r) * params.groups + head / params.by_heads_of_group) * params.n;
  const int lane = threadIdx.x % 32;
  float* factor = (side ? memory.factors[1] : memory.factors[0]) + r * params.n;
  float squares = 0.f, scaled[2 * kAtOnce] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (32 * kAtOnce * half >= params.n) break;
    Element<> values[kAtOnce], scales[kAtOnce], biases[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int feature = 32 * (kAtOnce * half + k) + lane, from = params.source(feature);
      values[k] = Element<>::load(raw, first + from, feature < params.n);
      scales[k] = Element<>::load(scale, from, feature < params.n);
      biases[k] = Element<>::load(bias, flat(head * params.rank + r, params.n, from), feature < params.n);
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int feature = 32 * (kAtOnce * half + k) + lane;
      const float value = values[k].value(raw);
      squares += value * value, scaled[kAtOnce * half + k] = value * scales[k].value(scale);
      if (feature < params.n) factor[feature] = biases[k].value(bias);
    }
  }
  const float inverse = rsqrtf(warp_sum(squares) / params.n + params.epsilon);
#pragma unroll
  for (int k = 0; k < 2 * kAtOnce; ++k) {
    const int feature = 32 * k + lane, i = r * params.n + feature;
    if (feature >= params.n) break;
    const float normalized = Element<>::rounded(params.x, scaled[k] * inverse);
    if (side == 0) memory.before[i] = memory.last[i] + factor[feature], memory.last[i] = normalized;
    factor[feature] += normalized;
  }
}

// The weights of the token before and of this one.
struct Trapezoid {
  float before, now;
};

// Fills the block's vectors for one token.
__device__ __forceinline__ Trapezoid load_token(const StepParams& params, const StepMemory& memory, int token,
                                                int head) {
  const int64_t at = flat(token, params.heads, head);
  const int last_first = blockDim.x - 1 - threadIdx.x;  // at rank 1, the last warps have no factor to load
  const auto dt = Element<>::load(params.dt, at), dt_bias = Element<>::load(params.dt_bias, head);
  const auto A = Element<>::load(params.A, at), trapezoid = Element<>::load(params.trapezoid, at);
  const auto angle_of = [&](int pair) {
    return Element<>::load(params.angle, flat(token, params.angles, pair), pair < params.angles);
  };
  Element<> angle = angle_of(last_first);
  __syncthreads();
#pragma unroll 1
  for (int job = threadIdx.x / 32; job < 2 * params.rank; job += blockDim.x / 32)
    load_factor(params, memory, token, head, job % 2, job / 2);

  const float delta = softplus(dt.value(params.dt) + dt_bias.value(params.dt_bias));
#pragma unroll 1
  for (int pair = last_first; 2 * pair < params.n; angle = angle_of(pair += blockDim.x)) {
    const float raw = A.value(params.A), rate = raw < 0.f ? 1.f / (1.f - raw) : 1.f + raw;
    const float decay = ptx::exp2(-kLog2E * delta * (rate < params.min_rate ? params.min_rate : rate));
    float sine, cosine;
    sincospif(delta * tanhf(angle.value(params.angle)), &sine, &cosine);
    memory.own[2 * pair] = memory.own[2 * pair + 1] = decay * cosine;
    memory.other[2 * pair] = decay * sine, memory.other[2 * pair + 1] = -decay * sine;
  }
  __syncthreads();
  const float share = trapezoid.value(params.trapezoid);
  return {delta * sigmoid(-share), delta * sigmoid(share)};
}

// Advances a thread's part of the state by the token in `memory`, and returns the output of its own row.
template <typename S>
__device__ __forceinline__ float advance(const StepParams& params, const StepMemory& memory, StatePart<S>& state,
                                         Trapezoid weights, bool fresh, float last_x, float x, float z, float D) {
  float vectors[2][kStateColumns];
  const auto columns = [&](float* shared, int which = 0) {
    Columns<float, StatePart<S>::kPiece> loaded;
    loaded.load({shared}, 0, 1, params.n, params.thread_group_bits);
    loaded.to(vectors[which]);
    return vectors[which];
  };
  const auto mimo = [&](int k, int r) {
    return memory.mimo[(k * params.rank + r) * params.p + min(state.own_row(), params.p - 1)];
  };
#pragma unroll 1
  for (int r = 0; r < params.rank; ++r)
    state.update(1.f, weights.before * last_x * mimo(0, r), columns(memory.before + r * params.n));
  state.mix_pairs(columns(memory.own), columns(memory.other, 1));
  if (fresh) state.clear();
#pragma unroll 1
  for (int r = 0; r < params.rank; ++r)
    state.update(1.f, weights.now * x * mimo(0, r), columns(memory.factors[0] + r * params.n));
  float y = 0.f;
#pragma unroll 1
  for (int r = 0; r < params.rank; ++r)
    y +=
        (state.dot(columns(memory.factors[1] + r * params.n)) + D * x * mimo(0, r)) * silu(z * mimo(1, r)) * mimo(2, r);
  return y;
}

// Grid: a block for each sequence and head. It takes the head's rows in as many passes as it needs.
// Warps: all alike. They share out the ranks of B and C, while the state is on its way to L2. Then each thread group
//   keeps four rows of the state in registers.
// Shared memory: StepMemory.
//
// `S` is the type of the state. With `kOneToken`, the state takes no registers while B and C are loaded.
template <typename S, bool kOneToken>
__global__ void __launch_bounds__(kMaxThreads, kOneToken ? 4 : 2)
    mamba3_step(const __grid_constant__ StepParams params) {
  const StepMemory memory(params);
  const int index = blockIdx.x / params.by_heads, head = blockIdx.x - index * params.heads;
  const Sequences sequences = params.sequences.known<kOneToken ? Steps::kOne : Steps::kAny>();
  const Sequence sequence = params.sequence(sequences, index);
  const int pass_rows = (blockDim.x >> params.thread_group_bits) * kStateRows;

#pragma unroll 1
  for (int first_row = 0; first_row < params.p; first_row += pass_rows) {
    StatePart<S> state(params, head, first_row);
    state.prefetch(sequence);
    const int row = state.own_row();
    const bool has_row = row < params.p, reads = has_row && sequence.read >= 0;
    const auto kept_x = Element<>::load(params.previous, params.kept(sequence.read, head, row), reads);
    const auto D = Element<>::load(params.D, head);
    if (first_row > 0) __syncthreads();
    load_head(params, memory, sequence, head);
    float last_x = reads ? kept_x.value(params.previous) : sequence.blank();

    // Every pass starts from the last B, so only the last pass may replace it.
    const auto store = [&](int slot) {
      state.store(slot);
      if (slot < 0) return;
      if (state.writes_output()) params.previous.store(params.kept(slot, head, row), last_x);
      if (first_row + pass_rows < params.p) return;
#pragma unroll 1
      for (int i = threadIdx.x; i < params.rank * params.n; i += blockDim.x)
        params.previous.store(params.kept(slot, head, params.p + i), memory.last[i]);
    };

    int slot = sequence.write;
    if (!kOneToken || sequence.length == 0) state.start(state.fetch(sequence));
#pragma unroll 1
    for (int position = 0; position < sequence.length; ++position) {
      const int token = sequence.token(position);
      const auto raw_x = Element<>::load(params.x, params.place(token, head, row), has_row);
      const auto raw_z = Element<>::load(params.z, params.place(token, head, row), has_row);
      const Trapezoid weights = load_token(params, memory, token, head);
      if (kOneToken) state.start(state.fetch(sequence));
      const float x = raw_x.value(params.x), z = raw_z.value(params.z);
      const float y =
          advance(params, memory, state, weights, sequence.fresh(position), last_x, x, z, D.value(params.D));
      last_x = x;
      if (state.writes_output()) params.y.store(params.place(token, head, row), y);
      if (sequences.write_each) slot = sequences.write_after(token);
      if (kOneToken) break;
      if (sequences.write_each && position + 1 < sequence.length) store(slot);
    }
    store(slot);
    if (state.writes_output()) params.clear_padding(sequences, index, sequence, head, row);
  }
}

void serve_step(const Call& call) {
  const auto operand = [&](const char* name) { return call.operand(name).floats(); };
  const StepParams params = {state_params_of(call, call.operand("B")),
                             call.operand("B_bias").dim(1),
                             call.operand("angle").dim(2),
                             call.real("min_rate"),
                             call.real("epsilon"),
                             operand("z"),
                             {operand("B"), operand("C")},
                             operand("dt"),
                             operand("A"),
                             operand("trapezoid"),
                             operand("angle"),
                             operand("dt_bias"),
                             operand("D"),
                             {operand("B_scale"), operand("C_scale")},
                             {operand("B_bias"), operand("C_bias")},
                             {operand("mimo_x"), operand("mimo_z"), operand("mimo_out")},
                             call.result("conv_state").floats()};
  const int lanes = ceil_div(params.p, kStateRows) << params.thread_group_bits;
  const Grid grid = {int64_t{params.sequences.count()} * params.heads, std::min(32 * ceil_div(lanes, 32), kMaxThreads),
                     StepMemory::bytes(params)};
  if (params.sequences.offsets) clear_padding(params.sequences, call.result("y"), call.device);
  dispatch_state(params, [&]<typename S>(S*) {
    auto kernel = mamba3_step<void, false>;
    if constexpr (std::is_same_v<S, float> || std::is_same_v<S, bfloat16>)
      kernel = params.sequences.steps() == Steps::kAny ? mamba3_step<S, false> : mamba3_step<S, true>;
    launch(kernel, grid, call.device, params);
  });
}

const Register<serve_step> kStep("mamba3_step");

}  // namespace
}  // namespace jax_ssm::mamba3
