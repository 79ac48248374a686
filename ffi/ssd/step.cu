// `ssd` token by token, for decoding. docs/kernels/decode.md describes it.
#include "common/launch.cuh"
#include "recurrent/head_parts.cuh"
#include "recurrent/ssd_state.cuh"

namespace jax_ssm::ssd {
namespace {

struct Params : StepParams {
  Floats z;         // [token, head, p]
  Floats A;         // [head] or [token, head]
  bool A_by_token;  // whether it is the latter
  HeadParts parts{*this};
};

// What a thread needs of one token.
template <typename T, int kPiece, typename Input, typename Weight>
struct Token {
  int index;
  Element<Input> x, z;
  Element<> dt;
  Element<Weight> A;
  Columns<T, kPiece> B, C;

  __device__ __forceinline__ void load(const Params& params, int token, int head, int row) {
    const int64_t of_head = flat(token, params.heads, head);
    const int64_t of_group = flat(token, params.groups * params.n, head / params.by_heads_of_group * params.n);
    index = token;
    B.load(params.B, of_group, 1, params.n, params.thread_group_bits);
    C.load(params.C, of_group, 1, params.n, params.thread_group_bits);
    dt = Element<>::load(params.dt, of_head);
    A = Element<Weight>::load(params.A, params.A_by_token ? of_head : head);
    x = Element<Input>::load(params.x, params.place(token, head, row), row < params.p);
    if (params.z) z = Element<Input>::load(params.z, params.place(token, head, row), row < params.p);
  }
};

// Grid: a block for each sequence, head, and part of the head's rows.
// Warps: all alike. A thread group keeps four rows of the state in registers. No warp waits for another, so a token's
//   loads are all in flight together with the state's.
// Shared memory: none.
//
// `T` is the type of B and C, and `S` that of the state. The kernels for one token have no loop, and take only x and
// z of type `T`, and float32 weights.
template <typename T, typename S, Steps kSteps>
__global__ void __launch_bounds__(HeadParts::kMaxThreads) ssd_step(const Params params) {
  constexpr bool kOneToken = kSteps != Steps::kAny;
  using Input = std::conditional_t<kOneToken, T, void>;
  using Weight = std::conditional_t<kOneToken, float, void>;
  const HeadParts::Part part = params.parts.own(params);
  const int index = part.index, head = part.head;
  const Sequences sequences = params.sequences.known<kSteps>();
  const Sequence sequence = params.sequence(sequences, index);
  StatePart<S> state(params, head, part.first_row(params));
  const int row = state.own_row();

  const auto stored = state.fetch(sequence);
  Token<T, StatePart<S>::kPiece, Input, Weight> token = {};
  if (kOneToken || sequence.length > 0) token.load(params, sequence.token(0), head, row);
  const auto bias = Element<Weight>::load(params.dt_bias, head, bool{params.dt_bias});
  const auto D = params.skip_weight<Weight>(head, row);
  state.start(stored);

  int slot = sequence.write;
#pragma unroll 1
  for (int position = 0; position < sequence.length; ++position) {
    if (position > 0) {
      token.load(params, sequence.token(position), head, row);
      if (sequence.fresh(position)) state.clear();
    }
    float B[kStateColumns], C[kStateColumns];
    token.B.to(B);
    token.C.to(C);
    const float x = token.x.value(params.x);
    const float delta = step_size(params.step_size, token.dt.value(params.dt) + bias.value(params.dt_bias));
    float y = state.advance(ptx::exp2(kLog2E * token.A.value(params.A) * delta), delta * x, B, C);
    if (params.D) y = fmaf(D.value(params.D), x, y);
    if (params.z) y *= silu(token.z.value(params.z));
    if (state.writes_output()) Element<Input>::store(params.y, params.place(token.index, head, row), y);
    if (sequences.write_each) slot = sequences.write_after(token.index);
    if (kOneToken) break;
    if (sequences.write_each && position + 1 < sequence.length) state.store(slot);
  }
  state.store(slot);
  if (state.writes_output()) params.clear_padding(sequences, index, sequence, head, row);
}

void step(const Call& call) {
  const Params params = {step_params_of(call), call.operand("z").floats(), call.operand("A").floats(),
                         call.operand("A").rank() == 3};
  if (params.sequences.offsets) clear_padding(params.sequences, call.result("y"), call.device);
  const bool usual_types =
      have_type(params.B.dtype, params.x, params.z) && have_type(DType::kFloat32, params.A, params.D, params.dt_bias);
  const Steps steps = usual_types ? params.sequences.steps() : Steps::kAny;
  dispatch_state(params, [&]<typename S>(S*) {
    dispatch(params.B.dtype, [&]<typename T>(T) {
      auto kernel = ssd_step<void, void, Steps::kAny>;
      if constexpr (std::is_same_v<S, float> || std::is_same_v<S, T>) {
        if (start_aligned(StatePart<S>::kPiece, params.B, params.C)) {
          kernel = steps == Steps::kAny ? ssd_step<T, S, Steps::kAny> : ssd_step<T, S, Steps::kOne>;
          if (steps == Steps::kPlain) kernel = ssd_step<T, S, Steps::kPlain>;
        }
      }
      launch(kernel, params.parts.grid(params), call.device, params);
    });
  });
}

const Register<step> kStep("ssd_step");

}  // namespace
}  // namespace jax_ssm::ssd
