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

// A 64x16 or 16x64 part of a 16-bit Tile, from the shared address of its first element. Further rows follow the first
// 64, and the next 64 columns start `rows` rows on. By default, both are in the next Tile.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, int rows = 64) {
  constexpr uint64_t kEightRows = 1024 / 16, kSwizzle128 = 1;
  const uint64_t next_columns = rows / 8 * kEightRows;
  constexpr int kLeadingOffsetBit = 16, kStrideOffsetBit = 32, kSwizzleBit = 62;
  return address / 16 | next_columns << kLeadingOffsetBit | kEightRows << kStrideOffsetBit | kSwizzle128 << kSwizzleBit;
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

// An asm statement takes only literals, so what the forms share is a macro. These name an accumulator's registers, in
// the instruction and as operands.
#define JAX_SSM_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define JAX_SSM_NAMES_16 JAX_SSM_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define JAX_SSM_NAMES_24 JAX_SSM_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define JAX_SSM_NAMES_32 JAX_SSM_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define JAX_SSM_NAMES_40 JAX_SSM_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define JAX_SSM_NAMES_48 JAX_SSM_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define JAX_SSM_NAMES_56 JAX_SSM_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define JAX_SSM_NAMES_64 JAX_SSM_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define JAX_SSM_NAMES_72 JAX_SSM_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define JAX_SSM_NAMES_80 JAX_SSM_NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define JAX_SSM_NAMES_88 JAX_SSM_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define JAX_SSM_NAMES_96 JAX_SSM_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define JAX_SSM_NAMES_104 JAX_SSM_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define JAX_SSM_NAMES_112 JAX_SSM_NAMES_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define JAX_SSM_NAMES_120 JAX_SSM_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define JAX_SSM_NAMES_128 JAX_SSM_NAMES_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define JAX_SSM_8(i)                                                                                          \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define JAX_SSM_OPERANDS_8 JAX_SSM_8(0)
#define JAX_SSM_OPERANDS_16 JAX_SSM_OPERANDS_8, JAX_SSM_8(8)
#define JAX_SSM_OPERANDS_24 JAX_SSM_OPERANDS_16, JAX_SSM_8(16)
#define JAX_SSM_OPERANDS_32 JAX_SSM_OPERANDS_24, JAX_SSM_8(24)
#define JAX_SSM_OPERANDS_40 JAX_SSM_OPERANDS_32, JAX_SSM_8(32)
#define JAX_SSM_OPERANDS_48 JAX_SSM_OPERANDS_40, JAX_SSM_8(40)
#define JAX_SSM_OPERANDS_56 JAX_SSM_OPERANDS_48, JAX_SSM_8(48)
#define JAX_SSM_OPERANDS_64 JAX_SSM_OPERANDS_56, JAX_SSM_8(56)
#define JAX_SSM_OPERANDS_72 JAX_SSM_OPERANDS_64, JAX_SSM_8(64)
#define JAX_SSM_OPERANDS_80 JAX_SSM_OPERANDS_72, JAX_SSM_8(72)
#define JAX_SSM_OPERANDS_88 JAX_SSM_OPERANDS_80, JAX_SSM_8(80)
#define JAX_SSM_OPERANDS_96 JAX_SSM_OPERANDS_88, JAX_SSM_8(88)
#define JAX_SSM_OPERANDS_104 JAX_SSM_OPERANDS_96, JAX_SSM_8(96)
#define JAX_SSM_OPERANDS_112 JAX_SSM_OPERANDS_104, JAX_SSM_8(104)
#define JAX_SSM_OPERANDS_120 JAX_SSM_OPERANDS_112, JAX_SSM_8(112)
#define JAX_SSM_OPERANDS_128 JAX_SSM_OPERANDS_120, JAX_SSM_8(120)
#define JAX_SSM_TYPED_WGMMA(type, columns, count, rest, ...)                                                   \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #count ", 0; wgmma.mma_async.sync.aligned.m64n" #columns \
               "k16.f32." type "." type " {" JAX_SSM_NAMES_##count "}, " rest "; }"                            \
               : JAX_SSM_OPERANDS_##count                                                                      \
               : "r"(int{add}), __VA_ARGS__, "l"(b), "n"(int{kTransposed}))
#define JAX_SSM_WGMMA(columns, count, ...)                      \
  if constexpr (kCount == count && std::is_same_v<T, bfloat16>) \
    JAX_SSM_TYPED_WGMMA("bf16", columns, count, __VA_ARGS__);   \
  if constexpr (kCount == count && std::is_same_v<T, float16>) JAX_SSM_TYPED_WGMMA("f16", columns, count, __VA_ARGS__)

// Starts d (64xn) = a (64x16) * transpose(b) (+ d if `add`), where b is stored as nx16 or, transposed, as 16xn. Each
// warp holds 16 rows of `d` and `a`, as in mma, so n is 2 * kCount.
template <typename T, bool kTransposed, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(kCount == 32 || kCount == 64 || kCount == 128);
  JAX_SSM_WGMMA(64, 32, "{%33,%34,%35,%36}, %37, add, 1, 1, %38", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  JAX_SSM_WGMMA(128, 64, "{%65,%66,%67,%68}, %69, add, 1, 1, %70", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  JAX_SSM_WGMMA(256, 128, "{%129,%130,%131,%132}, %133, add, 1, 1, %134", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

// The same with `a` in shared memory, stored as 64x16 or, transposed, as 16x64. n is any multiple of 16.
template <typename T, bool kTransposed, bool kTransposedA = false, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool add) {
  static_assert(kCount % 8 == 0 && kCount <= 128);
  JAX_SSM_WGMMA(16, 8, "%9, %11, add, 1, 1, %10, %12", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(32, 16, "%17, %19, add, 1, 1, %18, %20", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(48, 24, "%25, %27, add, 1, 1, %26, %28", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(64, 32, "%33, %35, add, 1, 1, %34, %36", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(80, 40, "%41, %43, add, 1, 1, %42, %44", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(96, 48, "%49, %51, add, 1, 1, %50, %52", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(112, 56, "%57, %59, add, 1, 1, %58, %60", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(128, 64, "%65, %67, add, 1, 1, %66, %68", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(144, 72, "%73, %75, add, 1, 1, %74, %76", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(160, 80, "%81, %83, add, 1, 1, %82, %84", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(176, 88, "%89, %91, add, 1, 1, %90, %92", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(192, 96, "%97, %99, add, 1, 1, %98, %100", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(208, 104, "%105, %107, add, 1, 1, %106, %108", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(224, 112, "%113, %115, add, 1, 1, %114, %116", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(240, 120, "%121, %123, add, 1, 1, %122, %124", "l"(a), "n"(int{kTransposedA}));
  JAX_SSM_WGMMA(256, 128, "%129, %131, add, 1, 1, %130, %132", "l"(a), "n"(int{kTransposedA}));
}

}  // namespace jax_ssm::ptx
