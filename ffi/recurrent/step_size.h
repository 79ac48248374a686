// The static options that turn a scan's `dt` into its step size.
#pragma once

#include "common/call.h"

namespace jax_ssm {

struct StepSize {
  bool softplus;
  float low, high;  // infinite without a limit
};

inline StepSize step_size_of(const Call& call) {
  return {.softplus = call.flag("dt_softplus"), .low = call.real("dt_low"), .high = call.real("dt_high")};
}

}  // namespace jax_ssm
