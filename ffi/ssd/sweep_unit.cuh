// A unit's state in a sweep, and its ways to and from global memory.
#pragma once

#include "common/relay.cuh"
#include "ssd/sweep.cuh"

namespace jax_ssm::ssd {

template <typename T, int kSlices>
struct Unit {
  const Pass& pass;
  int head, first_row;  // rows of the state are columns of the inputs and outputs
  int in_checkpoint;    // of this lane's first octet, in a slice of a head

  __device__ __forceinline__ Unit(const Pass& pass, int unit) : pass(pass) {
    const Extents& extents = pass.params.extents;
    head = unit / extents.p_slices();
    first_row = unit % extents.p_slices() * kTile;
    in_checkpoint = hold((first_row + strip_row() + block_row(0)) * kTile + octet_column(0));
  }

  // D for one of this lane's two rows of the state. Only the first pass adds it.
  __device__ __forceinline__ float skip(int i) const {
    const SweepParams& params = pass.params;
    const int row = first_row + strip_row() + block_row(i);
    if (!params.skip || pass.first_slice > 0 || row >= params.extents.state_p) return 0.f;
    return params.skip[params.skip_per_channel ? head * params.extents.state_p + row : head];
  }

  // Calls f(in registers, in memory) for each of this lane's elements of one row of an array of states.
  template <typename F>
  __device__ __forceinline__ void match(Strip<float> (&state)[kSlices], const Floats& array, int row, F f) const {
    const Extents& extents = pass.params.extents;
    const int top = first_row + strip_row() + block_row(0), left = pass.first_slice * kTile + block_column(0);
    const int64_t first = ((int64_t{row} * extents.heads + head) * extents.state_p + top) * extents.state_n + left;
    const auto in_type = [&]<typename S>(S) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        S* elements = static_cast<S*>(array.data) + first + 8 * i * extents.state_n;
        const int count = top + 8 * i < extents.state_p ? extents.state_n - left : 0;
#pragma unroll
        for (int j = 0; j < 8 * kSlices; ++j) {
          if (8 * j < count) f(state[j / 8].pair(j % 8, i).x, elements[8 * j]);
          if (8 * j + 1 < count) f(state[j / 8].pair(j % 8, i).y, elements[8 * j + 1]);
        }
      }
    };
    array.dtype == DType::kFloat32 ? in_type(float{}) : in_type(uint16_t{});
  }

  __device__ __forceinline__ void load_state(Strip<float> (&state)[kSlices], const Floats& array, int row) const {
    // All loads start before any is converted.
    match(state, array, row, []<typename S>(float& value, const S& stored) {
      value = sizeof(S) == 4 ? float(stored) : __uint_as_float(stored);
    });
    if (array.dtype == DType::kFloat32) return;
    each_element(state, [&](float& value) {
      const uint32_t bits = __float_as_uint(value);
      value = array.dtype == DType::kBfloat16 ? unpack<bfloat16>(bits).x : unpack<float16>(bits).x;
    });
  }

  __device__ __forceinline__ void store_state(Strip<float> (&state)[kSlices], const Floats& array, int row) const {
    match(state, array, row, [&]<typename S>(float& value, S& stored) {
      if constexpr (sizeof(S) == 4) {
        stored = value;
      } else {
        stored = array.dtype == DType::kBfloat16 ? pack<bfloat16>({value, 0.f}) : pack<float16>({value, 0.f});
      }
    });
  }

  template <typename F>
  __device__ __forceinline__ static void each_element(Strip<float> (&state)[kSlices], F f) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s)
      for_each_pair([&](int j, int i) { f(state[s].pair(j, i).x), f(state[s].pair(j, i).y); });
  }

  // Passes the registers, as they are, from a job's first half to its second.
  __device__ __forceinline__ void relay(Strip<float> (&state)[kSlices], int job, int carrier, bool gives) const {
    const Halves& halves = pass.params.halves;
    const int warp = (job * kMaxCarriers + carrier) * 4 + strip_row() / 16;
    float4* quads = halves.states + warp * kSlices * 8 * 32 + lane_id();
    if (!gives) await({halves.flags}, warp);
#pragma unroll
    for (int j = 0; j < 8 * kSlices; ++j) {
      float2 &upper = state[j / 8].pair(j % 8, 0), &lower = state[j / 8].pair(j % 8, 1);
      if (gives) {
        quads[32 * j] = {upper.x, upper.y, lower.x, lower.y};
      } else {
        const float4 quad = __ldcg(quads + 32 * j);
        upper = {quad.x, quad.y}, lower = {quad.z, quad.w};
      }
    }
    if (gives) hand_on({halves.flags}, warp);
  }

  __device__ __forceinline__ void store_checkpoint(const Strip<T> (&state)[kSlices], int chunk) const {
    const Extents& extents = pass.params.extents;
    T* rows = static_cast<T*>(pass.params.checkpoints) + checkpoint_offset(extents, chunk, head, 0, pass.first_slice) +
              in_checkpoint;
#pragma unroll
    for (int s = 0; s < kSlices; ++s, rows += extents.p * kTile) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (in_checkpoint >= (extents.p - 8 * i) * kTile) continue;
#pragma unroll
        for (int half = 0; half < 2; ++half) store_whole(octet(state[s], half, i), rows + 8 * i * kTile + 32 * half);
      }
    }
  }
};

}  // namespace jax_ssm::ssd
