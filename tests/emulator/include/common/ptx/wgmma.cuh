// Stands in for ffi/common/ptx/wgmma.cuh, which says what each function does. A product has ended when it returns.
#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "emulator/tensor_cores.h"

namespace jax_ssm::ptx {

constexpr bool kHasWarpgroups = true;

inline uint64_t matrix_descriptor(uint32_t address) { return address; }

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

template <typename T, bool kTransposed>
void wgmma(float (&d)[32], const uint32_t (&a)[4], uint64_t b, bool add) {
  emulator::wgmma(kOperandsOf<T>, {.d = d, .a = a, .b_address = uint32_t(b), .transposed = kTransposed, .add = add});
}

template <typename T, bool kTransposed>
void wgmma(float (&d)[32], uint64_t a, uint64_t b, bool add) {
  emulator::wgmma(kOperandsOf<T>,
                  {.d = d, .a_address = uint32_t(a), .b_address = uint32_t(b), .transposed = kTransposed, .add = add});
}

template <typename T, bool kTransposed>
void wgmma(float (&d)[64], const uint32_t (&a)[4], uint64_t b, bool add) {
  auto& halves = reinterpret_cast<float (&)[2][32]>(d);
  for (int i = 0; i < 2; ++i) wgmma<T, kTransposed>(halves[i], a, b + i * 64 * 64 * sizeof(T), add);
}

}  // namespace jax_ssm::ptx
