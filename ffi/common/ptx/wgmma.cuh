// Hopper's instructions for a warpgroup, which is four warps from a multiple of four on. They exist on sm_90a alone.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace jax_ssm::ptx {

// Whether the code is now being compiled for a card that has them.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = true;
#else
constexpr bool kHasWarpgroups = false;
#endif

// A 64x16 or 16x64 part of a 16-bit Tile, from the shared address of its first element. It goes on in the next Tile.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address) {
  constexpr uint64_t kEightRows = 1024 / 16, kNextTile = 8 * kEightRows, kSwizzle128 = 1;
  constexpr int kLeadingOffsetBit = 16, kStrideOffsetBit = 32, kSwizzleBit = 62;
  return address / 16 | kNextTile << kLeadingOffsetBit | kEightRows << kStrideOffsetBit | kSwizzle128 << kSwizzleBit;
}

// Lets the tensor cores see what this thread has written to shared memory. A barrier comes after it.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Comes between writing a register and a product that uses it.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of products.
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `kPending` groups are in flight.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on a register across this point.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// Sets the warpgroup's registers a thread. Raising waits until other warpgroups of the block have lowered theirs.
template <int kCount>
__device__ __forceinline__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// An asm statement takes only literals, so what the four forms share is a macro.
#define JAX_SSM_EIGHT(d, i)                                                                                   \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define JAX_SSM_WGMMA(type, rest, ...)                                                       \
  asm volatile(                                                                              \
      "{ .reg .pred add; setp.ne.b32 add, %32, 0; "                                          \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                            \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"     \
      "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, " rest "; }"                                \
      : JAX_SSM_EIGHT(d, 0), JAX_SSM_EIGHT(d, 8), JAX_SSM_EIGHT(d, 16), JAX_SSM_EIGHT(d, 24) \
      : "r"(int{add}), __VA_ARGS__)

// Starts d (64x64) = a (64x16) * transpose(b) (+ d if `add`), where b is stored as 64x16 or, transposed, as 16x64. Each
// warp holds 16 rows of `d` and `a`, as in mma.
template <typename T, bool kTransposed>
__device__ __forceinline__ void wgmma(float (&d)[32], const uint32_t (&a)[4], uint64_t b, bool add) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    JAX_SSM_WGMMA("bf16", "{%33,%34,%35,%36}, %37, add, 1, 1, %38", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(int{kTransposed}));
  } else {
    JAX_SSM_WGMMA("f16", "{%33,%34,%35,%36}, %37, add, 1, 1, %38", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(int{kTransposed}));
  }
}

// The same with `a` in shared memory.
template <typename T, bool kTransposed>
__device__ __forceinline__ void wgmma(float (&d)[32], uint64_t a, uint64_t b, bool add) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    JAX_SSM_WGMMA("bf16", "%33, %34, add, 1, 1, 0, %35", "l"(a), "l"(b), "n"(int{kTransposed}));
  } else {
    JAX_SSM_WGMMA("f16", "%33, %34, add, 1, 1, 0, %35", "l"(a), "l"(b), "n"(int{kTransposed}));
  }
}

#define JAX_SSM_WIDE_WGMMA(type)                                                                                    \
  asm volatile(                                                                                                     \
      "{ .reg .pred add; setp.ne.b32 add, %64, 0; "                                                                 \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                                                  \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"                            \
      "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,"                        \
      "%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "                      \
      "{%65,%66,%67,%68}, %69, add, 1, 1, %70; }"                                                                   \
      : JAX_SSM_EIGHT(d, 0), JAX_SSM_EIGHT(d, 8), JAX_SSM_EIGHT(d, 16), JAX_SSM_EIGHT(d, 24), JAX_SSM_EIGHT(d, 32), \
        JAX_SSM_EIGHT(d, 40), JAX_SSM_EIGHT(d, 48), JAX_SSM_EIGHT(d, 56)                                            \
      : "r"(int{add}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposed}))

// Two products of one `a`, into the halves of `d`. The second's b is in the next Tile.
template <typename T, bool kTransposed>
__device__ __forceinline__ void wgmma(float (&d)[64], const uint32_t (&a)[4], uint64_t b, bool add) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    JAX_SSM_WIDE_WGMMA("bf16");
  } else {
    JAX_SSM_WIDE_WGMMA("f16");
  }
}

#undef JAX_SSM_WIDE_WGMMA
#undef JAX_SSM_WGMMA
#undef JAX_SSM_EIGHT

}  // namespace jax_ssm::ptx
