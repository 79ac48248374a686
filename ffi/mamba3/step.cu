// All that Mamba-3 does between its projections, token by token. docs/kernels/mamba3.md describes it.
#include "common/launch.cuh"
#include "recurrent/matrix_state.cuh"

namespace jax_ssm::mamba3 {
namespace {

constexpr int kMaxThreads = 256;  // and the most rows, so a block has a thread for each
constexpr int kLanePairs = 4;     // of a vector's 256 features at most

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

  // A head's elements in `previous`, and where they start.
  __host__ __device__ __forceinline__ int kept_size() const { return p + rank * n; }
  __device__ __forceinline__ int64_t kept(int slot, int head) const {
    return flat(slot, heads * kept_size(), head * kept_size());
  }
};

// A block's shared memory. Vectors of features are in the state's order, and zeros pad them to `width`, which is all
// the columns of a thread group. Vectors of rows are padded to `height`, which is whole thread groups.
struct StepMemory {
  int width, height;
  float *before, *keys, *queries;  // [rank, width]: with their biases, the last token's B, and this one's B and C
  float *own, *other;              // [width]: the decay and the rotation, for StatePart::mix_pairs
  float *inputs_before, *inputs;   // [rank, height]: what multiplies `before` and `keys`
  float* gates;                    // [rank, height]: what multiplies the products with `queries`
  float* skip;                     // [height]: the part of the output that comes from D
  float* last_x;                   // [p], at the end of `height`, so that with last_B it is a row of `previous`
  float* last_B;                   // [rank, n]: after its norm

  __host__ __device__ __forceinline__ explicit StepMemory(const StepParams& params)
      : width(kStateColumns << params.thread_group_bits), height((params.p + kStateRows - 1) & -kStateRows) {}

  static int bytes(const StepParams& params) {
    const StepMemory sizes(params);
    return sizeof(float) * ((3 * params.rank + 2) * (sizes.width + sizes.height) + params.rank * params.n);
  }

