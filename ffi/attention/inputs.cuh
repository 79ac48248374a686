// Reads q, k and v through their Affine and RoPE, and stores the latter two.
#pragma once

#include "attention/features.cuh"
#include "attention/rows.cuh"
#include "common/element.cuh"

namespace jax_ssm::attention {

// Eight features of one head of one new token.
struct Place {
  int token, head, feature;
};

__device__ __forceinline__ Features load_affine(const Params& p, const Input& input, int row, Place at) {
  const int64_t head = int64_t{row * p.tokens + at.token} * input.heads + at.head;
  Features x = load_features(input.data, input.stored, head * p.head_size + at.feature);
  if (input.scale || input.bias || input.gain) {
#pragma unroll 1
    for (int step = 0; step < 3; ++step) {
      const Broadcast& term = step == 0 ? input.scale : step == 1 ? input.bias : input.gain;
      if (!term) continue;
      const Floats array{term.data, term.dtype};
      const int64_t first = term.offset(row, 0, at.head, at.feature);
      const Features y = term.strides[3] ? load_features(term.data, term.dtype, first)
                                         : Features::of([value = array[first]](int) { return value; });
      x = Features::of([&](int i) { return step == 1 ? x.at[i] + y.at[i] : x.at[i] * y.at[i]; });
    }
  }
  return rounded(x, input.dtype);
}

// The cosine and sine of an angle of any size. Whole turns are dropped exactly, since fast sines are good only near 0.
__device__ __forceinline__ float2 direction(float angle) {
  constexpr double kTurnsPerRadian = 0.15915494309189533577;
  constexpr float kHigh = kTurnsPerRadian, kLow = kTurnsPerRadian - kHigh, kTurn = 1 / kTurnsPerRadian;
  const float turns = fmaf(angle, kLow, fmaf(angle, kHigh, -rintf(angle * kHigh)));
  const float reduced = kTurn * (turns - rintf(turns));
  return {__cosf(reduced), __sinf(reduced)};
}

// Rotates `x`, whose partners are `other`.
__device__ __forceinline__ Features rotate(const Rope& rope, const Features& x, const Features& other, int feature,
                                           int position) {
  const auto is_second = [&](int i) { return rope.interleaved ? i % 2 == 1 : feature + i >= rope.pairs; };
  const auto pair = [&](int i) {
    return min(rope.interleaved ? (feature + i) / 2 : feature + i - is_second(i) * rope.pairs, rope.pairs - 1);
  };
  Features cos, sin;
  if (rope.frequencies) {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) {
      const float2 turn = direction(__fmul_rn(position, rope.frequencies[pair(i)]));
      cos.at[i] = turn.x, sin.at[i] = turn.y;
    }
  } else {
    const bool inside = position >= 0 && position < rope.table_size;
    const int64_t first = inside ? int64_t{position} * rope.pairs : 0;
    const auto look_up = [&](const Floats& table) {
      return Features::of([&](int i) { return Element<>::load(table, first + pair(i)).value(table); });
    };
    cos = look_up(rope.cos), sin = look_up(rope.sin);
    if (!inside) cos = Features::of([](int) { return not_a_number(); });
  }
  return Features::of([&](int i) {
    const float turned = x.at[i] * cos.at[i] + (is_second(i) ? other.at[i] : -other.at[i]) * sin.at[i];
    return feature + i < 2 * rope.pairs ? turned : x.at[i];
  });
}

// An input's features as attention takes them. Each head's features are read by one aligned run of lanes, eight a lane
// and in order, which pass each other RoPE's partners. The whole warp must call it; a lane that is not `present` gets
// 0.
__device__ __forceinline__ Features read_input(const Params& p, int name, const Row& row, Place at, bool present) {
  const Input& input = p.inputs[name];
  const Rope& rope = p.rope;
  int position = row.past + at.token;
  if (present && rope.positions) position = rope.positions[row.id * p.tokens + at.token];
  const Features x = present ? load_affine(p, input, row.id, at) : Features{};
  if (rope.pairs == 0) return x;

  Features other;
  if (rope.interleaved) {
    other = Features::of([&](int i) { return x.at[i ^ 1]; });
  } else {
    const int lane = threadIdx.x % 32, lanes = rope.pairs / kFeatures, shift = rope.pairs % kFeatures;
    if (shift == 0) {
      const int source = at.feature < rope.pairs ? lane + lanes : lane - lanes;
      other = Features::of([&](int i) { return __shfl_sync(~0u, x.at[i], source); });
    } else {
      const Features own = x;  // indexed at run time, so it lives in local memory
      other = Features::of([&](int i) {
        const float later = __shfl_sync(~0u, own.at[(i + shift) % kFeatures], lane + lanes + (i + shift >= kFeatures));
        const float earlier = __shfl_sync(~0u, own.at[(i + kFeatures - shift) % kFeatures], lane - lanes - (i < shift));
        return at.feature + i < rope.pairs ? later : earlier;
      });
    }
  }
  if (!present || name == kValue || at.feature >= 2 * rope.pairs) return x;
  return rounded(rotate(rope, x, other, at.feature, position), input.dtype);
}

// Writes a new key's or value's features to a cell. `at.head` is the cache's group.
template <bool kMayBeBytes>
__device__ __forceinline__ void write_cell(const Params& p, int name, Features x, int cell, Place at) {
  if (cell == kNoCell) return;
  if (kMayBeBytes && p.cache.scales[name]) {
    x = Features::of([&, scale = p.cache.scales[name].factor(at.head)](int i) { return x.at[i] / scale; });
  }
  store_features<kMayBeBytes>(x, cell_array(p, name, cell), p.cache.dtype, cell_offset(p, cell, at.head) + at.feature);
}

// The lanes that hold a head, eight features each: a power of two.
__host__ __device__ constexpr int lanes_per_head(int head_size) {
  return head_size <= 64 ? 8 : head_size <= 128 ? 16 : 32;
}

}  // namespace jax_ssm::attention
