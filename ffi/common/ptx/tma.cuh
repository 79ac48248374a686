// Copies between global and shared memory by Hopper's tensor memory accelerator. One thread starts a copy. The bytes of
// one to shared memory count towards the current phase of a barrier (MBarrier::arrive_expecting).
#pragma once

#include "common/ptx/mbarrier.cuh"
#include "common/tensor_map.h"

namespace jax_ssm::ptx {

// True in one lane of the warp, and always the same one. Under this condition the compiler knows that a copy has one
// set of operands. Under a comparison of the lane's number it wraps the copy in a loop over the lanes.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Copies the box that starts at `corner`, given from the inside out, to an address aligned to 1024 bytes. An element
// with any index outside the map, even a negative one, is not read. It is written as zero, and its bytes still count.
template <int kRank>
__device__ __forceinline__ void copy_box(void* shared, const TensorMap& map, const int (&corner)[kRank],
                                         MBarrier& barrier) {
  static_assert(kRank >= 3 && kRank <= 5);
  if constexpr (kRank == 3) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5}], [%2];"
        :
        : "r"(shared_address(shared)), "l"(&map), "r"(shared_address(&barrier)), "r"(corner[0]), "r"(corner[1]),
          "r"(corner[2])
        : "memory");
  } else if constexpr (kRank == 4) {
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

// The inverse of copy_box, for a corner with no negative index. Elements outside the map are not written. The threads
// that wrote the box call fence_async_proxy(), and a barrier comes between that and this.
__device__ __forceinline__ void store_box(const void* shared, const TensorMap& map, const int (&corner)[3]) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2,%3,%4}], [%0];"
               :
               : "r"(shared_address(shared)), "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2])
               : "memory");
}

// Waits until all this thread's stores of boxes have read their shared memory.
__device__ __forceinline__ void wait_box_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace jax_ssm::ptx
