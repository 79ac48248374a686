// All that a Gated DeltaNet layer does between its projections, as one of the kernels of a custom call.
#pragma once

#include "common/call.h"

namespace jax_ssm::delta_step {

// If the kernel starts early, it reads the states and the weights before the previous kernel has ended.
void serve(const Call& call, Pdl pdl);

}  // namespace jax_ssm::delta_step
