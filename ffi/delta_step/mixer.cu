// The convolution, the gates, the delta rule and the gated norm of a Gated DeltaNet layer in one kernel, for decoding.
#include "delta_step/mixer.h"

#include "common/ptx/pdl.cuh"
#include "recurrent/delta_state.cuh"
#include "recurrent/mixer.cuh"

namespace jax_ssm::delta_step {
namespace {

using mixer::kMaxChannels;
using mixer::kMaxSize;

constexpr int kMaxTokens = 16;  // of a row

struct Params : StateParams {
  mixer::Convolution convolution;
  Floats z;               // [token, head, p]
  Floats a, b;            // [token, head]
  Floats A_log, dt_bias;  // [head]
  Floats norm_scale;      // [p]
  float scale, epsilon, max_beta;
  Pdl pdl;
};

// What the block's threads hand each other of one token.
struct alignas(16) Token {
  float convolved[kMaxChannels];  // v starts at 0, k at kMaxSize, and q right after k
  float gates[kMaxSize];          // silu(z) times the norm's scale
  float outputs[kMaxSize];        // of the rule
  float decay, beta;
};

static_assert(kMaxTokens * sizeof(Token) <= kPortableSharedBytes);

// One head of one sequence. `T` is as in mixer::Form.
template <typename T>
struct Head {
  static constexpr bool kOneToken = !std::is_void_v<T>;

  const Params& params;
  const Sequences& sequences;
  const Sequence& sequence;
  const int head;
  Token* const tokens;  // by position

  // Each of the first p + 2n threads convolves one channel, and the first p also make the gates.
  template <int kTaps>
  __device__ __forceinline__ void convolve() const {
    using Weight = std::conditional_t<kOneToken, float, void>;
    const int feature = threadIdx.x;
    mixer::Channel<T, kTaps> channel(params, params.convolution, head);
    const auto stored = channel.fetch(sequence);
    const auto A_log = Element<Weight>::load(params.A_log, head), dt_bias = Element<Weight>::load(params.dt_bias, head);
    const auto norm_scale = Element<T>::load(params.norm_scale, feature, feature < params.p);
    Element<T> input, z, a, b;
    const auto fetch = [&](int position) {
      if (position >= sequence.length) return;
      const int token = sequence.token(position);
      input = channel.input(token);
      z = Element<T>::load(params.z, params.place(token, head, feature), feature < params.p);
      a = Element<T>::load(params.a, flat(token, params.heads, head));
      b = Element<T>::load(params.b, flat(token, params.heads, head));
    };
    if (params.pdl.starts_early) ptx::pdl_wait();
    fetch(0);
    channel.start(sequence, stored);

#pragma unroll 1
    for (int position = 0; position < sequence.length; ++position) {
      if (position > 0 && sequence.fresh(position)) channel.clear();
      Token& token = tokens[position];
      if (channel.exists) token.convolved[channel.place] = channel.advance(input);
      if (feature < params.p) token.gates[feature] = silu(z.value(params.z)) * norm_scale.value(params.norm_scale);
      if (threadIdx.x == 0) {
        const float rate = -kLog2E * expf(A_log.value(params.A_log));
        token.decay = ptx::exp2(rate * softplus(a.value(params.a) + dt_bias.value(params.dt_bias)));
        token.beta = params.max_beta * sigmoid(b.value(params.b));
      }
      if (!kOneToken) fetch(position + 1);
      if (sequences.write_each) channel.store(sequences.write_after(sequence.token(position)));
      if (kOneToken) break;
    }
    channel.store(sequence.write);
  }

  // Takes the thread's part of the state through the tokens, and stores it.
  template <typename S>
  __device__ __forceinline__ void advance(StatePart<S>& state) const {
    const int row = state.own_row();
    int slot = sequence.write;
#pragma unroll 1
    for (int position = 0; position < sequence.length; ++position) {
      if (position > 0 && sequence.fresh(position)) state.clear();
      if (sequences.write_each) slot = sequences.write_after(sequence.token(position));
      Token& token = tokens[position];
      Columns<float, StatePart<S>::kPiece, 2> columns;
      columns.load({token.convolved}, kMaxSize, 2, params.n, params.thread_group_bits);
      KeyAndQuery vectors;
      columns.to(vectors.values);
      vectors.normalize(params.thread_group_bits);
      const float y = vectors.advance(state, token.decay, token.beta, row < params.p ? token.convolved[row] : 0.f);
      // It is rounded to the type of v, as it is when the rule is an op of its own.
      if (state.writes_output()) token.outputs[row] = Element<T>::rounded(params.x, params.scale * y);
      if (kOneToken) break;
      if (sequences.write_each && position + 1 < sequence.length) state.store(slot);
    }
    state.store(slot);
  }

