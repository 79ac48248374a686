// Passes over the inputs alone: appending new tokens, and preparing queries for a kernel that only copies them.
#include "attention/inputs.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {
namespace {

constexpr int kThreads = 256;

// A thread's features of an input with `heads` heads.
struct Spot {
  int token;  // among all rows'
  Row row;
  Place at;
  bool present;

  __device__ __forceinline__ Spot(const Params& p, uint32_t block, uint32_t heads)
      : Spot(p, heads, lanes_per_head(p.head_size), block) {}

 private:
  __device__ __forceinline__ Spot(const Params& p, uint32_t heads, uint32_t lanes, uint32_t block)
      : token((block * (kThreads / lanes) + threadIdx.x / lanes) / heads), row(p, min(token / p.tokens, p.rows - 1)) {
    at.token = token - row.id * p.tokens;
    at.head = block * (kThreads / lanes) + threadIdx.x / lanes - token * heads;
    at.feature = threadIdx.x % lanes * kFeatures;
    present = at.token < row.count && at.feature < p.head_size;
  }
};

// Even blocks store keys and odd ones values.
template <bool kToFresh>
__global__ void __launch_bounds__(kThreads) store_tokens(const __grid_constant__ Params p) {
  const int name = blockIdx.x % 2;
  const Spot spot(p, blockIdx.x / 2, p.cache.groups);
  const Features x = read_input(p, name, spot.row, spot.at, spot.present);
  if (!spot.present) return;
  write_cell<true>(p, name, x, kToFresh ? kFresh - spot.token : spot.row.destination(p, spot.at.token), spot.at);
}

__global__ void __launch_bounds__(kThreads) store_queries(const __grid_constant__ Params p) {
  const Spot spot(p, blockIdx.x, p.heads());
  const Features x = read_input(p, kQuery, spot.row, spot.at, spot.present);
  const int64_t head = spot.token * p.heads() + spot.at.head;
  if (spot.present) store_features<false>(x, p.out, p.out_dtype, head * p.head_size + spot.at.feature);
}

int64_t count_blocks(const Params& p, int heads) {
  return ceil_div(int64_t{p.rows} * p.tokens * heads * lanes_per_head(p.head_size), kThreads);
}

}  // namespace

void store(const Params& p, bool to_fresh, const Device& device) {
  launch(to_fresh ? store_tokens<true> : store_tokens<false>, {2 * count_blocks(p, p.cache.groups), kThreads}, device, p);
}

void prepare_queries(const Params& p, const Device& device) {
  launch(store_queries, {count_blocks(p, p.heads()), kThreads}, device, p);
}

}  // namespace jax_ssm::attention
