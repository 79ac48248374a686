// The tensor maps of the Hopper kernels.
//
// A map's bounds are fixed, but a box must end where its group does. So some maps give the rows two axes with the same
// stride, as Triton's ragged descriptors do. The inner axis is one box long, and a start that overhangs it cuts the box
// short. The outer axis then moves the box to the right rows.
#pragma once

#include "common/ptx/tma.cuh"

namespace jax_ssm::grouped_matmul {

// Boxes of `box` rows in `count` matrices.
inline TensorMap map_matrices(const void* data, int count, int rows, int width, int box, const Device& device) {
  return make_tensor_map(data, width, {{rows, width, box}, {count, int64_t{rows} * width, 1}}, device);
}

template <int kBox>
struct RaggedSource {
  TensorMap map;

  static RaggedSource of(const void* data, int rows, int width, const Device& device) {
    return {make_tensor_map(data, width, {{kBox, width, kBox}, {rows, width, 1}}, device)};
  }

  // Puts `count` rows at the end of the box, and zeros before them.
  __device__ __forceinline__ void load(void* shared, int first, int count, int column, ptx::MBarrier& barrier) const {
    ptx::copy_box(shared, map, {column, count - kBox, first}, barrier);
  }
};

// A store takes no negative index, so this map starts one box before the array. A load through it could fault there.
template <int kBox>
struct RaggedTarget {
  TensorMap map;

  static RaggedTarget of(void* data, int rows, int width, const Device& device) {
    const uintptr_t before = reinterpret_cast<uintptr_t>(data) - int64_t{kBox} * width * sizeof(uint16_t);
    return {make_tensor_map(reinterpret_cast<void*>(before), width,
                            {{kBox, width, kBox}, {rows + int64_t{1}, width, 1}}, device)};
  }

  // Stores the box's first `count` rows.
  __device__ __forceinline__ void store(const void* shared, int first, int count, int column) const {
    ptx::store_box(shared, map, {column, kBox - count, first + count});
  }
};

}  // namespace jax_ssm::grouped_matmul
