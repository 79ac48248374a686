// Describes an array to Hopper's tensor memory accelerator (TMA), which ptx/tma.cuh then tells to copy boxes of it.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "common/device.h"

namespace jax_ssm {

// A kernel takes it by value, inside a `__grid_constant__` parameter, so a CUDA graph records it with the launch.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct TensorAxis {
  int64_t size, stride;  // in elements; a stride is a multiple of 8
  int box;               // how many indices one copy takes, at most 256
};

// Maps a 16-bit array whose rows have `width` contiguous elements. `axes` are its up to four other axes, from the
// inside out. A box is 64 elements wide, and lands in shared memory in the swizzle of a Tile.
TensorMap make_tensor_map(const void* data, int width, std::initializer_list<TensorAxis> axes, const Device& device);

}  // namespace jax_ssm
