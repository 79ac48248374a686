#include "common/sequences.h"

#include <algorithm>
#include <stdexcept>

#include "common/call.h"
#include "common/launch.cuh"

namespace jax_ssm {
namespace {

constexpr int kWarps = 8;

struct ClearParams {
  Sequences sequences;
  char* data;     // [b * t, bytes]
  int64_t bytes;  // even
};

// Grid: a warp for each token.
// Warps: all alike. A warp zeroes its token if that is padding.
// Shared memory: none.
__global__ void __launch_bounds__(32 * kWarps) clear_padding_tokens(const ClearParams params) {
  const Sequences& sequences = params.sequences;
  const int index = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (index >= sequences.rows * sequences.tokens) return;
  const int token = sequences.padding(index / sequences.tokens, index % sequences.tokens);
  if (token < 0) return;
  char* row = params.data + token * params.bytes;
  if ((reinterpret_cast<uintptr_t>(params.data) | params.bytes) % 16 == 0) {
    for (int64_t i = lane; i < params.bytes / 16; i += 32) reinterpret_cast<uint4*>(row)[i] = {};
  } else {
    for (int64_t i = lane; i < params.bytes / 2; i += 32) reinterpret_cast<uint16_t*>(row)[i] = 0;
  }
}

}  // namespace

Sequences sequences_of(const Call& call) {
  const Buffer x = call.operand("x"), offsets = call.operand("offsets");
  const Buffer state = call.operand("state"), read = call.operand("read");
  const int per_row = offsets ? offsets.dim(1) - 1 : 1;
  if (int64_t{x.dim(0)} * std::max(x.dim(1), per_row) >= 1 << 30) {
    throw std::length_error("a call has 2^30 tokens or more; split the batch");
  }
  return {.rows = x.dim(0),
          .tokens = x.dim(1),
          .per_row = per_row,
          .state_rows = read ? state.dim(0) : x.dim(0) * per_row,
          .reads = state.rank() > 0,
          .writes = call.result("state") || call.result("d_state"),
          .reverse = call.flag("reverse"),
          .lengths = call.operand("lengths").as<int>(),
          .offsets = offsets.as<int>(),
          .order = call.operand("order").as<int>(),
          .reset = call.operand("reset").as<bool>(),
          .read = read.as<int>(),
          .write = call.operand("write").as<int>(),
          .write_each = call.operand("write_each").as<int>()};
}

void clear_padding(const Sequences& sequences, const Buffer& array, const Device& device) {
  if (!sequences.has_padding() || !array) return;
  const int tokens = sequences.rows * sequences.tokens;
  launch(clear_padding_tokens, {ceil_div(tokens, kWarps), 32 * kWarps}, device,
         {sequences, array.as<char>(), array.size() / tokens * size_of(array.dtype)});
}

}  // namespace jax_ssm
