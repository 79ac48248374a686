// Reads q, k and v through their Affine and RoPE.
#pragma once

#include "attention/rope.cuh"
#include "attention/rows.cuh"

namespace jax_ssm::attention {

// Eight features of one head of one new token.
struct Place {
  int token, head, feature;
};

__device__ __forceinline__ int64_t input_offset(const Params& p, int name, const Row& row, Place at) {
  return flat((row.first + at.token) * p.inputs[name].heads + at.head, p.head_size, at.feature);
}

__device__ __forceinline__ int position_of(const Params& p, const Row& row, int token) {
  return p.rope.positions ? p.rope.positions[row.first + token] : row.past + token;
}

__device__ __forceinline__ Features load_affine(const Params& p, int name, const Row& row, Place at) {
  const Input& input = p.inputs[name];
  Features x = load_features(input.data, input.stored, input_offset(p, name, row, at));
  if (input.scale || input.bias || input.gain) {
#pragma unroll 1
    for (int step = 0; step < 3; ++step) {
      const Broadcast& term = step == 0 ? input.scale : step == 1 ? input.bias : input.gain;
      if (!term) continue;
      const Floats array{term.data, term.dtype};
      const int64_t first = term.offset(row.id, 0, at.head, at.feature);
      const Features y = term.strides[3] ? load_features(term.data, term.dtype, first)
                                         : Features::of([value = array[first]](int) { return value; });
      x = Features::of([&](int i) { return step == 1 ? x.at[i] + y.at[i] : x.at[i] * y.at[i]; });
    }
  }
  return rounded(x, input.dtype);
}

// An input's features as attention takes them. The whole warp must call it; a lane that is not `present` gets 0.
__device__ __forceinline__ Features read_input(const Params& p, int name, const Row& row, Place at,
                                               const Rotation<false>& rotation, bool present) {
  const Features x = present ? load_affine(p, name, row, at) : Features{};
  if (p.rope.pairs == 0 || name == kValue) return x;
  const Features turned = rounded(rotation.rotate(x), p.inputs[name].dtype);
  return present ? turned : x;
}

// A new key or value, divided by the scale of an 8-bit cache.
__device__ __forceinline__ Features in_cache_units(const Params& p, int name, const Features& x, int group) {
  if (!p.cache.scales[name]) return x;
  return Features::of([&, scale = p.cache.scales[name].factor(group)](int i) { return x.at[i] / scale; });
}

// The lanes that hold a head, eight features each: a power of two.
__host__ __device__ constexpr int lanes_per_head(int head_size) {
  return head_size <= 64 ? 8 : head_size <= 128 ? 16 : 32;
}

}  // namespace jax_ssm::attention
