// Stands in for ffi/common/ptx/instructions.cuh, which says what each function does.
#pragma once

#include <cfloat>
#include <cstdint>

#include "common/dtype.h"
#include "emulator/shared_memory.h"
#include "emulator/tensor_cores.h"
#include "emulator/threads.h"

namespace jax_ssm::ptx {

inline uint32_t shared_address(const void* pointer) { return emulator::to_shared_address(pointer); }
inline char* shared_pointer(uint32_t address) { return emulator::from_shared_address(address); }

inline float flush_subnormal(float x) { return fabsf(x) < FLT_MIN ? copysignf(0.f, x) : x; }
inline float exp2(float x) { return flush_subnormal(exp2f(x)); }
inline float reciprocal(float x) { return flush_subnormal(1.f / flush_subnormal(x)); }

inline void barrier(int id, int threads) { emulator::wait_at_barrier(id, threads); }
inline void barrier_arrive(int id, int threads) { emulator::arrive_at_barrier(id, threads); }

inline void copy_async(void* shared, const void* global, bool valid = true) {
  emulator::start_copy(shared, global, 16, valid ? 16 : 0);
}

inline void copy_async_narrow(void* shared, const void* global, bool valid) {
  emulator::start_copy(shared, global, 8, valid ? 8 : 0);
}

inline void copy_async_wide(void* shared, const void* global, bool valid) { copy_async(shared, global, valid); }

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], const void* row) {
  emulator::load_matrices(m, 4, row, kTransposed);
}

template <bool kTransposed>
void store_matrices(const uint32_t (&m)[4], void* row) {
  emulator::store_matrices(m, 4, row, kTransposed);
}

template <typename T>
void mma(float2& top, float2& bottom, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using enum emulator::Operands;
  emulator::Fragments mine{{a[0], a[1], a[2], a[3]}, {b0, b1}, {top.x, top.y, bottom.x, bottom.y}};
  emulator::mma(std::is_same_v<T, bfloat16> ? kBfloat16 : std::is_same_v<T, float16> ? kFloat16 : kTf32, mine);
  top = {mine.d[0], mine.d[1]};
  bottom = {mine.d[2], mine.d[3]};
}

}  // namespace jax_ssm::ptx
