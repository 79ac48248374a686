// The grid of a kernel that goes token by token and gives each block some rows of one head's state.
#pragma once

#include "common/launch.cuh"
#include "recurrent/matrix_state.cuh"

namespace jax_ssm {

// There is a block for each sequence, head, and part of the head's rows.
class HeadParts {
 public:
  static constexpr int kMaxThreads = 128;

  struct Part {
    int index;  // of the sequence
    int head;
    int number;  // within the head

    __device__ __forceinline__ int first_row(const StateParams& params) const {
      return number * (blockDim.x >> params.thread_group_bits) * kStateRows;
    }
  };

  explicit HeadParts(const StateParams& params) : count_(ceil_div(lanes(params), kMaxThreads)), by_count_(count_) {}

  Grid grid(const StateParams& params) const {
    return {int64_t{params.sequences.count()} * params.heads * count_, 32 * ceil_div(lanes(params), 32 * count_)};
  }

  // This block's part.
  __device__ __forceinline__ Part own(const StateParams& params) const {
    const int whole_head = blockIdx.x / by_count_, number = blockIdx.x - whole_head * count_;
    const int index = whole_head / params.by_heads, head = whole_head - index * params.heads;
    return {index, head, number};
  }

 private:
  // The threads that hold one head.
  static int lanes(const StateParams& params) { return ceil_div(params.p, kStateRows) << params.thread_group_bits; }

  int count_;
  Divisor by_count_;
};

}  // namespace jax_ssm
