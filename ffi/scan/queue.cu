// Lists a packed row's segments in the order in which blocks take them. The order changes no result.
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

// Numbers that no sequence uses are listed too, since the backward pass writes zeros for them.
__global__ void __launch_bounds__(kQueueThreads) queue_segments_kernel(const QueueParams params) {
  const int count = params.in.sequences.chunks_per_row(params.plan.segment), first = blockIdx.x * count;
  queue_longest_first(params.plan.queue + first, [&](auto f) {
    for (uint32_t segment = first + threadIdx.x; segment < first + count; segment += kQueueThreads) {
      const Work work(params.in, params.plan, segment * params.plan.tiles);
      f(segment, work.exists() ? work.end - work.begin : 0);
    }
  });
}

}  // namespace

void queue_segments(const Inputs& in, const Plan& plan, const Device& device) {
  if (plan.queue) launch(queue_segments_kernel, {in.sequences.rows, kQueueThreads}, device, QueueParams{in, plan});
}

}  // namespace jax_ssm::scan
