#include "emulator/tensor_cores.h"

#include <bit>
#include <cstring>

#include "emulator/shared_memory.h"
#include "emulator/threads.h"

namespace emulator {
namespace {

template <Operands kOperands>
constexpr int kPerRegister = kOperands == Operands::kTf32 ? 1 : 2;

template <Operands kOperands>
float element(uint32_t bits, int index) {
  constexpr uint32_t kTf32Bits = ~0u << 13;
  if constexpr (kOperands == Operands::kTf32) return std::bit_cast<float>(bits & kTf32Bits);
  const uint16_t half = bits >> 16 * index;
  if constexpr (kOperands == Operands::kFloat16) return std::bit_cast<_Float16>(half);
  return std::bit_cast<float>(uint32_t{half} << 16);
}

// The tensor cores round their sums towards zero.
float truncate(double sum) {
  constexpr uint64_t kFloatBits = ~uint64_t{0} << (52 - 23);
  return std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & kFloatBits);
}

template <Operands kOperands>
void multiply(Fragments* const* lanes) {
  constexpr int kPer = kPerRegister<kOperands>, kDepth = 8 * kPer;
  using Row = double __attribute__((vector_size(8 * sizeof(double))));
  double a[16][kDepth];
  Row b[kDepth];
  for (int lane = 0; lane < 32; ++lane) {
#pragma GCC unroll 4
    for (int i = 0; i < 2 * kPer; ++i) {
      const int half = i / kPer, e = i % kPer, k = half * kDepth / 2 + lane % 4 * kPer + e;
      a[lane / 4][k] = element<kOperands>(lanes[lane]->a[2 * half], e);
      a[lane / 4 + 8][k] = element<kOperands>(lanes[lane]->a[2 * half + 1], e);
      b[k][lane / 4] = element<kOperands>(lanes[lane]->b[half], e);
    }
  }
  for (int row = 0; row < 16; ++row) {
    Row sum = {};
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) sum += a[row][k] * b[k];
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) {
      float& d = lanes[row % 8 * 4 + column / 2]->d[row / 8 * 2 + column % 2];
      d = truncate(d + sum[column]);
    }
  }
}

// The 16-byte vector of a swizzled tile that starts `column` elements into row `row`.
const uint32_t* swizzled(uint32_t address, int row, int column) {
  constexpr int kRowBytes = 128, kVectorBytes = 16;
  address += row * kRowBytes + 2 * column;
  address ^= address / kRowBytes % 8 * kVectorBytes;
  return reinterpret_cast<const uint32_t*>(from_shared_address(address, kVectorBytes));
}

template <Operands kOperands>
void multiply(WarpgroupProduct* const* threads) {
  const WarpgroupProduct& first = *threads[0];
  using Row = float __attribute__((vector_size(64 * sizeof(float))));
  float a[64][16];
  Row b[16];
  for (int i = 0; i < 128; ++i) {
    const uint32_t* from_a = first.a              ? threads[i]->a
                             : first.a_transposed ? swizzled(first.a_address, i / 8, i % 8 * 8)
                                                  : swizzled(first.a_address, i / 2, i % 2 * 8);
    const uint32_t* from_b = first.transposed ? swizzled(first.b_address, i / 8, i % 8 * 8)
                                              : swizzled(first.b_address, i / 2 % first.columns, i % 2 * 8);
    for (int e = 0; e < 8; ++e) {
      const int row = first.a ? i / 32 * 16 + i % 32 / 4 + e / 2 % 2 * 8 : i / 2;
      const int k = first.a ? e / 4 * 8 + i % 4 * 2 + e % 2 : i % 2 * 8 + e;
      (first.a_transposed ? a[i % 8 * 8 + e][i / 8] : a[row][k]) = element<kOperands>(from_a[e / 2], e % 2);
      (first.transposed ? b[i / 8][i % 8 * 8 + e] : b[i % 2 * 8 + e][i / 2]) = element<kOperands>(from_b[e / 2], e % 2);
    }
  }
  for (int row = 0; row < 64; ++row) {
    Row sum = {};
    for (int k = 0; k < 16; ++k) sum += a[row][k] * b[k];
    for (int column = 0; column < first.columns; ++column) {
      const int thread = row / 16 * 32 + row % 8 * 4 + column % 8 / 2;
      float& d = threads[thread]->d[column / 8 * 4 + row % 16 / 8 * 2 + column % 2];
      d = truncate((first.add ? double{d} : 0.) + sum[column]);
    }
  }
}

struct Matrices {
  char* registers;
  char* row;
};

template <bool kStore>
void move_matrices(Matrices mine, int count, bool transposed) {
  if (static_cast<int>(threadIdx.x % 32) < 8 * count) {
    to_shared_address(mine.row, 16);
    require_aligned(mine.row, 16, kStore ? "stmatrix" : "ldmatrix");
  }
  meet_warp(mine, [=](Matrices* const* lanes) {
    for (int i = 0; i < count; ++i) {
      for (int lane = 0; lane < 32; ++lane) {
        for (int e = 0; e < 2; ++e) {
          const int major = lane / 4, minor = lane % 4 * 2 + e;
          char* in_memory = lanes[8 * i + (transposed ? minor : major)]->row + 2 * (transposed ? major : minor);
          char* in_register = lanes[lane]->registers + 4 * i + 2 * e;
          std::memcpy(kStore ? in_memory : in_register, kStore ? in_register : in_memory, 2);
        }
      }
    }
  });
}

char* bytes_of(const void* pointer) { return static_cast<char*>(const_cast<void*>(pointer)); }

}  // namespace

void mma(Operands operands, Fragments& fragments) {
  meet_warp(fragments, [operands](Fragments* const* lanes) {
    using enum Operands;
    if (operands == kBfloat16) return multiply<kBfloat16>(lanes);
    if (operands == kFloat16) return multiply<kFloat16>(lanes);
    multiply<kTf32>(lanes);
  });
}

void wgmma(Operands operands, WarpgroupProduct product) {
  meet_warpgroup(product, [operands](WarpgroupProduct* const* threads) {
    operands == Operands::kBfloat16 ? multiply<Operands::kBfloat16>(threads) : multiply<Operands::kFloat16>(threads);
  });
}

void load_matrices(uint32_t* matrices, int count, const void* row, bool transposed) {
  move_matrices<false>({bytes_of(matrices), bytes_of(row)}, count, transposed);
}

void store_matrices(const uint32_t* matrices, int count, void* row, bool transposed) {
  move_matrices<true>({bytes_of(matrices), bytes_of(row)}, count, transposed);
}

}  // namespace emulator
