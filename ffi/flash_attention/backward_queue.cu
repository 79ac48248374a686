// Orders the jobs of the backward pass, the longest first. Jobs whose lengths are within a factor of two keep roughly
// the order of their numbers, so those that run at the same time stream the same tiles, and find them in the L2 cache.
//
// Grid: a block for the queries' jobs, and one for the keys'.
// Warps: all alike.
// Shared memory: the counters of the sort.
#include "common/launch.cuh"
#include "flash_attention/backward_jobs.cuh"
#include "recurrent/queue.cuh"

namespace jax_ssm::flash_attention::backward {
namespace {

constexpr int kThreads = 1024;

struct QueueParams {
  Jobs sides[2];
};

__global__ void __launch_bounds__(kThreads) flash_attention_backward_queue(const __grid_constant__ QueueParams p) {
  const Jobs& jobs = p.sides[blockIdx.x];
  queue_longest_first(jobs.queue, [&](auto f) {
    for (uint32_t job = threadIdx.x; job < jobs.count(); job += kThreads) {
      const auto reach = [&](int consumer) {
        const OwnedTile own = jobs.tile_of(job, consumer);
        return tiles_of(summary_of(jobs.owned, own.row, own.tile).any);
      };
      const Range first = reach(0), last = reach(jobs.consumers - 1);
      f(job, max(0, max(first.high, last.high) - min(first.low, last.low)));
    }
  });
}

}  // namespace

void queue_jobs(const Jobs& of_queries, const Jobs& of_keys, const Device& device) {
  launch(flash_attention_backward_queue, {2, kThreads}, device, QueueParams{{of_queries, of_keys}});
}

}  // namespace jax_ssm::flash_attention::backward
