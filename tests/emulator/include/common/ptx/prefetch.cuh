// Stands in for ffi/common/ptx/prefetch.cuh. It reads a byte, so that a wild address shows.
#pragma once

namespace jax_ssm::ptx {

inline void prefetch(const void* global) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(global);
}

inline void prefetch_bulk(const void* global, int bytes) {
  if (bytes <= 0 || (reinterpret_cast<uintptr_t>(global) | bytes) % 16) emulator::fail("a misaligned bulk prefetch");
  prefetch(global);
  prefetch(static_cast<const char*>(global) + bytes - 1);
}

}  // namespace jax_ssm::ptx
