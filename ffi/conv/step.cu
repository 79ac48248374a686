// The convolution for a few tokens, as in decoding, or for the final state alone.
#include "common/launch.cuh"
#include "conv/window.cuh"

namespace jax_ssm::conv {
namespace {

constexpr int kThreads = 128;

template <typename S>
__host__ __device__ int blocks_per_sequence(const Inputs& in) {
  return ceil_div(in.channels, kThreads * S::kSize);
}

// Grid: for each sequence, as many blocks as cover its channels.
// Warps: four, all alike. A thread runs over the whole sequence, so no other touches its part of the state. If only the
//   final state is wanted, it reads only the last tokens.
// Shared memory: none.
template <typename S>
__global__ void __launch_bounds__(kThreads) conv_step(const ForwardParams params) {
  const Inputs& in = params.in;
  const Sequences& sequences = in.sequences;
  const int index = blockIdx.x / blocks_per_sequence<S>(in);
  const int channel = (blockIdx.x % blocks_per_sequence<S>(in) * kThreads + threadIdx.x) * S::kSize;
  if (channel >= in.channels) return;

  const Column<S> inputs(in.x, in.stride, channel), outputs(params.y, in.channels, channel);
  const typename Filter<S>::Loaded loaded(in, channel);
  const Sequence sequence = sequences.at(index);
  typename Column<S>::Value next = {};
  const int first = params.y || sequences.write_each ? 0 : max(0, sequence.length - (in.width - 1));
  if (first < sequence.length) next = inputs[sequence.token(first)];
  Window<S> window(in, sequence, channel);
  const Filter<S> filter(in, loaded);

#pragma unroll 1
  for (int position = first; position < sequence.length; ++position) {
    if (sequence.fresh(position)) window = {};
    window.push(next);
    if (position + 1 < sequence.length) next = inputs[sequence.token(position + 1)];
    float sums[S::kSize];
    window.convolve(filter, [&](int back) { return back < in.width; }, sums);
    const int token = sequence.token(position);
    if (params.y) outputs[token] = activate<S>(in, sums);
    if (const int row = sequences.write_after(token); row >= 0) window.store(in, params.state, row, channel);
  }
  if (sequence.write >= 0) window.store(in, params.state, sequence.write, channel);

  if (params.y && sequences.has_padding() && index % sequences.per_row == 0) {
#pragma unroll 1
    for (int place = 0; place < sequences.tokens; ++place) {
      if (const int token = sequences.padding(index / sequences.per_row, place); token >= 0) outputs[token] = {};
    }
  }
}

}  // namespace

void step(const ForwardParams& params, const Device& device) {
  const Inputs& in = params.in;
  const auto start = [&]<typename S>(S) {
    launch(conv_step<S>, {int64_t{in.sequences.count()} * blocks_per_sequence<S>(in), kThreads}, device, params);
  };
  dispatch_shape(in, start, params.y, params.state);
}

}  // namespace jax_ssm::conv
