// The convolution's forward pass, for any number of tokens.
#include "common/launch.cuh"
#include "conv/chunk.cuh"

namespace jax_ssm::conv {
namespace {

constexpr int kWarps = 4, kBlocks = 5;  // warps in a block, and blocks that fit a multiprocessor

// The state may be updated in place, so the thread that read it for the first chunk is the one that writes it.
template <typename S>
__device__ __forceinline__ void store_final_state(const ForwardParams& params, const Sequence& sequence, int channel) {
  const Inputs& in = params.in;
  const Column<S> inputs(in.x, in.stride, channel);
  Window<S> window(in, sequence, channel);
#pragma unroll 1
  for (int position = max(0, sequence.length - (in.width - 1)); position < sequence.length; ++position) {
    if (sequence.fresh(position)) window = {};
    window.push(inputs[sequence.token(position)]);
  }
  window.store(in, params.state, sequence.write, channel);
}

// Grid: a warp for each chunk and tile of channels. Neighbouring warps have neighbouring tiles, so x is read in order.
// Warps: four, all alike and independent. A thread slides its channels' window over the chunk, in registers.
// Shared memory: none.
template <typename S>
__global__ void __launch_bounds__(32 * kWarps, kBlocks) conv_forward(const ForwardParams params) {
  const Inputs& in = params.in;
  const uint32_t warp = blockIdx.x * kWarps + warp_id();
  const uint32_t tiles = Lane<S>::tiles(in), chunks = in.sequences.chunks_per_row(kChunk);
  const int row = warp / tiles / chunks;
  if (row >= in.sequences.rows) return;
  const Lane<S> lane(in, warp % tiles);
  const Chunk chunk(in.sequences, row, warp / tiles % chunks);
  clear_tile_padding<S>(in, params.y, row, warp / tiles % chunks, lane);
  if (!chunk.has_work()) return;
  const Places<S> places(in, chunk.sequence, chunk.first);

  // Start every load before any is needed.
  const Column<S> inputs(in.x, in.stride, lane.channel), outputs(params.y, in.channels, lane.channel);
  const typename Filter<S>::Loaded loaded(in, lane.channel);
  typename Column<S>::Value x[S::kPast + kChunk];
#pragma unroll
  for (int place = 0; place < S::kPast + kChunk; ++place) x[place] = inputs[places.token(place)];

  const Filter<S> filter(in, loaded);
  Window<S> window = window_before<S>(in, chunk, lane.channel, x);
#pragma unroll
  for (int place = S::kPast; place < S::kPast + kChunk; ++place) {
    float sums[S::kSize];
    window.push(x[place]);
    window.convolve(filter, [&](int back) { return places.sees(place, back); }, sums);
    const auto y = activate<S>(in, sums);
    const int token = places.token(place);
    if (lane.stores && places.real(place)) outputs[token] = y;
  }

  if (chunk.first == 0 && chunk.sequence.write >= 0 && lane.stores) {
    store_final_state<S>(params, chunk.sequence, lane.channel);
  }
}

}  // namespace

void forward(const ForwardParams& params, const Device& device) {
  const Inputs& in = params.in;
  const auto start = [&]<typename S>(S) {
    const int64_t warps = int64_t{in.sequences.rows} * in.sequences.chunks_per_row(kChunk) * Lane<S>::tiles(in);
    if (warps > INT_MAX) throw std::length_error("the call needs more than 2^31 warps; split the batch");
    launch(conv_forward<S>, {ceil_div(warps, kWarps), 32 * kWarps}, device, params);
  };
  dispatch_shape(in, start, params.y, params.state);
}

}  // namespace jax_ssm::conv
