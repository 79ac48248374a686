// The flags of chain_flags.cuh.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace jax_ssm {

struct ChainFlags {
  int* ready;  // or null
  int64_t flags;

  __host__ __device__ explicit operator bool() const { return ready != nullptr; }
};

// Comes before each launch that uses the flags.
void clear(const ChainFlags& chain, const Device& device);

}  // namespace jax_ssm
