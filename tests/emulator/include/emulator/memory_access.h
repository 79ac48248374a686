// CUDA's cache hints, fences and atomics. One thread runs at a time, so they are plain loads and stores.
#pragma once

#include <algorithm>
#include <concepts>
#include <type_traits>
#include <utility>

#include "emulator/shared_memory.h"

// clang-format off
template <typename T> T __ldg(const T* source) { return *source; }
template <typename T> T __ldca(const T* source) { return *source; }
template <typename T> T __ldcg(const T* source) { return *source; }
template <typename T> T __ldcs(const T* source) { return *source; }
template <typename T> T __ldcv(const T* source) { return *source; }
template <typename T> T __ldlu(const T* source) { return *source; }
template <typename T> void __stcg(T* target, std::type_identity_t<T> value) { *target = value; }
template <typename T> void __stcs(T* target, std::type_identity_t<T> value) { *target = value; }
template <typename T> void __stwb(T* target, std::type_identity_t<T> value) { *target = value; }
template <typename T> void __stwt(T* target, std::type_identity_t<T> value) { *target = value; }

template <typename T> T atomicExch(T* p, std::type_identity_t<T> x) { return std::exchange(*p, x); }
template <typename T> T atomicAdd(T* p, std::type_identity_t<T> x) { return std::exchange(*p, *p + x); }
template <std::integral T> T atomicSub(T* p, std::type_identity_t<T> x) { return std::exchange(*p, *p - x); }
template <std::integral T> T atomicAnd(T* p, std::type_identity_t<T> x) { return std::exchange(*p, *p & x); }
template <std::integral T> T atomicOr(T* p, std::type_identity_t<T> x) { return std::exchange(*p, *p | x); }
template <std::integral T> T atomicXor(T* p, std::type_identity_t<T> x) { return std::exchange(*p, *p ^ x); }
template <std::integral T> T atomicMin(T* p, std::type_identity_t<T> x) { return std::exchange(*p, std::min(*p, x)); }
template <std::integral T> T atomicMax(T* p, std::type_identity_t<T> x) { return std::exchange(*p, std::max(*p, x)); }
// clang-format on

template <std::integral T>
T atomicCAS(T* p, std::type_identity_t<T> expected, std::type_identity_t<T> x) {
  return std::exchange(*p, *p == expected ? x : *p);
}

inline unsigned atomicInc(unsigned* p, unsigned last) { return std::exchange(*p, *p >= last ? 0 : *p + 1); }

inline void __threadfence() {}
inline void __threadfence_block() {}

inline size_t __cvta_generic_to_shared(const void* pointer) { return emulator::to_shared_address(pointer); }
