// Rotary position embeddings (Su and others, 2021). Each head's features are held by one aligned run of lanes, eight a
// lane and in order.
#pragma once

#include "attention/features.cuh"
#include "attention/params.h"
#include "common/element.cuh"

namespace jax_ssm::attention {

// The cosine and sine of an angle of any size. The fast intrinsics are accurate only near 0, so whole turns are removed
// first, with 1/(2 pi) in two floats.
__device__ __forceinline__ float2 cos_and_sin(float angle) {
  constexpr double kTurnsPerRadian = 0.15915494309189533577;
  constexpr float kHigh = kTurnsPerRadian, kLow = kTurnsPerRadian - kHigh, kTurn = 1 / kTurnsPerRadian;
  const float turns = fmaf(angle, kLow, fmaf(angle, kHigh, -rintf(angle * kHigh)));
  const float reduced = kTurn * (turns - rintf(turns));
  return {__cosf(reduced), __sinf(reduced)};
}

// The rotation of eight features at one position. kWholeVectors promises that Rope::fills_vectors() holds.
template <bool kWholeVectors>
class Rotation {
 public:
  // Only starts to load the frequencies, so that the caller can do other work before it calls `evaluate`.
  __device__ __forceinline__ Rotation(const Rope& rope, int feature, int position)
      : rope(rope), feature(feature), position(position) {
    if (rope.frequencies) {
      cos = Features::of([&](int i) { return rope.frequencies[pair(i)]; });
    } else if (rope.pairs) {
      const bool inside = position >= 0 && position < rope.table_size;
      const int64_t first = inside ? int64_t{position} * rope.pairs : 0;
      const auto look_up = [&](const Floats& table) {
        return Features::of([&](int i) { return rope.scale * Element<>::load(table, first + pair(i)).value(table); });
      };
      cos = look_up(rope.cos), sin = look_up(rope.sin);
      if (!inside) cos = Features::of([](int) { return not_a_number(); });
    }
  }

  __device__ __forceinline__ void evaluate() {
    if (!rope.frequencies) return;
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) {
      const float2 turn = cos_and_sin(__fmul_rn(position, cos.at[i]));
      cos.at[i] = rope.scale * turn.x, sin.at[i] = rope.scale * turn.y;
    }
  }

  // The whole warp must call it.
  __device__ __forceinline__ Features rotate(const Features& x) const {
    const Features other = partners(x);
    return Features::of([&](int i) {
      const float turned = x.at[i] * cos.at[i] + (is_second(i) ? other.at[i] : -other.at[i]) * sin.at[i];
      return feature + (kWholeVectors ? 0 : i) < 2 * rope.pairs ? turned : x.at[i];
    });
  }

 private:
  __device__ __forceinline__ bool is_second(int i) const {
    return rope.interleaved ? i % 2 == 1 : feature + (kWholeVectors ? 0 : i) >= rope.pairs;
  }

  __device__ __forceinline__ int pair(int i) const {
    return min(rope.interleaved ? feature / 2 + i / 2 : feature + i - is_second(i) * rope.pairs, rope.pairs - 1);
  }

  // The other feature of each pair, which may be in another lane.
  __device__ __forceinline__ Features partners(const Features& x) const {
    if (rope.interleaved) return Features::of([&](int i) { return x.at[i ^ 1]; });
    const int lane = threadIdx.x % 32, lanes = rope.pairs / kFeatures, shift = rope.pairs % kFeatures;
    if (kWholeVectors || shift == 0) {
      const int source = feature < rope.pairs ? lane + lanes : lane - lanes;
      return Features::of([&](int i) { return __shfl_sync(~0u, x.at[i], source); });
    }
    const Features own = x;  // indexed at run time, so it lives in local memory
    return Features::of([&](int i) {
      const float later = __shfl_sync(~0u, own.at[(i + shift) % kFeatures], lane + lanes + (i + shift >= kFeatures));
      const float earlier = __shfl_sync(~0u, own.at[(i + kFeatures - shift) % kFeatures], lane - lanes - (i < shift));
      return feature + i < rope.pairs ? later : earlier;
    });
  }

  const Rope& rope;
  const int feature, position;
  Features cos = {}, sin = {};  // until `evaluate`, `cos` may hold frequencies
};

}  // namespace jax_ssm::attention
