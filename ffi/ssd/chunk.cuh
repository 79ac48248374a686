// The order in which checkpoints hold the state. They are stored by octets, and so permuted. A product with one is then
// permuted too, and its octets hold true neighbours.
#pragma once

#include "common/mma/pipeline.cuh"
#include "recurrent/chunk.cuh"
#include "recurrent/octet.cuh"
#include "ssd/chunked.h"

namespace jax_ssm::ssd {

static_assert(kChunk == kTile);

// Where a row starts in one slice of a span's checkpoint.
__device__ __forceinline__ int64_t checkpoint_offset(const Extents& extents, int span, int head, int row, int slice) {
  return (((int64_t{span} * extents.heads + head) * extents.n_slices() + slice) * extents.p + row) * kChunk;
}

}  // namespace jax_ssm::ssd
