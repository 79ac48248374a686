// The one way to start a kernel.
#pragma once

#include <climits>
#include <cstdint>
#include <stdexcept>

#include "common/device.h"

namespace jax_ssm {

// Grids are flat, because only the first of CUDA's three extents passes 65,535.
struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;       // dynamic; a kernel that asks for more than 48 KiB declares no static shared memory
  int cluster_blocks = 1;     // a divisor of `blocks`
  bool starts_early = false;  // as in Pdl
  bool leaves_room = false;   // as in Pdl
};

template <typename Params>
void launch(void (*kernel)(Params), Grid grid, const Device& device, const Params& params) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX) throw std::length_error("the call needs more than 2^31 blocks; split the batch");
  load_kernel(reinterpret_cast<const void*>(kernel), grid.shared_bytes, device);
  if (device.loads_only) return;
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  if (grid.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.leaves_room) {  // a multiprocessor cannot turn more of its L1 into shared memory while it runs a block
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  const cudaLaunchConfig_t config = {.gridDim = static_cast<unsigned>(grid.blocks),
                                     .blockDim = static_cast<unsigned>(grid.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = device.stream,
                                     .attrs = attributes,
                                     .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kernel, params));
}

// The block's dynamic shared memory, aligned to 1024 bytes.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

}  // namespace jax_ssm
