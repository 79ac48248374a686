// The life of shared memory, as the scheduler sees it.
#pragma once

#include <span>

#include "guarded.h"

namespace emulator {

// While one lives, it is the shared memory of every block.
struct BlockMemory {
  BlockMemory(int dynamic_bytes, const void* module_tls);

  // Poisons all of it, and forgets the copies in flight.
  void start_block();

  Guarded dynamic;
  std::span<char> statics;
};

}  // namespace emulator
