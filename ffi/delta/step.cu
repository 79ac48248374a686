// `gated_delta_rule` token by token, for decoding. docs/kernels/decode.md describes it.
#include "common/launch.cuh"
#include "recurrent/delta_state.cuh"
#include "recurrent/head_parts.cuh"

namespace jax_ssm::delta_recurrent {
namespace {

struct Params : StateParams {
  Floats q, k;             // [token, group, n], in the type of x
  Floats log_decay, beta;  // [token, head]
  float scale;
  bool normalize;
  HeadParts parts{*this};
};

// What a thread needs of one token.
template <typename T, int kPiece>
struct Token {
  int index;
  Element<T> x;
  Element<> log_decay, beta;
  Columns<T, kPiece> k, q;

  __device__ __forceinline__ void load(const Params& params, int token, int head, int row) {
    const int64_t of_head = flat(token, params.heads, head);
    const int64_t of_group = flat(token, params.groups * params.n, head / params.by_heads_of_group * params.n);
    index = token;
    k.load(params.k, of_group, 1, params.n, params.thread_group_bits);
    q.load(params.q, of_group, 1, params.n, params.thread_group_bits);
    log_decay = Element<>::load(params.log_decay, of_head, bool{params.log_decay});
    beta = Element<>::load(params.beta, of_head);
    x = Element<T>::load(params.x, params.place(token, head, row), row < params.p);
  }
};

// Grid: a block for each sequence, head, and part of the head's rows. The rule treats each row of a state apart.
// Warps: all alike. A thread group keeps four rows of the state in registers, and normalises its own copy of the key
//   and the query. No warp waits for another, so a token's loads are all in flight together with the state's.
// Shared memory: none.
//
// `T` is the type of x, q and k, and `S` that of the state. The kernels for one token have no loop.
template <typename T, typename S, Steps kSteps>
__global__ void __launch_bounds__(HeadParts::kMaxThreads) delta_recurrent(const Params params) {
  constexpr bool kOneToken = kSteps != Steps::kAny;
  const HeadParts::Part part = params.parts.own(params);
  const int index = part.index, head = part.head;
  const Sequences sequences = params.sequences.known<kSteps>();
  const Sequence sequence = params.sequence(sequences, index);
  StatePart<S> state(params, head, part.first_row(params));
  const int row = state.own_row();

  const auto stored = state.fetch(sequence);
  Token<T, StatePart<S>::kPiece> token = {};
  if (kOneToken || sequence.length > 0) token.load(params, sequence.token(0), head, row);
  state.start(stored);

  int slot = sequence.write;
#pragma unroll 1
  for (int position = 0; position < sequence.length; ++position) {
    if (position > 0) {
      token.load(params, sequence.token(position), head, row);
      if (sequence.fresh(position)) state.clear();
    }
    KeyAndQuery vectors;
    token.k.to(vectors.key());
    token.q.to(vectors.query());
    if (params.normalize) vectors.normalize(params.thread_group_bits);
    const float decay = ptx::exp2(kLog2E * token.log_decay.value(params.log_decay));
    const float y =
        params.scale * vectors.advance(state, decay, token.beta.value(params.beta), token.x.value(params.x));
    if (state.writes_output()) Element<T>::store(params.y, params.place(token.index, head, row), y);
    if (sequences.write_each) slot = sequences.write_after(token.index);
    if (kOneToken) break;
    if (sequences.write_each && position + 1 < sequence.length) state.store(slot);
  }
  state.store(slot);
  if (state.writes_output()) params.clear_padding(sequences, index, sequence, head, row);
}

void step(const Call& call) {
  const Buffer k = call.operand("k");
  const Params params = {state_params_of(call, k),
                         call.operand("q").floats(),
                         k.floats(),
                         call.operand("log_decay").floats(),
                         call.operand("beta").floats(),
                         call.real("scale"),
                         call.flag("normalize")};
  if (params.sequences.offsets) clear_padding(params.sequences, call.result("y"), call.device);
  dispatch_state(params, [&]<typename S>(S*) {
    dispatch(params.x.dtype, [&]<typename T>(T) {
      auto kernel = delta_recurrent<void, void, Steps::kAny>;
      if constexpr (std::is_same_v<S, float> || std::is_same_v<S, T>) {
        if (start_aligned(StatePart<S>::kPiece, params.q, params.k)) {
          const bool one_token = params.sequences.steps() != Steps::kAny;
          kernel = one_token ? delta_recurrent<T, S, Steps::kOne> : delta_recurrent<T, S, Steps::kAny>;
        }
      }
      launch(kernel, params.parts.grid(params), call.device, params);
    });
  });
}

const Register<step> kStep("delta_recurrent");

}  // namespace
}  // namespace jax_ssm::delta_recurrent
