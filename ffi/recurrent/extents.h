// The sizes of a chunked scan whose heads each have a (p, n) state, and how that state is cut into slices.
#pragma once

#include "common/call.h"
#include "common/dtype.h"

namespace jax_ssm {

// A head slice is kSlice channels of one head's `p` axis. Head slices are as independent of each other as heads are.
struct Extents {
  static constexpr int kSlice = 64;  // rows and columns of a slice of the state

  int heads, groups;
  int p, n;              // of the values, and of the keys and queries: multiples of 8
  int state_p, state_n;  // of the state

  __host__ __device__ int p_slices() const { return ceil_div(p, kSlice); }
  __host__ __device__ int n_slices() const { return ceil_div(n, kSlice); }
  __host__ __device__ int heads_per_group() const { return heads / groups; }
  __host__ __device__ int head_slices_per_group() const { return heads_per_group() * p_slices(); }
};

// `keys` is any operand of the shape [b, t, group, n].
inline Extents extents_of(const Call& call, const Buffer& keys) {
  const Buffer x = call.operand("x");
  return {.heads = x.dim(2),
          .groups = keys.dim(2),
          .p = x.dim(3),
          .n = keys.dim(3),
          .state_p = static_cast<int>(call.integer("p")),
          .state_n = static_cast<int>(call.integer("n"))};
}

}  // namespace jax_ssm
