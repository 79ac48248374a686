// Stands in for ffi/common/launch.cuh. A launch returns when its kernel has finished.
#pragma once

#include <climits>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/device.h"
#include "emulator/shared_memory.h"
#include "emulator/threads.h"

namespace jax_ssm {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
  bool starts_early = false;
  bool leaves_room = false;
};

template <typename Params>
void launch(void (*kernel)(Params), Grid grid, const Device& device, const Params& params) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX) throw std::length_error("the call needs more than 2^31 blocks; split the batch");
  if (grid.shared_bytes > device.shared_bytes) {
    throw std::invalid_argument("a block asks for " + std::to_string(grid.shared_bytes) +
                                " bytes of shared memory, and the card has " + std::to_string(device.shared_bytes));
  }
  load_kernel(reinterpret_cast<const void*>(kernel), grid.shared_bytes, device);
  if (device.loads_only) return;
  static thread_local char anchor;
  const auto thread = [&](void* const*) { kernel(params); };
  emulator::run_grid(emulator::action_of<void>(thread), grid.blocks, grid.threads, grid.shared_bytes, &anchor);
}

inline char* shared_memory() { return emulator::dynamic_shared_memory(); }

}  // namespace jax_ssm
