// All that Mamba-3 does between its projections, token by token. docs/kernels/mamba3.md describes it.
#include "common/launch.cuh"
#include "recurrent/matrix_state.cuh"

namespace jax_ssm::mamba3 {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kLanePairs = 4;  // of a vector's 256 features at most

// The operands that start with the token all have one type.
struct StepParams : StateParams {
  int rank, angles;
  float min_rate, epsilon;
  Floats z;                  // [token, head, p]
  Floats factors[2];         // B and C: [token, rank, group, n]
  Floats dt, A, trapezoid;   // [token, head]
  Floats angle;              // [token, angles]
  const float *dt_bias, *D;  // [head]
  const float* scales[2];    // [n]
  const float* biases[2];    // [head, rank, n]
  const float* mimo[3];      // of x, z and the output: [head, rank, p]; null at rank 1
  Floats previous;           // [m, head, p + rank * n], which is updated in place

  // Where a head starts in `previous`.
  __device__ __forceinline__ int64_t kept(int slot, int head) const {
    const int width = p + rank * n;
    return flat(slot, heads * width, head * width);
  }
};

// A block's shared memory. Its vectors are in the order of the state's features. Zeros pad them to `width`, which is
// all the columns of a thread group.
struct StepMemory {
  int width;
  float4* mimo;                    // [rank, p]: of x, z and the output
  float *before, *keys, *queries;  // [rank, width]: with their biases, the last token's B, and this one's B and C
  float *own, *other;              // [width]: the decay and the rotation, for StatePart::mix_pairs
  float* last;                     // [rank, n]: the last B after its norm

  static int bytes(const StepParams& params) {
    const int width = kStateColumns << params.thread_group_bits;
    return sizeof(float) * (params.rank * (4 * params.p + 3 * width + params.n) + 2 * width);
  }

