// The matrix instructions, in the fragment layouts of the PTX manual.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)

namespace emulator {

enum class Operands { kBfloat16, kFloat16, kTf32 };

// One lane's registers in mma.m16n8k16, or for TF32 in mma.m16n8k8.
struct Fragments {
  uint32_t a[4], b[2];
  float d[4];
};
void mma(Operands operands, Fragments& fragments);

// One thread's part in wgmma.m64n64k16 on tiles with the 128-byte swizzle. Without `a`, that too is in shared memory.
struct WarpgroupProduct {
  float* d;
  const uint32_t* a;
  uint32_t a_address, b_address;
  int columns;  // of `d`; fewer than 64 only if b is not transposed
  bool transposed, a_transposed, add;
};
void wgmma(Operands operands, WarpgroupProduct product);

// ldmatrix and stmatrix of `count` 8x8 matrices: 1, 2 or 4.
void load_matrices(uint32_t* matrices, int count, const void* row, bool transposed);
void store_matrices(const uint32_t* matrices, int count, void* row, bool transposed);

}  // namespace emulator

#pragma GCC visibility pop
