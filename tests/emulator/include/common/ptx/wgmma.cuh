// Stands in for ffi/common/ptx/wgmma.cuh, which says what each function does. A product has ended when it returns.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/dtype.h"
#include "emulator/tensor_cores.h"

namespace jax_ssm::ptx {

constexpr bool kHasWarpgroups = true;

inline uint64_t matrix_descriptor(uint32_t address, int rows = 64) { return address | uint64_t(rows) << 32; }

inline void fence_async_proxy() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
inline void pin(float&) {}
inline void pin(uint32_t&) {}

template <int kPending>
void wgmma_wait() {}

template <int kCount>
void raise_registers() {}

template <int kCount>
void lower_registers() {}

template <typename T>
constexpr auto kOperandsOf = std::is_same_v<T, bfloat16> ? emulator::Operands::kBfloat16 : emulator::Operands::kFloat16;

// The runtime multiplies up to 64 columns at a time.
template <typename T, bool kTransposed, int kCount>
void wgmma_by_parts(float (&d)[kCount], const uint32_t* a, uint32_t a_address, uint64_t b, bool add,
                    bool a_transposed) {
  const uint32_t step = (kTransposed ? b >> 32 : 64) * 64 * sizeof(T);
  for (int i = 0; 32 * i < kCount; ++i) {
    emulator::wgmma(kOperandsOf<T>, {.d = d + 32 * i,
                                     .a = a,
                                     .a_address = a_address,
                                     .b_address = uint32_t(b) + i * step,
                                     .columns = std::min(2 * kCount - 64 * i, 64),
                                     .transposed = kTransposed,
                                     .a_transposed = a_transposed,
                                     .add = add});
  }
}

template <typename T, bool kTransposed, int kCount>
void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b, bool add) {
  wgmma_by_parts<T, kTransposed>(d, a, 0, b, add, false);
}

template <typename T, bool kTransposed, bool kTransposedA = false, int kCount>
void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool add) {
  wgmma_by_parts<T, kTransposed>(d, nullptr, a, b, add, kTransposedA);
}

}  // namespace jax_ssm::ptx