  __device__ __forceinline__ StepMemory(const StepParams& params, char* memory) : StepMemory(params) {
    const int features = params.rank * width, rows = params.rank * height;
    before = reinterpret_cast<float*>(memory);
    keys = before + features, queries = keys + features, own = queries + features, other = own + width;
    inputs_before = other + width, inputs = inputs_before + rows, gates = inputs + rows, skip = gates + rows;
    last_B = skip + 2 * height, last_x = last_B - params.p;
  }
};

// Loads the token before the sequence.
template <typename T>
__device__ __forceinline__ void load_last(const StepParams& params, const StepMemory& memory, const Sequence& sequence,
                                          int head) {
  constexpr int kAtOnce = 3;
  const int64_t first = params.kept(sequence.read, head);
#pragma unroll 1
  for (int start = threadIdx.x; start < params.kept_size(); start += kAtOnce * blockDim.x) {
    Element<T> last[kAtOnce];
#pragma unroll
    for (int k = 0, i = start; k < kAtOnce; ++k, i += blockDim.x)
      last[k] = Element<T>::load(params.previous, first + i, sequence.read >= 0 && i < params.kept_size());
#pragma unroll
    for (int k = 0, i = start; k < kAtOnce; ++k, i += blockDim.x) {
      if (i < params.kept_size())
        memory.last_x[i] = sequence.read >= 0 ? last[k].value(params.previous) : sequence.blank();
    }
  }
}

// A thread has the same elements here as in `load_last`, so an empty sequence needs no barrier between the two.
template <typename T>
__device__ __forceinline__ void store_last(const StepParams& params, const StepMemory& memory, int slot, int head) {
  if (slot < 0) return;
  const int64_t first = params.kept(slot, head);
#pragma unroll 1
  for (int i = threadIdx.x; i < params.kept_size(); i += blockDim.x)
    Element<T>::store(params.previous, first + i, memory.last_x[i]);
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
  float2 *last = own(memory.last_B, params.n), *before = own(memory.before, memory.width);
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

// Writes one row's inputs and gates for each rank. `before` and `now` are the trapezoid rule's weights.
__device__ __forceinline__ void weigh_row(const StepParams& params, const StepMemory& memory, int head, int row,
                                          float x, float z, float before, float now, float D) {
  const int inside = min(row, params.p - 1);
  const float input_before = row < params.p ? before * memory.last_x[row] : 0.f;
  float skip = 0.f;
  const auto weigh = [&](int r, float of_x, float of_z, float of_output) {
    const int at = r * memory.height + row;
    const float gate = silu(z * of_z) * of_output;
    memory.inputs_before[at] = input_before * of_x, memory.inputs[at] = now * x * of_x, memory.gates[at] = gate;
    skip += of_x * gate;
  };
  if (params.rank == 1) {
    weigh(0, 1.f, 1.f, 1.f);
  } else {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < params.rank; first += kAtOnce) {
      float mimo[kAtOnce][3];
#pragma unroll
      for (int i = 0; i < 3 * kAtOnce; ++i) {
        const uint32_t at = (head * params.rank + min(first + i / 3, params.rank - 1)) * params.p + inside;
        mimo[i / 3][i % 3] = params.mimo[i % 3][at];
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (first + k < params.rank) weigh(first + k, mimo[k][0], mimo[k][1], mimo[k][2]);
      }
    }
  }
  memory.skip[row] = D * x * skip;
  if (row < params.p) memory.last_x[row] = x;
}

// Fills the block's vectors for one token. Its first barrier follows `meanwhile`, which runs while the loads are on
// their way.
template <typename T, typename F>
__device__ __forceinline__ void load_token(const StepParams& params, const StepMemory& memory, int token, int head,
                                           F meanwhile) {
  const int64_t at = flat(token, params.heads, head);
  const int last_first = blockDim.x - 1 - threadIdx.x;  // at rank 1, the last warps have no factor to load
  const auto dt = Element<T>::load(params.dt, at);
  const float dt_bias = params.dt_bias[head], D = params.D[head];
  const auto A = Element<T>::load(params.A, at), trapezoid = Element<T>::load(params.trapezoid, at);
  const auto angle_of = [&](int pair) {
    return Element<T>::load(params.angle, flat(token, params.angles, pair), pair < params.angles);
  };
  Element<T> angle = angle_of(last_first);
  const auto x = Element<T>::load(params.x, params.place(token, head, last_first), last_first < params.p);
  const auto z = Element<T>::load(params.z, params.place(token, head, last_first), last_first < params.p);
  meanwhile();
  __syncthreads();
#pragma unroll 1
  for (int job = threadIdx.x / 32; job < 2 * params.rank; job += blockDim.x / 32)
    load_factor<T>(params, memory, token, head, job % 2, job / 2);

  const float delta = softplus(dt.value(params.dt) + dt_bias);
#pragma unroll 1
  for (int pair = last_first; 2 * pair < memory.width; angle = angle_of(pair += blockDim.x)) {
    const float raw = A.value(params.A), rate = raw < 0.f ? ptx::reciprocal(1.f - raw) : 1.f + raw;
    const float decay = ptx::exp2(-kLog2E * delta * (rate < params.min_rate ? params.min_rate : rate));
    float sine, cosine;
    sincospif(delta * tanhf(angle.value(params.angle)), &sine, &cosine);
    memory.own[2 * pair] = memory.own[2 * pair + 1] = decay * cosine;
    memory.other[2 * pair] = decay * sine, memory.other[2 * pair + 1] = -decay * sine;
  }
  if (last_first < memory.height) {
    const float share = trapezoid.value(params.trapezoid);
    weigh_row(params, memory, head, last_first, x.value(params.x), z.value(params.z), delta * sigmoid(-share),
              delta * sigmoid(share), D);
  }
  __syncthreads();
}

// Advances a thread's part of the state by the token in `memory`, and returns the output of its own row.
template <typename S>
__device__ __forceinline__ float advance(const StepParams& params, const StepMemory& memory, StatePart<S>& state,
                                         bool fresh) {
  constexpr int kPiece = StatePart<S>::kPiece;
  const int first = thread_group_lane(params.thread_group_bits) * kPiece, apart = kPiece << params.thread_group_bits;
  const int row = min(state.own_row(), memory.height - 1);
  float vectors[2][kStateColumns];
  const auto columns = [&](const float* shared, int which = 0) {
#pragma unroll
    for (int i = 0; i < kStateColumns / kPiece; ++i)
      Vector<float, kPiece>::load(shared + i * apart).to(vectors[which] + i * kPiece);
    return vectors[which];
  };
  // Calls f(this thread's part of a rank's vector of rows, and of its vector of features).
  const auto each_rank = [&](const float* rows, const float* features, auto f) {
    rows += row & -kStateRows, features += first;
    int left = params.rank;
#pragma unroll 1
    do {
      float weights[kStateRows];
      Vector<float, kStateRows>::load(rows).to(weights);
      f(weights, columns(features));
      rows += memory.height, features += memory.width;
    } while (--left > 0);
  };
  const auto add = [&](const float* inputs, const float* B) { state.add_outer(inputs, B); };
  each_rank(memory.inputs_before, memory.before, add);
  state.mix_pairs(columns(memory.own + first), columns(memory.other + first, 1));
  if (fresh) state.clear();
  each_rank(memory.inputs, memory.keys, add);
  float sums[kStateRows] = {};
  each_rank(memory.gates, memory.queries, [&](const float* gates, const float* C) { state.add_dots(gates, C, sums); });
  return state.own_total(sums) + memory.skip[row];
}

// Grid: a block for each sequence and head. It takes the head's rows in as many passes as it needs.
// Warps: all alike. They share out the ranks of B and C, the angles and the rows. Then each thread group keeps
//   four rows of the state in registers.
// Shared memory: StepMemory.
//
// `T` is the type of the tokens and of `previous`, and `S` that of the state. With `kOneToken`, the token is loaded
// once for all passes, and before the state takes any registers.
template <typename T, typename S, bool kOneToken>
__global__ void __launch_bounds__(kMaxThreads, kOneToken ? 4 : 2)
    mamba3_step(const __grid_constant__ StepParams params) {
  const StepMemory memory(params, shared_memory());
  const int index = blockIdx.x / params.by_heads, head = blockIdx.x - index * params.heads;
  const Sequences sequences = params.sequences.known<kOneToken ? Steps::kOne : Steps::kAny>();
  const Sequence sequence = params.sequence(sequences, index);
  const int pass_rows = (blockDim.x >> params.thread_group_bits) * kStateRows;
  const auto start = [&] { load_last<T>(params, memory, sequence, head); };

  if (threadIdx.x < params.p) params.clear_padding(sequences, index, sequence, head, threadIdx.x);
  int slot = sequence.write;
  if constexpr (kOneToken) {
    if (sequence.length > 0) {
      if (sequences.write_each) slot = sequences.write_after(sequence.token(0));
      load_token<T>(params, memory, sequence.token(0), head, start);
    } else {
      start();
    }
    store_last<T>(params, memory, slot, head);
  }

#pragma unroll 1
  for (int first_row = 0; first_row < params.p; first_row += pass_rows) {
    StatePart<S> state(params, head, first_row);
    const auto stored = state.fetch(sequence);
    const int row = state.own_row();
    if constexpr (!kOneToken) {
      __syncthreads();
      start();
    }
    // Every pass starts from the token before the sequence, so only the last pass may replace it.
    const auto store = [&] {
      state.store(slot);
      if (!kOneToken && first_row + pass_rows >= params.p) store_last<T>(params, memory, slot, head);
    };

    state.start(stored);
#pragma unroll 1
    for (int position = 0; position < sequence.length; ++position) {
      const int token = sequence.token(position);
      if constexpr (!kOneToken) load_token<T>(params, memory, token, head, [] {});
      const float y = advance(params, memory, state, sequence.fresh(position));
      if (state.writes_output()) Element<T>::store(params.y, params.place(token, head, row), y);
      if (kOneToken) break;
      if (sequences.write_each) slot = sequences.write_after(token);
      if (sequences.write_each && position + 1 < sequence.length) store();
    }
    store();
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
  const Grid grid = {int64_t{params.sequences.count()} * params.heads, std::min(32 * ceil_div(lanes, 32), kMaxThreads),
                     StepMemory::bytes(params)};
  const bool usual = params.sequences.steps() != Steps::kAny && params.previous.dtype == params.x.dtype;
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
