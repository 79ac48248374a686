// A hint that costs no register.
#pragma once

namespace jax_ssm::ptx {

// Starts to bring the memory at a valid global address into L2.
__device__ __forceinline__ void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// The same for `bytes` bytes, by the copy engine. Both are multiples of 16. Before Hopper it does nothing.
__device__ __forceinline__ void prefetch_bulk(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

}  // namespace jax_ssm::ptx
