// Stands in for ffi/common/stream.h: XLA's CPU runtime has no stream to give.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "xla/ffi/api/ffi.h"

namespace jax_ssm {

struct StreamContext {};

}  // namespace jax_ssm

template <>
struct xla::ffi::CtxDecoding<jax_ssm::StreamContext> {
  using Type = cudaStream_t;

  static std::optional<Type> Decode(const XLA_FFI_Api*, const void*, DiagnosticEngine&) { return Type{}; }
};
