// Copies from global to shared memory by Hopper's tensor memory accelerator. One thread starts a copy, and its bytes
// count towards the current phase of a barrier (MBarrier::arrive_expecting).
#pragma once

#include "common/ptx/mbarrier.cuh"
#include "common/tensor_map.h"

namespace jax_ssm::ptx {

// Copies the box that starts at `corner`, given from the inside out, to an address aligned to 1024 bytes. An element
// with any index outside the map, even a negative one, is not read. It is written as zero, and its bytes still count.
template <int kRank>
__device__ __forceinline__ void copy_box(void* shared, const TensorMap& map, const int (&corner)[kRank],
                                         MBarrier& barrier) {
  static_assert(kRank == 4 || kRank == 5);
  if constexpr (kRank == 4) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6}], [%2];"
        :
        : "r"(shared_address(shared)), "l"(&map), "r"(shared_address(&barrier)), "r"(corner[0]), "r"(corner[1]),
          "r"(corner[2]), "r"(corner[3])
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6,%7}], "
        "[%2];"
        :
        : "r"(shared_address(shared)), "l"(&map), "r"(shared_address(&barrier)), "r"(corner[0]), "r"(corner[1]),
          "r"(corner[2]), "r"(corner[3]), "r"(corner[4])
        : "memory");
  }
}

// Copies contiguous bytes. Their number and both addresses are multiples of 16.
template <int kBytes>
__device__ __forceinline__ void copy_bytes(void* shared, const void* global, MBarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(shared)), "l"(global), "n"(kBytes), "r"(shared_address(&barrier))
               : "memory");
}

}  // namespace jax_ssm::ptx
