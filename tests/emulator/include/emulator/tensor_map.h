// The tensor memory accelerator.
#pragma once

#include <span>

#include "common/tensor_map.h"

namespace emulator {

// Copies a box to shared memory at once, and returns its size in bytes.
int copy_box(void* shared, const jax_ssm::TensorMap& map, std::span<const int> corner);

void store_box(const void* shared, const jax_ssm::TensorMap& map, std::span<const int> corner);

}  // namespace emulator
