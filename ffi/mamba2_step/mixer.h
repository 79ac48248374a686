#pragma once

#include "common/call.h"

namespace jax_ssm::mixer {

// An early start reads the states and the weights.
void serve(const Call& call, Pdl pdl);

}  // namespace jax_ssm::mixer
