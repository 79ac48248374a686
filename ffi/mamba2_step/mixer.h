#pragma once

#include "common/call.h"

namespace jax_ssm::mixer {

// An early start reads the states and the weights.
void serve(const Call& call, Overlap overlap);

}  // namespace jax_ssm::mixer
