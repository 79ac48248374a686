// The device's side of programmatic dependent launch (`Pdl`). Only Hopper has these instructions.
#pragma once

#include "common/ptx/wgmma.cuh"

namespace jax_ssm::ptx {

// Waits until the previous kernel has ended. Until then a kernel that started early must write nothing, and must
// not read what the previous kernel writes.
__device__ __forceinline__ void pdl_wait() {
  if constexpr (kHasWarpgroups) cudaGridDependencySynchronize();
}

// Once every block has called this, the next kernel may start wherever there is room.
__device__ __forceinline__ void pdl_launch_dependents() {
  if constexpr (kHasWarpgroups) cudaTriggerProgrammaticLaunchCompletion();
}

}  // namespace jax_ssm::ptx
