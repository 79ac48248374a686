// How a handler gets its stream from XLA.
#pragma once

#include <cuda_runtime_api.h>

#include "xla/ffi/api/ffi.h"

namespace jax_ssm {

using StreamContext = xla::ffi::PlatformStream<cudaStream_t>;

}  // namespace jax_ssm
