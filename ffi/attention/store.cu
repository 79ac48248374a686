// Two elementwise kernels that apply Affine and RoPE: one appends the new tokens, and one prepares the queries.
//
// Grid: a thread takes eight features of up to four heads of one token. All warps are alike, and use no shared memory.
#include "attention/inputs.cuh"
#include "common/launch.cuh"
#include "common/ptx/prefetch.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kHeads = 4;  // that a thread takes, so that they share one sine and cosine

// Calls f(row, place, features) for each of this thread's heads of an input.
template <typename F>
__device__ __forceinline__ void for_each_head(const Params& p, int name, uint32_t block, F f) {
  const Input& input = p.inputs[name];
  const uint32_t lanes = lanes_per_head(p.head_size), runs = ceil_div(input.heads, kHeads);
  const uint32_t run = block * (kThreads / lanes) + threadIdx.x / lanes, token = run / runs;
  const Row row(p, row_of_token(p, token));
  Place at = {int(token - row.first), int(run % runs * kHeads), int(threadIdx.x % lanes * kFeatures)};
  const bool present = Range{0, row.count}.has(at.token) && at.feature < p.head_size;
  if (!__any_sync(~0u, present)) return;
  const int count = present ? min(kHeads, input.heads - at.head) : 0;

  const char* first = input.data + input_offset(p, name, row, at) * size_of(input.stored);
  for (int i = 0; i < count; ++i) ptx::prefetch(first + i * p.head_size * size_of(input.stored));
  Rotation<false> rotation(p.rope, at.feature, present ? position_of(p, row, at.token) : 0);
  if (name != kValue) rotation.evaluate();
#pragma unroll 1
  for (int i = 0; i < kHeads; ++i, ++at.head) {
    const Features x = read_input(p, name, row, at, rotation, i < count);
    if (i < count) f(row, at, x);
  }
}

// Even blocks store keys and odd ones values.
template <bool kToFresh>
__global__ void __launch_bounds__(kThreads) attention_append(const __grid_constant__ Params p) {
  const int name = blockIdx.x % 2;
  if (p.job_counter && blockIdx.x == 0 && threadIdx.x == 0) *p.job_counter = 0;
  for_each_head(p, name, blockIdx.x / 2, [&](const Row& row, Place at, const Features& x) {
    const int cell = kToFresh ? kFresh - (row.first + at.token) : row.destination(p, at.token);
    if (cell == kNoCell) return;
    store_features<true>(in_cache_units(p, name, x, at.head), cell_array(p, name, cell), p.cache.dtype,
                         cell_offset(p, cell, at.head) + at.feature);
  });
}

__global__ void __launch_bounds__(kThreads) attention_prepare_queries(const __grid_constant__ Params p) {
  for_each_head(p, kQuery, blockIdx.x, [&](const Row& row, Place at, const Features& x) {
    store_features<false>(x, p.out, p.out_dtype, input_offset(p, kQuery, row, at));
  });
}

int64_t count_blocks(const Params& p, int heads) {
  const int64_t tokens = p.packing.offsets ? p.packing.tokens : int64_t{p.rows} * p.tokens;
  return ceil_div(tokens * ceil_div(heads, kHeads) * lanes_per_head(p.head_size), kThreads);
}

}  // namespace

void store(const Params& p, bool to_fresh, const Device& device) {
  launch(to_fresh ? attention_append<true> : attention_append<false>, {2 * count_blocks(p, p.cache.groups), kThreads},
         device, p);
}

void prepare_queries(const Params& p, const Device& device) {
  launch(attention_prepare_queries, {count_blocks(p, p.heads()), kThreads}, device, p);
}

}  // namespace jax_ssm::attention
