// Turns the groups' sizes into ranges of rows, which the other kernels can trust to lie inside the arrays.
//
// Grid: one block.
// Warps: all alike. A thread takes one group at a time.
// Shared memory: each warp's sum.
#include <climits>

#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/ptx/pdl.cuh"
#include "grouped_matmul/jobs.cuh"

namespace jax_ssm::grouped_matmul {
namespace {

constexpr int kQueueWarps = 16;

struct QueueParams : Params {
  int tile_rows;
};

// The sum of `x` over the threads before this one, and over all earlier calls, which `total` carries.
__device__ __forceinline__ int64_t sum_before(int64_t x, int64_t& total) {
  __shared__ int64_t warp_sums[kQueueWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t within = warp_prefix_sum(x);
  __syncthreads();
  if (lane == 31) warp_sums[warp] = within;
  __syncthreads();
  int64_t before = total + within - x;
  for (int i = 0; i < kQueueWarps; ++i) {
    before += i < warp ? warp_sums[i] : 0;
    total += warp_sums[i];
  }
  return before;
}

__global__ void __launch_bounds__(32 * kQueueWarps) grouped_matmul_queue(const QueueParams p) {
  ptx::pdl_launch_dependents();
  RowRange* const ranges = ranges_of(p.queue);
  int64_t rows = 0, tiles = 0;
  for (int64_t base = 0; base <= p.groups; base += blockDim.x) {
    const int group = min(base + threadIdx.x, int64_t{INT_MAX});
    const int size = group < p.groups ? max(p.group_sizes[group], 0) : group == p.groups ? p.rows : 0;
    const int first = min(sum_before(size, rows), int64_t{p.rows}), count = min(size, p.rows - first);
    if (p.kind == Kind::kWeightsGradient) {
      if (group < p.groups) ranges[group] = {group, first, count};
      tiles = p.groups;
      continue;
    }
    // A group's tiles are equally tall, so that none of them reads its weights for only a few rows.
    const int own_tiles = ceil_div<uint32_t>(count, p.tile_rows);
    const int height =
        own_tiles ? kRowMultiple * ceil_div<uint32_t>(ceil_div<uint32_t>(count, own_tiles), kRowMultiple) : 0;
    RowRange* const own = ranges + sum_before(own_tiles, tiles);
    for (int i = 0; i < own_tiles; ++i) own[i] = {group, first + i * height, min(height, count - i * height)};
  }
  if (threadIdx.x == 0) *p.queue = {.ranges = static_cast<int>(tiles), .claimed_jobs = 0};
}

}  // namespace

int64_t fill_queue(const Params& params, TileShape tile, const Device& device) {
  const int64_t tiles = std::min(params.rows / tile.rows + int64_t{params.groups} + 1, int64_t{params.rows});
  const int64_t ranges = params.kind == Kind::kWeightsGradient ? params.groups : tiles;
  if (ranges > params.most_ranges) throw std::invalid_argument("the queue is too small");
  const int64_t jobs = ranges * jobs_per_range(params, tile);
  if (jobs >= 1 << 30) throw std::length_error("the call has 2^30 tiles or more; split the groups");
  launch(grouped_matmul_queue, {1, 32 * kQueueWarps}, device, {params, tile.rows});
  return jobs;
}

}  // namespace jax_ssm::grouped_matmul
