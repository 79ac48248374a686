// Lists a packed row's sequences in the order in which a chunk scan's blocks take them. The order changes no result.
#include "common/launch.cuh"
#include "delta/chunked.h"
#include "recurrent/queue.cuh"

namespace jax_ssm::delta {
namespace {

constexpr int kQueueThreads = 256;

// Grid: a block for each row.
// Warps: all alike. The block sorts the sequences, longest first.
// Shared memory: the sort's 32 counters.
__global__ void __launch_bounds__(kQueueThreads) delta_queue_sequences(const ScanParams params) {
  const Sequences& sequences = params.problem.sequences;
  const int first = blockIdx.x * sequences.per_row;
  queue_longest_first(params.queue + first, [&](auto f) {
    for (int index = first + threadIdx.x; index < first + sequences.per_row; index += kQueueThreads) {
      f(index, sequences.at(index).length);
    }
  });
}

}  // namespace

void queue_sequences(const ScanParams& params, const Device& device) {
  if (params.queue) launch(delta_queue_sequences, {params.problem.sequences.rows, kQueueThreads}, device, params);
}

}  // namespace jax_ssm::delta