  __device__ __forceinline__ explicit StepMemory(const StepParams& params)
      : width(kStateColumns << params.thread_group_bits) {
    const int size = params.rank * width;
    mimo = reinterpret_cast<float4*>(shared_memory());
    before = reinterpret_cast<float*>(mimo + params.rank * params.p);
    keys = before + size, queries = keys + size, own = queries + size, other = own + width, last = other + width;
  }
};

// Loads the last B and the ranks' weights.
template <typename T>
__device__ __forceinline__ void load_head(const StepParams& params, const StepMemory& memory, const Sequence& sequence,
                                          int head) {
  const int features = params.rank * params.n, channels = params.rank * params.p;
  const int64_t first = params.kept(sequence.read, head) + params.p;
#pragma unroll 1
  for (int i = threadIdx.x; 2 * i < max(features, 2 * channels); i += blockDim.x) {
    const bool reads = sequence.read >= 0 && 2 * i < features;
    const Element<T> last[2] = {Element<T>::load(params.previous, first + 2 * i, reads),
                                Element<T>::load(params.previous, first + 2 * i + 1, reads)};
    if (i < channels) {
      float mimo[3] = {1.f, 1.f, 1.f};
#pragma unroll
      for (int k = 0; k < 3 && params.rank > 1; ++k) mimo[k] = params.mimo[k][flat(head, channels, i)];
      memory.mimo[i] = {mimo[0], mimo[1], mimo[2]};
    }
#pragma unroll
    for (int e = 0; e < 2 && 2 * i < features; ++e)
      memory.last[2 * i + e] = reads ? last[e].value(params.previous) : sequence.blank();
  }
}

// A warp normalises one rank of B or C and adds its bias. A lane takes pairs of the state's features. Above rank 1, the
// projections and the parameters have such a pair half of `n` apart.
template <typename T>
__device__ __forceinline__ void load_factor(const StepParams& params, const StepMemory& memory, int token, int head,
                                            int side, int r) {
  const int lane = threadIdx.x % 32, group = head / params.by_heads_of_group, pairs = params.n / 2;
  const int step = params.rank == 1 ? 2 : 1, apart = params.rank == 1 ? 1 : pairs;
  const Floats& raw = params.factors[side];
  const int64_t first = flat(token, params.rank * params.groups * params.n, (r * params.groups + group) * params.n);
  const float *scale = params.scales[side], *bias = params.biases[side] + flat(head * params.rank + r, params.n, 0);
  float squares = 0.f, scaled[kLanePairs][2] = {}, biases[kLanePairs][2] = {};
#pragma unroll
  for (int half = 0; half < kLanePairs; half += 2) {
    if (32 * half >= pairs) break;
    Element<T> values[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = half + i / 2, e = i % 2, pair = 32 * k + lane;
      const uint32_t from = min(pair, pairs - 1) * step + e * apart;
      values[i / 2][e] = Element<T>::load(raw, first + from, pair < pairs);
      scaled[k][e] = scale[from], biases[k][e] = bias[from];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = values[i / 2][i % 2].value(raw);
      squares += value * value, scaled[half + i / 2][i % 2] *= value;
    }
  }
  const float inverse = rsqrtf(__fdividef(warp_sum(squares), params.n) + params.epsilon);
  const auto own = [&](float* vectors, int stride) { return reinterpret_cast<float2*>(vectors + r * stride) + lane; };
  float2 *last = own(memory.last, params.n), *before = own(memory.before, memory.width);
  float2* factor = own(side ? memory.queries : memory.keys, memory.width);
#pragma unroll
  for (int k = 0; k < kLanePairs; ++k) {
    if (2 * (32 * k + lane) >= memory.width) break;
    const bool exists = 32 * k + lane < pairs;
    const auto biased = [&](float2 pair) { return float2{pair.x + biases[k][0], pair.y + biases[k][1]}; };
    const float2 normalized = {scaled[k][0] * inverse, scaled[k][1] * inverse};
    factor[32 * k] = exists ? biased(normalized) : float2{};
    if (side > 0) continue;
    before[32 * k] = exists ? biased(last[32 * k]) : float2{};
    if (!exists) continue;
    last[32 * k] = {Element<T>::rounded(params.previous, normalized.x),
                    Element<T>::rounded(params.previous, normalized.y)};
  }
}

// The weights of the token before and of this one.
struct Trapezoid {
  float before, now;
};

// Fills the block's vectors for one token.
template <typename T>
__device__ __forceinline__ Trapezoid load_token(const StepParams& params, const StepMemory& memory, int token,
                                                int head) {
  const int64_t at = flat(token, params.heads, head);
  const int last_first = blockDim.x - 1 - threadIdx.x;  // at rank 1, the last warps have no factor to load
  const auto dt = Element<T>::load(params.dt, at);
  const float dt_bias = params.dt_bias[head];
  const auto A = Element<T>::load(params.A, at), trapezoid = Element<T>::load(params.trapezoid, at);
  const auto angle_of = [&](int pair) {
    return Element<T>::load(params.angle, flat(token, params.angles, pair), pair < params.angles);
  };
  Element<T> angle = angle_of(last_first);
  __syncthreads();
#pragma unroll 1
  for (int job = threadIdx.x / 32; job < 2 * params.rank; job += blockDim.x / 32)
    load_factor<T>(params, memory, token, head, job % 2, job / 2);

  const float delta = softplus(dt.value(params.dt) + dt_bias);
#pragma unroll 1
  for (int pair = last_first; 2 * pair < memory.width; angle = angle_of(pair += blockDim.x)) {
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
  constexpr int kPiece = StatePart<S>::kPiece;
  const int first = thread_group_lane(params.thread_group_bits) * kPiece, apart = kPiece << params.thread_group_bits;
  float vectors[2][kStateColumns];
  const auto columns = [&](const float* shared, int which = 0) {
#pragma unroll
    for (int i = 0; i < kStateColumns / kPiece; ++i)
      Vector<float, kPiece>::load(shared + i * apart).to(vectors[which] + i * kPiece);
    return vectors[which];
  };
  // Calls f(this thread's columns of a rank's vector, that rank's weights).
  const auto each_rank = [&](const float* vector, auto f) {
    const float4* mimo = memory.mimo + min(state.own_row(), params.p - 1);
    vector += first;
#pragma unroll 1
    for (int r = params.rank; r > 0; --r, vector += memory.width, mimo += params.p) f(columns(vector), *mimo);
  };
  each_rank(memory.before,
            [&](const float* B, float4 mimo) { state.update(1.f, weights.before * last_x * mimo.x, B); });
  state.mix_pairs(columns(memory.own + first), columns(memory.other + first, 1));
  if (fresh) state.clear();
  each_rank(memory.keys, [&](const float* B, float4 mimo) { state.update(1.f, weights.now * x * mimo.x, B); });
  float y = 0.f;
  each_rank(memory.queries,
            [&](const float* C, float4 mimo) { y += (state.dot(C) + D * x * mimo.x) * silu(z * mimo.y) * mimo.z; });
  return y;
}

// Grid: a block for each sequence and head. It takes the head's rows in as many passes as it needs.
// Warps: all alike. They share out the ranks of B and C, while the state is on its way to L2. Then each thread group
//   keeps four rows of the state in registers.
// Shared memory: StepMemory.
//
// `T` is the type of the tokens and of `previous`, and `S` that of the state. With `kOneToken`, B and C are
// loaded once for all passes, and before the state takes any registers.
template <typename T, typename S, bool kOneToken>
__global__ void __launch_bounds__(kMaxThreads, kOneToken ? 4 : 2)
    mamba3_step(const __grid_constant__ StepParams params) {
  const StepMemory memory(params);
  const int index = blockIdx.x / params.by_heads, head = blockIdx.x - index * params.heads;
  const Sequences sequences = params.sequences.known<kOneToken ? Steps::kOne : Steps::kAny>();
  const Sequence sequence = params.sequence(sequences, index);
  const int pass_rows = (blockDim.x >> params.thread_group_bits) * kStateRows;

  const float D = params.D[head];
  StatePart<S>(params, head, 0).prefetch(sequence);
  Trapezoid weights = {};
  if constexpr (kOneToken) {
    load_head<T>(params, memory, sequence, head);
    if (sequence.length > 0) weights = load_token<T>(params, memory, sequence.token(0), head);
  }

#pragma unroll 1
  for (int first_row = 0; first_row < params.p; first_row += pass_rows) {
    StatePart<S> state(params, head, first_row);
    const auto stored = state.fetch(sequence);
    const int row = state.own_row();
    const bool has_row = row < params.p, reads = has_row && sequence.read >= 0;
    const auto kept_x = Element<T>::load(params.previous, params.kept(sequence.read, head) + row, reads);
    if (first_row + pass_rows < params.p) StatePart<S>(params, head, first_row + pass_rows).prefetch(sequence);
    if constexpr (!kOneToken) {
      __syncthreads();
      load_head<T>(params, memory, sequence, head);
    }
    float last_x = reads ? kept_x.value(params.previous) : sequence.blank();

    // Every pass starts from the last B, so only the last pass may replace it.
    const auto store = [&](int slot) {
      state.store(slot);
      if (slot < 0) return;
      __syncwarp();  // the other lanes of the thread group have read `last_x`
      if (state.writes_output()) Element<T>::store(params.previous, params.kept(slot, head) + row, last_x);
      if (first_row + pass_rows < params.p) return;
#pragma unroll 1
      for (int i = 2 * threadIdx.x; i < params.rank * params.n; i += 2 * blockDim.x) {
        const int64_t at = params.kept(slot, head) + params.p + i;
        Element<T>::store(params.previous, at, memory.last[i]);
        Element<T>::store(params.previous, at + 1, memory.last[i + 1]);
      }
    };

    int slot = sequence.write;
    state.start(stored);
#pragma unroll 1
    for (int position = 0; position < sequence.length; ++position) {
      const int token = sequence.token(position);
      const auto raw_x = Element<T>::load(params.x, params.place(token, head, row), has_row);
      const auto raw_z = Element<T>::load(params.z, params.place(token, head, row), has_row);
      if constexpr (!kOneToken) weights = load_token<T>(params, memory, token, head);
      const float x = raw_x.value(params.x), z = raw_z.value(params.z);
      const float y = advance(params, memory, state, weights, sequence.fresh(position), last_x, x, z, D);
      last_x = x;
      if (state.writes_output()) Element<T>::store(params.y, params.place(token, head, row), y);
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
  const auto weight = [&](const char* name) { return call.operand(name).as<float>(); };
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
                             weight("dt_bias"),
                             weight("D"),
                             {weight("B_scale"), weight("C_scale")},
                             {weight("B_bias"), weight("C_bias")},
                             {weight("mimo_x"), weight("mimo_z"), weight("mimo_out")},
                             call.result("conv_state").floats()};
  const int lanes = ceil_div(params.p, kStateRows) << params.thread_group_bits;
  const int64_t blocks = int64_t{params.sequences.count()} * params.heads;
  const bool usual = params.sequences.steps() != Steps::kAny && params.previous.dtype == params.x.dtype;
  // Fewer warps repeat less of a block's work, which counts once the blocks fill the card.
  const int most = usual && blocks > 4 * call.device.multiprocessors ? kMaxThreads / 2 : kMaxThreads;
  const Grid grid = {blocks, std::min(32 * ceil_div(lanes, 32), most), StepMemory::bytes(params)};
  if (params.sequences.offsets) clear_padding(params.sequences, call.result("y"), call.device);
  dispatch_state(params, [&]<typename S>(S*) {
    dispatch(params.x.dtype, [&]<typename T>(T) {
      auto kernel = mamba3_step<void, std::conditional_t<std::is_same_v<S, float>, float, void>, false>;
      if constexpr (std::is_same_v<S, float> || std::is_same_v<S, T>) {
        if (usual) kernel = mamba3_step<T, S, true>;
      }
      launch(kernel, grid, call.device, params);
    });
  });
}

const Register<serve_step> kStep("mamba3_step");

}  // namespace
}  // namespace jax_ssm::mamba3
