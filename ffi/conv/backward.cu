// The convolution's backward pass. It computes the sums before the activation again.
#include "common/launch.cuh"
#include "conv/chunk.cuh"

namespace jax_ssm::conv {
namespace {

constexpr int kWarps = 4, kBlocks = 3;  // warps in a block, and blocks that fit a multiprocessor

// A thread's running sums: the gradient of each tap, and then that of the bias.
template <typename S>
using FilterGradient = float[S::kWidth + 1][S::kSize];

// Both values are computed first, so the choice needs no branch. A branch would keep the channels from overlapping.
__device__ __forceinline__ float select(bool condition, float yes, float no) { return condition ? yes : no; }

// Writes the part of d_x that comes from d_y, and for a sequence's first chunk that of d_state. `kUsual` promises that
// the chunk is not the first, that all its windows are whole, and that there is a SiLU.
template <bool kUsual, typename S>
__device__ __forceinline__ void pull_back_outputs(const BackwardParams& params, const Chunk& chunk,
                                                  const Places<S>& places, const Lane<S>& lane, const Filter<S>& filter,
                                                  FilterGradient<S>& d_filter) {
  using Value = typename Column<S>::Value;
  constexpr int kEnd = S::kPast + kChunk;  // of the chunk's own places; its inputs reach kPast outputs further
  const Inputs& in = params.in;
  const auto sees = [&](int place, int back) { return kUsual || places.sees(place, back); };
  const Column<S> inputs(in.x, in.stride, lane.channel);
  const Column<S> d_outputs(params.d_y, in.channels, lane.channel), d_inputs(params.d_x, in.channels, lane.channel);

  Value x[kEnd + S::kPast], d_y[kEnd + S::kPast];
#pragma unroll
  for (int place = 0; place < kEnd + S::kPast; ++place) {
    const int token = places.token(place);
    x[place] = inputs[token];
    if (place >= S::kPast) d_y[place] = d_outputs[token];
  }

  Window<S> window = kUsual ? window_of<S>(x) : window_before<S>(in, chunk, lane.channel, x);
  const bool stores = lane.stores && params.d_x;
  float d_x[kEnd + S::kPast][S::kSize] = {};
#pragma unroll
  for (int place = S::kPast; place < kEnd + S::kPast; ++place) {
    // The cotangent of the sum, before the activation.
    float sums[S::kSize], d_sums[S::kSize];
    window.push(x[place]);
    window.convolve(filter, [&](int back) { return sees(place, back); }, sums);
    d_y[place].to(d_sums);
#pragma unroll
    for (int c = 0; c < S::kSize; ++c)
      d_sums[c] = select(kUsual || in.silu, d_sums[c] * silu_slope(sums[c]), d_sums[c]);

    // Add it to the gradient of each input and tap that the sum used.
#pragma unroll
    for (int back = 0; back < S::kWidth; ++back) {
      const auto add = [&](float& sum, float a, float b) { sum = select(sees(place, back), fmaf(a, b, sum), sum); };
#pragma unroll
      for (int c = 0; c < S::kSize; ++c) {
        add(d_x[place - back][c], filter.taps[back][c], d_sums[c]);
        if (place < kEnd) add(d_filter[back][c], window.inputs[back][c], d_sums[c]);
        if (place < kEnd && back == 0) add(d_filter[S::kWidth][c], 1.f, d_sums[c]);
      }
    }

    // The window's oldest input reaches no later output, so its gradient is complete.
    const int done = place - S::kPast;
    if (done >= S::kPast) {
      const int token = places.token(done);
      const Value value = Value::from(d_x[done]);
      if (stores & sees(done, 0)) d_inputs[token] = value;
    } else if (const int back = S::kPast - done;
               !kUsual && chunk.first == 0 && params.d_state && back < in.width && lane.stores) {
#pragma unroll
      for (float& value : d_x[done]) value = chunk.sequence.read >= 0 ? value : 0.f;
      AnyVector<S::kSize>::store(params.d_state, state_index(in, chunk.index, back, lane.channel), d_x[done]);
    }
  }
}

// The final state is a copy of the last inputs. Adds its cotangent to those that this thread has just written.
template <typename S>
__device__ __forceinline__ void pull_back_final_state(const BackwardParams& params, const Chunk& chunk, int channel) {
  const Inputs& in = params.in;
  const Sequence& sequence = chunk.sequence;
#pragma unroll 1
  for (int back = 1; back < in.width; ++back) {
    const int position = sequence.length - back;
    const bool is_token = position >= 0;
    const Floats target = is_token ? params.d_x : params.d_state;
    if (target && max(position, 0) / kChunk * kChunk == chunk.first && (is_token || sequence.read >= 0)) {
      const int64_t to = is_token ? int64_t{sequence.token(position)} * in.channels + channel
                                  : state_index(in, chunk.index, -position, channel);
      const int64_t from = state_index(in, chunk.index, back, channel);
#pragma unroll 1
      for (int c = 0; c < S::kSize; ++c) target.store(to + c, target[to + c] + params.d_final[from + c]);
    }
    if (is_token && sequence.fresh(position)) return;
  }
}

// Adds up the warps' sums in a fixed order, and writes them as partial sum number `part` of the call.
template <typename S>
__device__ __forceinline__ void store_filter_gradient(const BackwardParams& params, int tile, int64_t part,
                                                      const FilterGradient<S>& d_filter) {
  constexpr int kTile = 32 * S::kSize;
  __shared__ __align__(16) float of_warps[kWarps][S::kWidth + 1][kTile];
  const Inputs& in = params.in;
#pragma unroll
  for (int i = 0; i <= S::kWidth; ++i) {
    Vector<float, S::kSize>::from(d_filter[i]).store(&of_warps[threadIdx.x / 32][i][threadIdx.x % 32 * S::kSize]);
  }
  __syncthreads();
  for (int item = threadIdx.x; item < (S::kWidth + 1) * kTile; item += 32 * kWarps) {
    const int i = item / kTile, channel = tile * kTile + item % kTile;
    if (channel >= in.channels) continue;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[warp][i][item % kTile];
    if (i < in.width) params.d_weight[(part * in.width + in.width - 1 - i) * in.channels + channel] = sum;
    if (i == S::kWidth && params.d_bias) params.d_bias[part * in.channels + channel] = sum;
  }
}

// Grid: `parts` blocks for each row and tile of channels.
// Warps: four, all alike. They take neighbouring chunks, so the inputs that two chunks need stay in cache. A thread
//   sums the filter's gradient over its chunks in registers.
// Shared memory: each warp's sums, which the block adds up at the end.
template <typename S>
__global__ void __launch_bounds__(32 * kWarps, kBlocks) conv_backward(const BackwardParams params) {
  const Inputs& in = params.in;
  const int tile = blockIdx.x % Lane<S>::tiles(in), part = blockIdx.x / Lane<S>::tiles(in);
  const Lane<S> lane(in, tile);
  const Filter<S> filter(in, {in, lane.channel});
  FilterGradient<S> d_filter = {};

  // Only a sequence's first chunk reaches d_state.
  const int chunks = params.d_x || in.sequences.offsets ? in.sequences.chunks_per_row(kChunk) : 1;
  for (int number = part % params.parts * kWarps + warp_id(); number < chunks; number += params.parts * kWarps) {
    const Chunk chunk(in.sequences, part / params.parts, number);
    if (!chunk.has_work() || (!params.d_x && chunk.first > 0)) continue;
    const Places<S> places(in, chunk.sequence, chunk.first);
    if (S::kSize > 1 && in.silu && chunk.first > 0 && places.plain()) {
      pull_back_outputs<true>(params, chunk, places, lane, filter, d_filter);
    } else {
      pull_back_outputs<false>(params, chunk, places, lane, filter, d_filter);
    }
    if (params.d_final && lane.stores) pull_back_final_state<S>(params, chunk, lane.channel);
  }
  if (params.d_weight) store_filter_gradient<S>(params, tile, part, d_filter);

  // A loop of its own, because the one above has no registers to spare.
  if (!params.d_x || !in.sequences.has_padding()) return;
  for (int number = part % params.parts * kWarps + warp_id(); number < chunks; number += params.parts * kWarps) {
    clear_tile_padding<S>(in, params.d_x, part / params.parts, number, lane);
  }
}

}  // namespace

void backward(const BackwardParams& params, const Device& device) {
  const Inputs& in = params.in;
  const auto start = [&]<typename S>(S) {
    const int64_t blocks = int64_t{in.sequences.rows} * params.parts * Lane<S>::tiles(in);
    launch(conv_backward<S>, {blocks, 32 * kWarps}, device, params);
  };
  dispatch_shape(in, start, params.d_y, params.d_x, params.d_state);
}

}  // namespace jax_ssm::conv
