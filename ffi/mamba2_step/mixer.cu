// The convolution and the scan of a Mamba-2 layer in one kernel, token by token, for decoding.
#include "mamba2_step/mixer.h"

#include "common/ptx/pdl.cuh"
#include "common/uniform.cuh"
#include "mamba2_step/params.cuh"

namespace jax_ssm::mixer {
namespace {

// Grid: a block for each head of each sequence. With `kPairs` it has two heads, each in half of its threads.
// Warps: all alike. Each of the first p + 2n threads convolves one channel of x, B or C. After a barrier, each thread
//   advances its part of the state, which it holds in registers.
// Shared memory: two stages of one token's convolved x, B and C.
//
// Form explains the template's other arguments.
template <typename T, typename S, int kTaps, bool kPairs = false>
__global__ void __launch_bounds__(std::is_void_v<T> ? kMaxChannels : kMaxThreads)
    mamba2_step_mixer(const __grid_constant__ Params params) {
  constexpr bool kOnePass = !std::is_void_v<T>;
  using Weight = std::conditional_t<kOnePass, float, void>;
  // x starts at 0, B at kMaxSize, and C right after B. Tokens alternate between the stages, so each needs one barrier.
  __shared__ __align__(16) float convolved[2][kMaxChannels];
  static_assert(kOnePass || !kPairs, "a single token leaves the second stage to the second head");
  const int threads = kPairs ? blockDim.x / 2 : blockDim.x,
            half = kPairs ? uniform(static_cast<int>(threadIdx.x) >= threads ? 1 : 0) : 0;
  const int thread = threadIdx.x - half * threads, job = kPairs ? 2 * blockIdx.x + half : blockIdx.x;
  const int index = job / params.by_heads, head = job - index * params.heads;
  const Sequences sequences = params.sequences.known<kOnePass ? Steps::kOne : Steps::kAny>();
  const Sequence sequence = params.sequence(sequences, index);
  Channel<T, kTaps> channel(params, params.convolution, head, thread);
  const int rows = (threads >> params.thread_group_bits) * kStateRows;
  int stage = half;
  if (params.pdl.launches_dependents) ptx::pdl_launch_dependents();

#pragma unroll 1
  for (int first_row = 0; kOnePass || first_row < params.p; first_row += rows) {
    StatePart<S> state(params, head, first_row - half * rows);
    const int row = state.own_row();
    const auto stored_state = state.fetch(sequence);
    const auto stored_channel = channel.fetch(sequence);
    const auto A_log = Element<Weight>::load(params.A_log, head);
    const auto dt_bias = Element<Weight>::load(params.dt_bias, head, bool{params.dt_bias});
    const auto skip_weight = params.skip_weight<Weight>(head, row);
    int token, slot = sequence.write;
    Element<T> input, dt;
    const auto fetch = [&](int position) {
      if (!kOnePass && position >= sequence.length) return;
      token = sequence.token(position);
      input = channel.input(token);
      dt = Element<T>::load(params.dt, flat(token, params.heads, head));
    };
    if (params.pdl.starts_early) ptx::pdl_wait();
    fetch(0);
    channel.start(sequence, stored_channel);
    state.start(stored_state);
    const float rate = -kLog2E * expf(A_log.value(params.A_log));
    const float bias = dt_bias.value(params.dt_bias), D = skip_weight.value(params.D);
    // Every pass starts from the window in memory, so only the last may overwrite it.
    const bool last_pass = kOnePass || first_row + rows >= params.p;

#pragma unroll 1
    for (int position = 0; position < sequence.length; ++position, stage ^= 1) {
      if (position > 0 && sequence.fresh(position)) {
        channel.clear();
        state.clear();
      }
      if (channel.exists) convolved[stage][channel.place] = channel.advance(input);
      const float delta = step_size(params.step_size, dt.value(params.dt) + bias);
      const float decay = ptx::exp2(rate * delta);
      const int current = token;
      if (!kOnePass) fetch(position + 1);
      __syncthreads();

      const float x = row < params.p ? convolved[stage][row] : 0.f;
      Columns<float, StatePart<S>::kPiece, 2> B_and_C;
      B_and_C.load({convolved[stage]}, kMaxSize, 2, params.n, params.thread_group_bits);
      float BC[2 * kStateColumns];
      B_and_C.to(BC);
      float y = state.advance(decay, delta * x, BC, BC + kStateColumns);
      if (params.D) y = fmaf(D, x, y);
      if (state.writes_output()) Element<T>::store(params.y, params.place(current, head, row), y);
      if (sequences.write_each) slot = sequences.write_after(current);
      if (kOnePass) break;
      if (sequences.write_each && position + 1 < sequence.length) {
        state.store(slot);
        if (last_pass) channel.store(slot);
      }
    }
    state.store(slot);
    if (last_pass) channel.store(slot);
    if (kOnePass) break;
  }
  if (thread < params.p) params.clear_padding(sequences, index, sequence, head, thread);
}

}  // namespace

void serve(const Call& call, Pdl pdl) {
  const Params params = {step_params_of(call), call.operand("A_log").floats(), convolution_of(call, "B", "C"), pdl};
  if (params.sequences.offsets) clear_padding(params.sequences, call.result("y"), call.device);
  const bool usual_types =
      have_type(params.x.dtype, params.dt) && have_type(DType::kFloat32, params.A_log, params.dt_bias, params.D);
  if (serve_with_backlog(params, usual_types, call)) return;
  dispatch_form(params, params.convolution, usual_types, pdl,
                [&]<typename T, typename S, int kTaps>(Form<T, S, kTaps>, Grid grid) {
                  // A block of the output projection needs a whole multiprocessor. Pairs leave it more on which to
                  // start early.
                  if constexpr (!std::is_void_v<T> && std::is_same_v<S, float>) {
                    if (pdl.launches_dependents && grid.blocks <= call.device.multiprocessors &&
                        params.heads % 2 == 0 && 2 * grid.threads <= kMaxThreads) {
                      grid.blocks /= 2, grid.threads *= 2;
                      return launch(mamba2_step_mixer<T, S, kTaps, true>, grid, call.device, params);
                    }
                  }
                  launch(mamba2_step_mixer<T, S, kTaps>, grid, call.device, params);
                });
}

namespace {

void step(const Call& call) { serve(call, {}); }

const Register<step> kStep("mamba2_step_mixer");

}  // namespace
}  // namespace jax_ssm::mixer
