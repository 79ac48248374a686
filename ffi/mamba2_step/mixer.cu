// The convolution and the scan of a Mamba-2 layer in one kernel, token by token, for decoding.
#include "mamba2_step/mixer.h"

#include <string>

#include "common/launch.cuh"
#include "common/ptx/pdl.cuh"
#include "recurrent/ssd_state.cuh"

namespace jax_ssm::mixer {
namespace {

constexpr int kMaxSize = 256;  // of p and n
constexpr int kMaxThreads = 1024;
constexpr int kMaxChannels = 3 * kMaxSize;
constexpr int kLoopThreads = 512;  // the general kernel covers a larger state in several passes over the tokens

// One of x, B and C, whose channels are [head, p] or [group, n].
struct Source {
  Floats tokens;  // [token, channel]
  Floats kernel;  // [k, channel]
  Floats bias;    // [channel]
};

struct Params : StepParams {
  Floats A_log;  // [head]
  int width;     // k
  Source sources[3];
  Floats windows;  // [m, k - 1, head, p + 2n], updated in place
  Pdl pdl;
};

// The convolution of this thread's channel. The first `kTaps - k` taps are unused.
template <typename T, int kTaps>
class Channel {
 public:
  const bool exists;

  __device__ __forceinline__ Channel(const Params& params, int head)
      : exists(threadIdx.x < params.p + 2 * params.n), params_(params), head_(head) {
    const int c = threadIdx.x, part = (c >= params.p) + (c >= params.p + params.n);
    const int within = part ? c - params.p - (part - 1) * params.n : c;
    source_ = params.sources[part];
    place = part ? kMaxSize + c - params.p : c;
    channels_ = part ? params.groups * params.n : params.heads * params.p;
    channel_ = (part ? head / params.by_heads_of_group * params.n : head * params.p) + within;
  }

  struct Stored {
    Element<T> weights[kTaps], bias, window[kTaps - 1];
  };

  // Starts the loads, which `start` waits for.
  __device__ __forceinline__ Stored fetch(const Sequence& sequence) const {
    Stored stored;
    stored.bias = Element<T>::load(source_.bias, channel_, exists && source_.bias);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const bool used = exists && tap(i) >= 0;
      stored.weights[i] = Element<T>::load(source_.kernel, flat(tap(i), channels_, channel_), used);
      if (i < kTaps - 1)
        stored.window[i] = Element<T>::load(params_.windows, offset(sequence.read, i), used && sequence.read >= 0);
    }
    return stored;
  }

  __device__ __forceinline__ void start(const Sequence& sequence, const Stored& stored) {
    bias_ = stored.bias.value(source_.bias);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      weights_[i] = stored.weights[i].value(source_.kernel);
      if (i < kTaps - 1) window_[i] = sequence.read < 0 ? sequence.blank() : stored.window[i].value(params_.windows);
    }
  }

  __device__ __forceinline__ Element<T> input(int token) const {
    return Element<T>::load(source_.tokens, flat(token, channels_, channel_), exists);
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) window_[i] = 0.f;
  }

  // The output is rounded to the type of x, as it is when the convolution is an op of its own.
  __device__ __forceinline__ float advance(Element<T> input) {
    const float newest = input.value(params_.x);
    float sum = bias_;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const float value = i < kTaps - 1 ? window_[i] : newest;
      if (tap(i) >= 0) sum = fmaf(weights_[i], value, sum);
      if (i > 0) window_[i - 1] = value;
    }
    return Element<T>::rounded(params_.x, silu(sum));
  }

  // Stores nothing if `slot` is kNoRow.
  __device__ __forceinline__ void store(int slot) const {
    if (slot < 0 || !exists) return;
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      if (tap(i) >= 0) Element<T>::store(params_.windows, offset(slot, i), window_[i]);
    }
  }

  int place;  // of the output in shared memory

 private:
  __device__ __forceinline__ int tap(int i) const { return i - (kTaps - params_.width); }

  __device__ __forceinline__ int64_t offset(int slot, int i) const {
    const int w = params_.p + 2 * params_.n, stride = params_.heads * w;
    return flat(slot, (params_.width - 1) * stride, tap(i) * stride + head_ * w + threadIdx.x);
  }

  const Params& params_;
  const int head_;
  Source source_;
  int channel_, channels_;
  float weights_[kTaps], bias_, window_[kTaps - 1];
};

