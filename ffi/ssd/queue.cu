// Lists a packed row's time splits in the order in which a chunk scan's blocks take them. The order changes no result.
#include "common/launch.cuh"
#include "recurrent/queue.cuh"
#include "ssd/chunked.h"

namespace jax_ssm::ssd {
namespace {

constexpr int kThreads = 256;

// Grid: a block for each row.
// Warps: all alike. A thread lists the time splits of some sequences, and the block sorts them, longest first.
// Shared memory: the sort's 32 counters.
__global__ void __launch_bounds__(kThreads) ssd_queue_time_splits(const ChunkScanParams params) {
  const Sequences& sequences = params.sequences;
  const int size = params.time_splits.size, count = sequences.chunks_per_row(size),
            first = blockIdx.x * sequences.per_row;
  TimeSplit* const queue = params.time_splits.queue + blockIdx.x * count;
  const int used = queue_longest_first(queue, [&](auto f) {
    for (int index = first + threadIdx.x; index < first + sequences.per_row; index += kThreads) {
      const int length = sequences.at(index).length;
      for (int time_split = 0; time_split == 0 || time_split * size < length; ++time_split) {
        f(TimeSplit{index, time_split}, min(length - time_split * size, size));
      }
    }
  });
  for (int place = used + threadIdx.x; place < count; place += kThreads) queue[place] = {first, -1};
}

}  // namespace

void queue_time_splits(const ChunkScanParams& params, const Device& device) {
  if (params.time_splits.queue) launch(ssd_queue_time_splits, {params.sequences.rows, kThreads}, device, params);
}

}  // namespace jax_ssm::ssd
