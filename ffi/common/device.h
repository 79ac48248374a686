// What a launcher needs to know about the card that it runs on.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_ssm {

// The most shared memory that a block can count on across all supported cards (sm_86, sm_89 and sm_120 have no more).
constexpr int kPortableSharedBytes = 99 * 1024;

constexpr int kMostClusterBlocks = 8;  // that every card with clusters takes

struct Device {
  cudaStream_t stream;
  int ordinal;
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  bool hopper;       // whether sm_90a kernels may run
  bool clusters;
  bool loads_only = false;  // whether `launch` only loads its kernel, as it does in XLA's initialize stage
};

// Programmatic dependent launch: on Hopper, a kernel of a custom call may start before the previous one has ended.
// The device's side is in ptx/pdl.cuh.
struct Pdl {
  bool starts_early = false;         // whether this kernel may start while the previous one runs
  bool launches_dependents = false;  // whether it lets the next kernel do so
  bool leaves_room = false;          // whether the next kernels need much shared memory beside this one's
};

// The number of the calling thread's card, or a negative one if CUDA cannot start. It never throws.
int current_ordinal();

// Describes the calling thread's card. With `portable`, as the least capable card that is supported.
Device current_device(cudaStream_t stream, bool portable);

// Loads a kernel onto the card, unless that has been done. `shared_bytes` is the dynamic shared memory of its launch.
void load_kernel(const void* kernel, int shared_bytes, const Device& device);

// How many kernels this process has loaded in XLA's initialize stage, and how many only at their first launch.
struct Loads {
  int ahead, late;
};
Loads count_loads();

// Throws unless `status` is success.
void check(cudaError_t status);

}  // namespace jax_ssm
