// Lists a packed row's time splits in the order in which blocks take them. The order changes no result.
#include "common/launch.cuh"
#include "recurrent/queue.cuh"
#include "scan/work.cuh"

namespace jax_ssm::scan {
namespace {

constexpr int kQueueThreads = 256;

struct QueueParams {
  Inputs in;
  Plan plan;
};

// Grid: a block for each row.
// Warps: all alike. A thread measures some time splits, and the block sorts them, longest first. Empty ones are listed
//   too, because the backward pass writes zeros for them.
// Shared memory: the sort's 32 counters.
__global__ void __launch_bounds__(kQueueThreads) scan_queue_time_splits(const QueueParams params) {
  const int count = params.in.sequences.chunks_per_row(params.plan.time_split_size), first = blockIdx.x * count;
  queue_longest_first(params.plan.queue + first, [&](auto f) {
    for (uint32_t time_split = first + threadIdx.x; time_split < first + count; time_split += kQueueThreads) {
      const Work work(params.in, params.plan, time_split * params.plan.tiles);
      f(time_split, work.exists() ? work.end - work.begin : 0);
    }
  });
}

}  // namespace

void queue_time_splits(const Inputs& in, const Plan& plan, const Device& device) {
  if (plan.queue) launch(scan_queue_time_splits, {in.sequences.rows, kQueueThreads}, device, QueueParams{in, plan});
}

}  // namespace jax_ssm::scan
