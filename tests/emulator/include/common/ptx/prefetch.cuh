// Stands in for ffi/common/ptx/prefetch.cuh. It reads a byte, so that a wild address shows.
#pragma once

namespace jax_ssm::ptx {

inline void prefetch(const void* global) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(global);
}

}  // namespace jax_ssm::ptx
