// The parameters that `ssd_step` and `mamba2_step_mixer` have in common.
#pragma once

#include "recurrent/matrix_state.cuh"
#include "recurrent/step_size.cuh"

namespace jax_ssm {

struct StepParams : StateParams {
  StepSize step_size;
  Floats dt;       // [token, head]
  Floats B, C;     // [token, group, n]
  Floats dt_bias;  // [head]
  Floats D;        // [head] or [head, p]
  bool D_by_row;   // whether it is the latter

  template <typename T>
  __device__ __forceinline__ Element<T> skip_weight(int head, int row) const {
    return Element<T>::load(D, static_cast<uint32_t>(D_by_row ? head * p + row : head), D && row < p);
  }
};

inline StepParams step_params_of(const Call& call) {
  const Buffer B = call.operand("B"), D = call.operand("D");
  return {state_params_of(call, B),
          step_size_of(call),
          call.operand("dt").floats(),
          B.floats(),
          call.operand("C").floats(),
          call.operand("dt_bias").floats(),
          D.floats(),
          D.rank() == 2};
}

}  // namespace jax_ssm
