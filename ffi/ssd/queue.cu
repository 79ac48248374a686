// Lists a packed row's pieces in the order in which a sweep's blocks take them. The order changes no result.
#include "common/launch.cuh"
#include "recurrent/queue.cuh"
#include "ssd/chunked.h"

namespace jax_ssm::ssd {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) queue_pieces_kernel(const SweepParams params) {
  const Sequences& sequences = params.sequences;
  const int size = params.pieces.size, count = sequences.chunks_per_row(size), first = blockIdx.x * sequences.per_row;
  Piece* const queue = params.pieces.queue + blockIdx.x * count;
  const int used = queue_longest_first(queue, [&](auto f) {
    for (int index = first + threadIdx.x; index < first + sequences.per_row; index += kThreads) {
      const int length = sequences.at(index).length;
      for (int piece = 0; piece == 0 || piece * size < length; ++piece) {
        f(Piece{index, piece}, min(length - piece * size, size));
      }
    }
  });
  for (int place = used + threadIdx.x; place < count; place += kThreads) queue[place] = {first, -1};
}

}  // namespace

void queue_pieces(const SweepParams& params, const Device& device) {
  if (params.pieces.queue) launch(queue_pieces_kernel, {params.sequences.rows, kThreads}, device, params);
}

}  // namespace jax_ssm::ssd