  // Each of the first p threads finishes one feature. Their warps all make the same sum of squares.
  __device__ __forceinline__ void normalize() const {
    const int feature = threadIdx.x;
    if (feature / 32 * 32 >= params.p) return;
#pragma unroll 1
    for (int position = 0; position < sequence.length; ++position) {
      const Token& token = tokens[position];
      float squares = 0.f;
#pragma unroll
      for (int first = 0; first < kMaxSize; first += 32) {
        const int row = first + feature % 32;
        if (row < params.p) squares = fmaf(token.outputs[row], token.outputs[row], squares);
      }
      const float factor = rsqrtf(warp_sum(squares) * ptx::reciprocal(params.p) + params.epsilon);
      if (feature < params.p) {
        const float y = token.outputs[feature] * factor * token.gates[feature];
        Element<T>::store(params.y, params.place(sequence.token(position), head, feature), y);
      }
      if (kOneToken) break;
    }
  }
};

// Grid: a block for each head of each sequence.
// Warps: all alike. The block convolves all the tokens, then takes the state through them in registers, and then
// applies
//   the gated norm, with a barrier between the steps. A state too large for its registers takes several passes.
// Shared memory: a Token for each position of a row.
//
// mixer::Form explains the template's arguments.
template <typename T, typename S, int kTaps>
__global__ void __launch_bounds__(std::is_void_v<T> ? kMaxChannels : mixer::kMaxThreads)
    delta_step_mixer(const __grid_constant__ Params params) {
  constexpr bool kOneToken = Head<T>::kOneToken;
  const int index = blockIdx.x / params.by_heads, head = blockIdx.x - index * params.heads;
  const Sequences sequences = params.sequences.known<kOneToken ? Steps::kOne : Steps::kAny>();
  const Sequence sequence = params.sequence(sequences, index);
  const Head<T> work = {params, sequences, sequence, head, reinterpret_cast<Token*>(shared_memory())};
  if (params.pdl.launches_dependents) ptx::pdl_launch_dependents();

  // The registers cannot hold the state beside the convolution's operands, so until then it waits in L2.
  StatePart<S>(params, head, 0).prefetch(sequence);
  work.template convolve<kTaps>();
  const int rows = (blockDim.x >> params.thread_group_bits) * kStateRows;
#pragma unroll 1
  for (int first_row = 0; kOneToken || first_row < params.p; first_row += rows) {
    StatePart<S> state(params, head, first_row);
    const auto stored = state.fetch(sequence);
    if (first_row == 0) __syncthreads();
    state.start(stored);
    work.advance(state);
    if (kOneToken) break;
  }
  __syncthreads();
  work.normalize();
  if (threadIdx.x < params.p) params.clear_padding(sequences, index, sequence, head, threadIdx.x);
}

void mix(const Call& call) { serve(call, {}); }

const Register<mix> kMixer("delta_step_mixer");

}  // namespace

void serve(const Call& call, Pdl pdl) {
  const Params params = {state_params_of(call, call.operand("k")),
                         mixer::convolution_of(call, "k", "q"),
                         call.operand("z").floats(),
                         call.operand("a").floats(),
                         call.operand("b").floats(),
                         call.operand("A_log").floats(),
                         call.operand("dt_bias").floats(),
                         call.operand("norm_scale").floats(),
                         call.real("scale"),
                         call.real("epsilon"),
                         call.flag("negative_eigenvalues") ? 2.f : 1.f,
                         pdl};
  if (params.sequences.tokens > kMaxTokens) throw std::invalid_argument("delta_step: a row has more than 16 tokens");
  if (params.sequences.offsets) clear_padding(params.sequences, call.result("y"), call.device);
  const bool usual_types = have_type(params.x.dtype, params.z, params.a, params.b, params.norm_scale) &&
                           have_type(DType::kFloat32, params.A_log, params.dt_bias);
  mixer::dispatch_form(params, params.convolution, usual_types, pdl,
                       [&]<typename T, typename S, int kTaps>(mixer::Form<T, S, kTaps>, Grid grid) {
                         grid.shared_bytes = params.sequences.tokens * sizeof(Token);
                         launch(delta_step_mixer<T, S, kTaps>, grid, call.device, params);
                       });
}

}  // namespace jax_ssm::delta_step
