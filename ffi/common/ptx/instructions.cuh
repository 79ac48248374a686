// Single instructions that CUDA C++ has no name for. All but stmatrix exist from sm_80 on.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace jax_ssm::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ char* shared_pointer(uint32_t address) {
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Approximations within 2 units in the last place, which flush subnormals to zero.
//
// An instruction names its input apart from its output wherever it can. With one "+f" operand for both, nvcc 13.2 may
// copy the statement into the two branches before it, and lose the input there.
__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

// Waits for `threads` threads, a multiple of 32, at barrier `id`. Barrier 0 is __syncthreads().
__device__ __forceinline__ void barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts as one of those threads, but does not wait.
__device__ __forceinline__ void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Starts a copy of 16 aligned bytes from global to shared memory. Unless `valid`, it writes zeros and reads nothing.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same for 8 bytes.
__device__ __forceinline__ void copy_async_narrow(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 8 : 0)
               : "memory");
}

// The same for 16, and L2 fetches the whole line of 128 bytes, for neighbours that will soon want the rest.
__device__ __forceinline__ void copy_async_wide(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's groups are in flight.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane 8i + r names row r of matrix i; lane 4r + c gets elements 2c and
// 2c + 1 of row r (or, transposed, of column r) of each.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// The inverse of load_matrices.
template <bool kTransposed>
__device__ __forceinline__ void store_matrices(const uint32_t (&m)[4], void* row) {
  const uint32_t address = shared_address(row);
#if __CUDA_ARCH__ >= 900
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(m[0]), "r"(m[1]),
                 "r"(m[2]), "r"(m[3]), "r"(address)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(m[0]), "r"(m[1]), "r"(m[2]),
                 "r"(m[3]), "r"(address)
                 : "memory");
  }
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t pair = m[i];
    if constexpr (kTransposed) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pair));
    const uint32_t target = __shfl_sync(~0u, address, 8 * i + lane / 4) + 4 * (lane % 4);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(target), "r"(pair) : "memory");
  }
#endif
}

// d (16x8) += a (16xk) * b (kx8) on the tensor cores, in the fragment layouts of the PTX manual. For 16-bit types k is
// 16. For float it is 8, and only the upper 19 bits of each element count (TF32).
template <typename T>
__device__ __forceinline__ void mma(float2& top, float2& bottom, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(top.x), "+f"(top.y), "+f"(bottom.x), "+f"(bottom.y)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else if constexpr (std::is_same_v<T, float16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(top.x), "+f"(top.y), "+f"(bottom.x), "+f"(bottom.y)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(top.x), "+f"(top.y), "+f"(bottom.x), "+f"(bottom.y)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace jax_ssm::ptx
