// What the kernels that visit chunks have in common.
#pragma once

#include "delta/chunked.h"
#include "recurrent/chunk.cuh"

namespace jax_ssm::delta {

static_assert(kChunk == kTile);

// What `normalize` multiplies a vector by, given the sum of its squares.
__device__ __forceinline__ float normalizer(float squares) { return rsqrtf(squares + 1e-6f); }

}  // namespace jax_ssm::delta
