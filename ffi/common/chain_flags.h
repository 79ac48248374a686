// The scratch through which the chained blocks of a launch find their order. chain_flags.cuh is the device's side.
#pragma once

#include <cstdint>

#include "common/device.h"

namespace jax_ssm {

struct ChainFlags {
  int* words;     // the counter that hands out block indices, and then the flags; null if no block is chained
  int64_t size;   // in words: one more than there are flags
  int round = 0;  // the number of multiprocessors, if blocks should take their indices a round at a time

  __host__ __device__ explicit operator bool() const { return words != nullptr; }
};

// Zeroes the counter and the flags. It must precede every launch that uses them. It is a kernel on the same stream, so
// a CUDA graph repeats it on each replay.
void clear(const ChainFlags& chain, const Device& device);

}  // namespace jax_ssm
