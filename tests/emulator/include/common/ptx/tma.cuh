// Stands in for ffi/common/ptx/tma.cuh, which says what each function does. A copy has landed when it returns.
#pragma once

#include <cstring>

#include "common/ptx/mbarrier.cuh"
#include "emulator/tensor_map.h"

namespace jax_ssm::ptx {

inline bool elect_one() { return threadIdx.x % 32 == 0; }

template <int kRank>
void copy_box(void* shared, const TensorMap& map, const int (&corner)[kRank], MBarrier& barrier) {
  barrier.count_bytes(emulator::copy_box(shared, map, corner));
}

inline void store_box(const void* shared, const TensorMap& map, const int (&corner)[3]) {
  emulator::store_box(shared, map, corner);
}

inline void wait_box_stores() {}

template <int kBytes>
void copy_bytes(void* shared, const void* global, MBarrier& barrier) {
  static_assert(kBytes % 16 == 0);
  emulator::to_shared_address(shared, kBytes);
  emulator::require_aligned(shared, 16, "cp.async.bulk");
  emulator::require_aligned(global, 16, "cp.async.bulk");
  std::memcpy(shared, global, kBytes);
  barrier.count_bytes(kBytes);
}

}  // namespace jax_ssm::ptx
