// One call of the fused convolution and scan.
#pragma once

#include "recurrent/mixer.cuh"
#include "recurrent/ssd_state.cuh"

namespace jax_ssm::mixer {

struct Params : StepParams {
  Floats A_log;  // [head]
  Convolution convolution;
  Pdl pdl;
};

// Serves a call with a backlog and returns true, unless it has a form that writes the state at every step anyway.
bool serve_with_backlog(const Params& params, bool usual_types, const Call& call);

}  // namespace jax_ssm::mixer
