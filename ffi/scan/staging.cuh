// Moves a chunk's tokens between global memory and the threads that serve them, a chunk ahead of the recurrence.
#pragma once

#include "scan/work.cuh"

namespace jax_ssm::scan {

using Octet = float[8];

// Calls `f` with a value of the type that a call's kernels are compiled for. In a usual call all arrays are aligned, B
// and C vary by token, and dt, z, B and C have the type of x. Cotangents and gradients have the types of what they
// belong to.
template <typename F>
void dispatch_tokens(const Inputs& in, const Plan& plan, F&& f) {
  const bool varying = !in.B.constant() && !in.C.constant();
  const bool usual = plan.aligned_tokens && plan.aligned_weights && varying &&
                     all_are(in.x.dtype, in.dt, in.z, in.B.values, in.C.values);
  usual ? dispatch(in.x.dtype, f) : f(Any{});
}

// Shared memory in which cp.async leaves up to 4 * kQuads elements for each thread. No other thread touches them, so a
// thread waits only for its own copies, and needs no barrier.
template <int kQuads>
struct StagingBuffer {
  uint4 quads[kQuads][kThreads];

  // Element `i` exists even if it is not `valid`.
  __device__ __forceinline__ void copy(int quad, const Floats& array, int64_t i, bool valid) {
    ptx::copy_async(&quads[quad][threadIdx.x], static_cast<const char*>(array.data) + i * size_of(array.dtype), valid);
  }

  // Takes `count` elements at any alignment, as float32.
  __device__ __forceinline__ void gather(const Floats& array, int64_t i, int count) {
#pragma unroll 1
    for (int quad = 0; quad < kQuads; ++quad) {
      AnyVector<1> bits[4] = {};
      unrolled<4>([&](int j) {
        if (4 * quad + j < count) bits[j] = AnyVector<1>::load(array, i + 4 * quad + j);
      });
      float values[4];
      unrolled<4>([&](int j) { bits[j].to(array.dtype, &values[j]); });
      Vector<float>::from(values).store(reinterpret_cast<float*>(&quads[quad][threadIdx.x]));
    }
  }

  __device__ __forceinline__ void words(int quad, uint32_t* words) const {
    const uint4 bits = quads[quad][threadIdx.x];
    words[0] = bits.x, words[1] = bits.y, words[2] = bits.z, words[3] = bits.w;
  }
};

// Room for 8 elements of a token.
template <typename T>
using TokenStagingBuffer = StagingBuffer<sizeof(T) == 2 ? 1 : 2>;

// An octet for each thread, or for each thread of a row, in shared memory.
template <int kOwners>
struct Octets {
  Vector<float> quads[2][kOwners];

  __device__ __forceinline__ void store(const Octet& values) {
    unrolled<2>([&](int i) { quads[i][threadIdx.x % kOwners] = Vector<float>::from(values + 4 * i); });
  }

  __device__ __forceinline__ void load(Octet& values) const {
    unrolled<2>([&](int i) { Vector<float>(quads[i][threadIdx.x % kOwners]).to(values + 4 * i); });
  }
};

// D and dt_bias of the tile, zero where absent. A barrier must follow `fill`.
struct ChannelTables {
  Octets<8> D, dt_bias;

  __device__ __forceinline__ void fill(const Inputs& in, const Work& work) {
    const int channel = threadIdx.x % kTile;
    const Floats array = threadIdx.x < kTile ? in.D : in.dt_bias;
    Octets<8>& table = threadIdx.x < kTile ? D : dt_bias;
    const float value = array && channel < work.channels ? array[work.channel + channel] : 0.f;
    reinterpret_cast<float*>(&table.quads[channel / 4 % 2][channel / 8])[channel % 4] = value;
  }
};

// This thread's 8 channels in the arrays of shape [token, d]. What is not there reads as zero.
template <typename T>
struct Columns {
  uint32_t channels, first;
  int count;
  bool aligned;

  __device__ __forceinline__ Columns(const Inputs& in, const Plan& plan, const Work& work)
      : channels(in.channels), count(work.channels - 8 * own_octet()), aligned(!kIsAny<T> || plan.aligned_tokens) {
    first = count > 0 ? work.channel + 8 * own_octet() : 0;
  }

  __device__ __forceinline__ int64_t at(Token token) const { return uint64_t{token.index()} * channels + first; }

  template <int kQuads>
  __device__ __forceinline__ void fetch(StagingBuffer<kQuads>& buffer, const Floats& array, Token token) const {
    if (!aligned) return buffer.gather(array, at(token), token.real() ? count : 0);
    const bool valid = token.real() && count > 0;
    buffer.copy(0, known<T>(array), at(token), valid);
    if (known<T>(array).dtype == DType::kFloat32) buffer.copy(kQuads - 1, known<float>(array), at(token) + 4, valid);
  }

  template <int kQuads>
  __device__ __forceinline__ void read(const StagingBuffer<kQuads>& buffer, const Floats& array, Octet& values) const {
    const DType dtype = aligned ? known<T>(array).dtype : DType::kFloat32;
    AnyVector<8> bits = {};
    buffer.words(0, bits.words);
    if (dtype == DType::kFloat32) buffer.words(kQuads - 1, bits.words + 4);
    bits.to(dtype, values);
  }

