// The flags of relay.cuh.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace jax_ssm {

struct Relay {
  int* ready;  // or null
  int64_t flags;

  __host__ __device__ explicit operator bool() const { return ready != nullptr; }
};

// Comes before each launch that uses the relay.
void clear(const Relay& relay, const Device& device);

}  // namespace jax_ssm
