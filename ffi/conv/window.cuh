// What a thread holds for its few neighbouring channels: the filter, and the window of the last inputs.
#pragma once

#include "common/any_vector.cuh"
#include "common/math.cuh"
#include "conv/params.h"

namespace jax_ssm::conv {

// A thread has `kSize` channels, and registers for any width up to `kWidth`.
template <typename Element, int kMostTaps, int kChannels>
struct Shape {
  using T = Element;
  static constexpr int kWidth = kMostTaps, kPast = kMostTaps - 1, kSize = kChannels;
};

// Calls `f` with the call's shape: 8 bytes of channels a thread if the arrays are aligned and there are at most 4 taps,
// as in published models, and otherwise one channel a thread.
template <typename F, typename... Arrays>
void dispatch_shape(const Inputs& in, F&& f, const Arrays&... others) {
  dispatch(in.x.dtype, [&]<typename T>(T) {
    using Common = Shape<T, 4, 8 / sizeof(T)>;
    const bool aligned = in.channels % Common::kSize == 0 && in.stride % Common::kSize == 0 &&
                         start_aligned(Common::kSize, in.x, in.weight, in.bias, in.state, others...);
    if (aligned && in.width <= Common::kWidth) return f(Common{});
    f(Shape<T, kMaxWidth, 1>{});
  });
}

// The element of a state [row, k - 1, d] that holds the input `back` positions before the next token.
__device__ __forceinline__ int64_t state_index(const Inputs& in, int row, int back, int channel) {
  return (int64_t{row} * (in.width - 1) + (in.width - 1 - back)) * in.channels + channel;
}

template <typename S>
struct Filter {
  float taps[S::kWidth][S::kSize];  // taps[back] weighs the input `back` positions before the token
  float bias[S::kSize];

  struct Loaded {
    AnyVector<S::kSize> taps[S::kWidth] = {}, bias = {};

    __device__ __forceinline__ Loaded(const Inputs& in, int channel) {
#pragma unroll
      for (int back = 0; back < S::kWidth; ++back) {
        const int64_t index = int64_t{in.width - 1 - back} * in.channels + channel;
        if (back < in.width) taps[back] = AnyVector<S::kSize>::load(in.weight, index);
      }
      if (in.bias) bias = AnyVector<S::kSize>::load(in.bias, channel);
    }
  };

  __device__ __forceinline__ Filter(const Inputs& in, const Loaded& loaded) {
#pragma unroll
    for (int back = 0; back < S::kWidth; ++back) loaded.taps[back].to(in.weight.dtype, taps[back]);
    loaded.bias.to(in.bias.dtype, bias);
  }
};

template <typename S>
struct Window {
  float inputs[S::kWidth][S::kSize] = {};  // inputs[back] came `back` positions before the newest

  Window() = default;

  // The window that a sequence starts from.
  __device__ __forceinline__ Window(const Inputs& in, const Sequence& sequence, int channel) {
    AnyVector<S::kSize> loaded[S::kPast] = {};
#pragma unroll
    for (int back = 0; back < S::kPast; ++back) {
      const int64_t index = state_index(in, sequence.read, back + 1, channel);
      if (sequence.read >= 0 && back + 1 < in.width) loaded[back] = AnyVector<S::kSize>::load(in.state, index);
    }
#pragma unroll
    for (int back = 0; back < S::kPast; ++back) {
      loaded[back].to(in.state.dtype, inputs[back]);
#pragma unroll
      for (int c = 0; c < S::kSize; ++c) inputs[back][c] = sequence.read >= 0 ? inputs[back][c] : sequence.blank();
    }
  }

  __device__ __forceinline__ void push(const Vector<typename S::T, S::kSize>& x) {
#pragma unroll
    for (int back = S::kPast; back > 0; --back) {
#pragma unroll
      for (int c = 0; c < S::kSize; ++c) inputs[back][c] = inputs[back - 1][c];
    }
    x.to(inputs[0]);
  }

  // The newest token's output before the activation. Only the inputs for which `sees(back)` count.
  template <typename Sees>
  __device__ __forceinline__ void convolve(const Filter<S>& filter, Sees sees, float* sums) const {
#pragma unroll
    for (int c = 0; c < S::kSize; ++c) sums[c] = fmaf(filter.taps[0][c], inputs[0][c], filter.bias[c]);
#pragma unroll
    for (int back = 1; back < S::kWidth; ++back) {
      if (!sees(back)) continue;
#pragma unroll
      for (int c = 0; c < S::kSize; ++c) sums[c] = fmaf(filter.taps[back][c], inputs[back][c], sums[c]);
    }
  }

  __device__ __forceinline__ void store(const Inputs& in, const Floats& state, int row, int channel) const {
#pragma unroll
    for (int back = 0; back < S::kPast; ++back) {
      if (back + 1 < in.width) AnyVector<S::kSize>::store(state, state_index(in, row, back + 1, channel), inputs[back]);
    }
  }
};

// A thread's channels of an array [token, stride].
template <typename S>
struct Column {
  using Value = Vector<typename S::T, S::kSize>;
  char* top;
  uint32_t row_bytes;

  __device__ __forceinline__ Column(const Floats& array, int stride, int channel)
      : top(static_cast<char*>(array.data) + channel * sizeof(typename S::T)),
        row_bytes(stride * sizeof(typename S::T)) {}

  __device__ __forceinline__ Value& operator[](uint32_t token) const {
    return *reinterpret_cast<Value*>(top + uint64_t{token} * row_bytes);
  }
};

template <typename S>
__device__ __forceinline__ Vector<typename S::T, S::kSize> activate(const Inputs& in, float* sums) {
  if (in.silu) {
#pragma unroll
    for (int c = 0; c < S::kSize; ++c) sums[c] = silu(sums[c]);
  }
  return Vector<typename S::T, S::kSize>::from(sums);
}

}  // namespace jax_ssm::conv