// Grid: a block for each head of each sequence.
// Warps: all alike. Each of the first p + 2n threads convolves one channel of x, B or C. After a barrier, each thread
//   advances its part of the state, which it holds in registers.
// Shared memory: two stages of one token's convolved x, B and C.
//
// `S` is the type of the state. A `T` other than void marks the common case, with nothing left to decide at run time:
// one token, a state that the block holds whole, float32 weights in the scan, and all else of type `T`.
template <typename T, typename S, int kTaps>
__global__ void __launch_bounds__(std::is_void_v<T> ? kMaxChannels : kMaxThreads)
    mamba2_step_mixer(const __grid_constant__ Params params) {
  constexpr bool kOnePass = !std::is_void_v<T>;
  using Weight = std::conditional_t<kOnePass, float, void>;
  // x starts at 0, B at kMaxSize, and C right after B. Tokens alternate between the stages, so each needs one barrier.
  __shared__ __align__(16) float convolved[2][kMaxChannels];
  const int index = blockIdx.x / params.by_heads, head = blockIdx.x - index * params.heads;
  const Sequences sequences = params.sequences.known<kOnePass ? Steps::kOne : Steps::kAny>();
  const Sequence sequence = params.sequence(sequences, index);
  Channel<T, kTaps> channel(params, head);
  const int rows = (blockDim.x >> params.thread_group_bits) * kStateRows;
  int stage = 0;
  if (params.pdl.launches_dependents) ptx::pdl_launch_dependents();

#pragma unroll 1
  for (int first_row = 0; kOnePass || first_row < params.p; first_row += rows) {
    StatePart<S> state(params, head, first_row);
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

      Columns<float, StatePart<S>::kPiece, 2> B_and_C;
      B_and_C.load({convolved[stage]}, kMaxSize, 2, params.n, params.thread_group_bits);
      float BC[2 * kStateColumns];
      B_and_C.to(BC);
      const float x = row < params.p ? convolved[stage][row] : 0.f;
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
  if (threadIdx.x < params.p) params.clear_padding(sequences, index, sequence, head, threadIdx.x);
}

Source source_of(const Call& call, const std::string& name) {
  return {call.operand(name).floats(), call.operand(name + "_kernel").floats(), call.operand(name + "_bias").floats()};
}

}  // namespace

void serve(const Call& call, Pdl pdl) {
  const Params params = {step_params_of(call),
                         call.operand("A_log").floats(),
                         call.operand("x_kernel").dim(0),
                         {source_of(call, "x"), source_of(call, "B"), source_of(call, "C")},
                         call.result("conv_state").floats(),
                         pdl};
  const int lanes = ceil_div(params.p, kStateRows) << params.thread_group_bits;
  const auto run = [&](auto kernel, int most_lanes) {
    const int threads = std::max(params.p + 2 * params.n, std::min(lanes, most_lanes));
    const int64_t blocks = int64_t{params.sequences.count()} * params.heads;
    launch(kernel, {.blocks = blocks, .threads = 32 * ceil_div(threads, 32), .starts_early = pdl.starts_early},
           call.device, params);
  };

  if (params.sequences.offsets) clear_padding(params.sequences, call.result("y"), call.device);
  bool common = params.sequences.steps() != Steps::kAny && lanes <= kMaxThreads &&
                have_type(params.x.dtype, params.dt, params.windows) &&
                have_type(DType::kFloat32, params.A_log, params.dt_bias, params.D);
  for (const Source& source : params.sources) common &= have_type(params.x.dtype, source.kernel, source.bias);
  dispatch_state(params, [&]<typename S>(S*) {
    dispatch(params.x.dtype, [&]<typename T>(T) {
      if constexpr (std::is_same_v<S, float> || std::is_same_v<S, T>) {
        if (params.width <= 4 && common) return run(mamba2_step_mixer<T, S, 4>, kMaxThreads);
      }
      if constexpr (!std::is_void_v<S>) {
        if (params.width <= 4) return run(mamba2_step_mixer<void, S, 4>, kLoopThreads);
      }
      run(mamba2_step_mixer<void, void, 8>, kLoopThreads);
    });
  });
}

namespace {

void step(const Call& call) { serve(call, {}); }

const Register<step> kStep("mamba2_step_mixer");

}  // namespace
}  // namespace jax_ssm::mixer
