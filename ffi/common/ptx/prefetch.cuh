// A hint that costs no register.
#pragma once

namespace jax_ssm::ptx {

// Starts to bring the memory at a valid global address into L2.
__device__ __forceinline__ void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

}  // namespace jax_ssm::ptx