  __device__ __forceinline__ void store(const Floats& array, Token token, const Octet& values) const {
    if (!array || !token.real() || count <= 0) return;
    if (aligned) return AnyVector<8>::store(known<T>(array), at(token), values);
    unrolled<8>([&](int i) {
      if (i < count) array.store(at(token) + i, values[i]);
    });
  }
};

// This thread's 4 elements of a token's B or C. A row's first four threads have B, and the others C.
template <typename T>
struct WeightColumns {
  static constexpr bool kNarrow = sizeof(T) == 2;  // whether every thread has 8 bytes, and they lie side by side
  Floats array;
  uint32_t stride, first;
  int count;
  bool aligned, constant;

  __device__ __forceinline__ WeightColumns(const Inputs& in, const Plan& plan, const Work& work) {
    const Weights weights = own_octet() < 4 ? in.B : in.C;
    const int column = plan.column + 4 * (own_octet() % 4);
    array = known<T>(weights.values);
    stride = weights.groups * in.state_size;
    count = in.state_size - column;
    first = count > 0 ? (weights.groups > 1 ? work.group : 0) * in.state_size + column : 0;
    aligned = !kIsAny<T> || plan.aligned_weights;
    constant = kIsAny<T> && weights.constant();
    if (!kNarrow && aligned && array.dtype != DType::kFloat32) first &= ~7u;  // two threads copy the same 16 bytes
  }

  __device__ __forceinline__ void fetch(StagingBuffer<1>& buffer, Token token) const {
    if (constant) return;
    const int64_t at = uint64_t{token.index()} * stride + first;
    if constexpr (kNarrow) {
      return ptx::copy_async_narrow(reinterpret_cast<uint2*>(&buffer) + threadIdx.x,
                                    static_cast<const T*>(array.data) + at, token.real() && count > 0);
    }
    aligned ? buffer.copy(0, array, at, token.real() && count > 0) : buffer.gather(array, at, token.real() ? count : 0);
  }

  __device__ __forceinline__ float4 read(const StagingBuffer<1>& buffer) const {
    if (constant) return {1.f, 1.f, 1.f, 1.f};
    const DType dtype = aligned ? array.dtype : DType::kFloat32;
    AnyVector<4> bits;
    if constexpr (kNarrow) {
      const uint2 own = reinterpret_cast<const uint2*>(&buffer)[threadIdx.x];
      bits = {own.x, own.y};
    } else {
      buffer.words(0, bits.words);
      if (dtype != DType::kFloat32 && own_octet() % 2) bits.words[0] = bits.words[2], bits.words[1] = bits.words[3];
    }
    float values[4];
    bits.to(dtype, values);
    return {values[0], values[1], values[2], values[3]};
  }
};

// Turns dt into the step sizes of recurrent/step_size.cuh, and gives their slopes. Both are zero unless the token is
// real.
__device__ __forceinline__ void to_step_sizes(const StepSize& rule, const ChannelTables& tables, Token token,
                                              Octet& delta, Octet& slope) {
  Octet bias;
  tables.dt_bias.load(bias);
  unrolled<8>([&](int i) { delta[i] += bias[i], slope[i] = 1.f; });
  if (rule.softplus) {
    unrolled<8>([&](int i) {
      const float e = ptx::exp2(-kLog2E * fabsf(delta[i]));
      slope[i] = (delta[i] > 0.f ? 1.f : e) * ptx::reciprocal(1.f + e);
      delta[i] = fmaxf(delta[i], 0.f) + log1p_of_fraction(e);
    });
  }
  if (!token.real() || rule.low > -INFINITY || rule.high < INFINITY) {
    unrolled<8>([&](int i) {
      const bool below = delta[i]<rule.low, above = delta[i]> rule.high;
      if (!token.real() || below || above) slope[i] = 0.f;
      delta[i] = !token.real() ? 0.f : below ? rule.low : above ? rule.high : delta[i];
    });
  }
}

// Adds what earlier slices left in `sums`, and leaves the total there unless this slice is the last.
__device__ __forceinline__ void add_over_slices(const Inputs& in, const Plan& plan, float* sums, Octet& values) {
  using Floats8 = Vector<float, 8>;
  if (plan.column > 0) {
    Octet before;
    Floats8::load(sums).to(before);
    unrolled<8>([&](int i) { values[i] += before[i]; });
  }
  if (plan.column + kSlice < in.state_size) Floats8::from(values).store(sums);
}

// What the recurrence reads of a chunk, in the forward pass and in the summaries of time splits.
struct ChunkTables {
  float4 steps[kChunk][4][8];  // [token][pair][octet]: the step size and the input, of two channels
  float4 weights[kChunk][8];   // [token][quad of B, then of C]
  float4 resets[kChunk / 4];   // [token]

  __device__ __forceinline__ void fill(Token token, const Octet& delta, const Octet& input, float4 own_weights) {
    unrolled<4>([&](int j) {
      steps[own_row()][j][own_octet()] = {delta[2 * j], input[2 * j], delta[2 * j + 1], input[2 * j + 1]};
    });
    weights[own_row()][own_octet()] = own_weights;
    if (own_octet() == 0) reinterpret_cast<float*>(resets)[own_row()] = token.reset_exponent();
  }
};

__device__ __forceinline__ float part(const float4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

}  // namespace jax_ssm::scan
