// What the fused kernels of Mamba-2 and Gated DeltaNet share: a block convolves one head's inputs, and then advances
// its state. The inputs are the head's x and its group's B and C, which for the delta rule are v, k and q.
#pragma once

#include <string>

#include "common/launch.cuh"
#include "recurrent/matrix_state.cuh"

namespace jax_ssm::mixer {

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

struct Convolution {
  int width;  // k
  Source sources[3];
  Floats windows;  // [m, k - 1, head, p + 2n], updated in place
};

// `B` and `C` are the names of those operands.
inline Convolution convolution_of(const Call& call, const std::string& B, const std::string& C) {
  const auto source = [&](const std::string& name) -> Source {
    return {call.operand(name).floats(), call.operand(name + "_kernel").floats(),
            call.operand(name + "_bias").floats()};
  };
  return {call.operand("x_kernel").dim(0), {source("x"), source(B), source(C)}, call.result("conv_state").floats()};
}

// Where one of a head's p + 2n channels lies among those of its source.
struct ChannelPlace {
  int source, channel, channels;
};

__device__ __forceinline__ ChannelPlace channel_place(const StateParams& params, int head, int c) {
  const int source = (c >= params.p) + (c >= params.p + params.n);
  const int within = source ? c - params.p - (source - 1) * params.n : c;
  return {source, (source ? head / params.by_heads_of_group * params.n : head * params.p) + within,
          source ? params.groups * params.n : params.heads * params.p};
}

// The place of that channel in `Convolution::windows`.
__device__ __forceinline__ int64_t window_offset(const StateParams& params, const Convolution& convolution, int slot,
                                                 int tap, int head, int c) {
  const int w = params.p + 2 * params.n, stride = params.heads * w;
  return flat(slot, (convolution.width - 1) * stride, tap * stride + head * w + c);
}

// The convolution of channel `c` of a head's p + 2n. The first `kTaps - k` taps are unused.
template <typename T, int kTaps>
class Channel {
 public:
  const bool exists;

  __device__ __forceinline__ Channel(const StateParams& params, const Convolution& convolution, int head,
                                     int c = threadIdx.x)
      : exists(c < params.p + 2 * params.n), params_(params), convolution_(convolution), head_(head), c_(c) {
    const ChannelPlace own = channel_place(params, head, c);
    source_ = convolution.sources[own.source];
    place = own.source ? kMaxSize + c - params.p : c;
    channel_ = own.channel, channels_ = own.channels;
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
        stored.window[i] = Element<T>::load(convolution_.windows, offset(sequence.read, i), used && sequence.read >= 0);
    }
    return stored;
  }

  __device__ __forceinline__ void start(const Sequence& sequence, const Stored& stored) {
    bias_ = stored.bias.value(source_.bias);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      weights_[i] = stored.weights[i].value(source_.kernel);
      if (i < kTaps - 1)
        window_[i] = sequence.read < 0 ? sequence.blank() : stored.window[i].value(convolution_.windows);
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
      if (tap(i) >= 0) Element<T>::store(convolution_.windows, offset(slot, i), window_[i]);
    }
  }

  int place;  // of the output in shared memory

 private:
  __device__ __forceinline__ int tap(int i) const { return i - (kTaps - convolution_.width); }

  __device__ __forceinline__ int64_t offset(int slot, int i) const {
    return window_offset(params_, convolution_, slot, tap(i), head_, c_);
  }

  const StateParams& params_;
  const Convolution& convolution_;
  const int head_, c_;
  Source source_;
  int channel_, channels_;
  float weights_[kTaps], bias_, window_[kTaps - 1];
};

// The template arguments of a fused kernel. `S` is the type of the state. A `T` other than void marks the common case,
// with nothing left to decide at run time: one token, a state that the block holds whole, float32 weights in the
// recurrence, and all else of type `T`.
template <typename T, typename S, int kTaps>
struct Form {};

// Whether a call has one token, at most 4 taps, and a convolution that is all in the type of x.
inline bool is_common(const StateParams& params, const Convolution& convolution) {
  bool common = params.sequences.steps() != Steps::kAny && convolution.width <= 4;
  for (const Source& source : convolution.sources) common &= have_type(params.x.dtype, source.kernel, source.bias);
  return common && have_type(params.x.dtype, convolution.windows);
}

// Calls `f` with the Form and the grid for a call. `usual_types` says whether the operands that are not in `params` or
// `convolution` have the types of the common case.
template <typename F>
void dispatch_form(const StateParams& params, const Convolution& convolution, bool usual_types, Pdl pdl, F&& f) {
  const int lanes = ceil_div(params.p, kStateRows) << params.thread_group_bits;
  const auto run = [&](auto form, int most_lanes) {
    const int threads = std::max(params.p + 2 * params.n, std::min(lanes, most_lanes));
    const int64_t blocks = int64_t{params.sequences.count()} * params.heads;
    f(form, Grid{.blocks = blocks, .threads = 32 * ceil_div(threads, 32), .starts_early = pdl.starts_early});
  };

  const bool common = usual_types && lanes <= kMaxThreads && is_common(params, convolution);
  dispatch_state(params, [&]<typename S>(S*) {
    dispatch(params.x.dtype, [&]<typename T>(T) {
      if constexpr (std::is_same_v<S, float> || std::is_same_v<S, T>) {
        if (common) return run(Form<T, S, 4>{}, kMaxThreads);
      }
      if constexpr (!std::is_void_v<S>) {
        if (convolution.width <= 4) return run(Form<void, S, 4>{}, kLoopThreads);
      }
      run(Form<void, void, 8>{}, kLoopThreads);
    });
  });
}

}  // namespace jax_ssm::mixer
