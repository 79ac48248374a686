// Finds the state that each time split starts from, so that all can then run at once. A time split turns a state S into
// decay * S + added. One kernel finds `decay` and `added` for every time split, and a second applies them in order. The
// backward pass does the same with the state's gradient.
#include <algorithm>

#include "common/launch.cuh"
#include "scan/staging.cuh"

namespace jax_ssm::scan {
namespace {

constexpr int kJoinThreads = 128, kJoinBlocks = 2048;
constexpr int kJoinBatch = 8;  // time splits whose loads are in flight together

template <typename T>
struct Shared {
  TokenStagingBuffer<T> source, dt, z;
  StagingBuffer<1> weights;
  ChannelTables channels;
  ChunkTables chunks[2];
};

// Leaves `added` in carry.starts and `decay` in carry.decays.
//
// Grid: a block for each time split and tile of channels.
// Warps: four, all alike. For each chunk a thread prepares one token, and advances its cell from a zero state.
// Shared memory: `Shared`, with the staging buffers of the next chunk and two stages of a chunk's tables.
template <bool kBackward, typename T>
__global__ void __launch_bounds__(kThreads, kIsAny<T> ? 4 : 5) scan_summarize_time_splits(const CarryParams params) {
  __shared__ Shared<T> shared;
  const Inputs& in = params.in;
  const Plan& plan = params.plan;
  const Work work(in, plan);
  if (!work.exists() || (!params.finish && (kBackward ? work.first() : work.last()))) return;
  const Columns<T> columns(in, plan, work);
  const WeightColumns<T> weights(in, plan, work);
  const Floats source = kBackward ? params.d_y : in.x;
  const bool gated = kBackward && source && in.z;
  const auto fetch = [&](Token token) {
    if (source) columns.fetch(shared.source, source, token);
    columns.fetch(shared.dt, in.dt, token);
    if (gated) columns.fetch(shared.z, in.z, token);
    weights.fetch(shared.weights, token);
    ptx::commit_copies();
  };
  constexpr int kStride = kBackward ? -kChunk : kChunk;
  int position = kBackward ? work.last_chunk() : work.begin;
  Token next(work, position);
  fetch(next);

  const Cell cell(false);
  const CellView view = {in, plan, work, cell};
  Values rates, added = {};
  float elapsed[2] = {}, reset = 0.f;
  view.load_rates(rates);
  shared.channels.fill(in, work);
  __syncthreads();

  for (; position >= work.begin && position < work.end; position += kStride) {
    const Token token = next;
    next = Token(work, position + kStride);
    Octet delta, input = {}, z, unused;
    ptx::wait_copies<0>();
    columns.read(shared.dt, in.dt, delta);
    to_step_sizes(in.step_size, shared.channels, token, delta, unused);
    if (source) columns.read(shared.source, source, input);
    if (gated) {
      columns.read(shared.z, in.z, z);
      unrolled<8>([&](int i) { input[i] *= silu(z[i]); });
    }
    if (!kBackward) unrolled<8>([&](int i) { input[i] *= delta[i]; });
    ChunkTables& chunk = shared.chunks[position / kChunk % 2];
    chunk.fill(token, delta, input, weights.read(shared.weights));
    fetch(next);
    __syncthreads();

    float chunk_elapsed[2] = {};
    unrolled<kChunk>([&](int i) {
      const int t = kBackward ? kChunk - 1 - i : i;
      const float4 steps = chunk.steps[t][cell.pair][cell.octet];
      const float4 token_weights = chunk.weights[t][4 * kBackward + cell.quad], resets = chunk.resets[t / 4];
      for_cell([&](int c, int s) {
        const float decay = ptx::exp2(fmaf(part(steps, 2 * c), rates[c][s], part(resets, t % 4)));
        const float input = part(steps, 2 * c + 1), weight = part(token_weights, s);
        added[c][s] = kBackward ? decay * fmaf(input, weight, added[c][s]) : fmaf(decay, added[c][s], input * weight);
      });
      unrolled<2>([&](int c) { chunk_elapsed[c] += part(steps, 2 * c); });
      reset += part(resets, t % 4);
    });
    unrolled<2>([&](int c) { elapsed[c] += chunk_elapsed[c]; });
  }

  ptx::wait_copies<0>();
  if (kIsAny<T>) {
    Values constant;
    view.load_constant(kBackward ? in.C : in.B, constant);
    for_cell([&](int c, int s) { added[c][s] *= constant[c][s]; });
  }
  Values decays;
  for_cell([&](int c, int s) { decays[c][s] = ptx::exp2(fmaf(elapsed[c], rates[c][s], reset)); });
  view.store_slice(params.carry.starts, added);
  view.store_slice(params.carry.decays, decays);
}

// Takes one element along one sequence, and replaces each time split's `added` by what the time split starts from.
template <bool kBackward>
__device__ __forceinline__ void join(const CarryParams& params, int index, int64_t element) {
  const auto& [in, plan, carry, d_y, finish] = params;
  const Sequence sequence = in.sequences.at(index);
  const int count = sequence.length > plan.longest_whole ? ceil_div(sequence.length, plan.time_split_size) : 1;
  const int summaries = finish ? count : count - 1;
  if (summaries == 0) return;

  const int64_t elements = int64_t{in.channels} * kSlice;
  const int column = plan.column + element % kSlice;
  const auto in_row = [&](int row) { return (int64_t{row} * in.channels + element / kSlice) * in.state_size + column; };
  float value = kBackward ? 0.f : sequence.blank();
  if (kBackward ? bool(carry.from) : sequence.read >= 0) value = carry.from[in_row(kBackward ? index : sequence.read)];

  const int first = in.sequences.first_chunk(index, plan.time_split_size);
  const auto at = [&](int i) { return (first + (kBackward ? count - 1 - i : i)) * elements + element; };
  for (int done = 0; done < summaries; done += kJoinBatch) {
    float added[kJoinBatch], decays[kJoinBatch];
    unrolled<kJoinBatch>([&](int i) {
      if (done + i < summaries) added[i] = carry.starts[at(done + i)], decays[i] = carry.decays[at(done + i)];
    });
    unrolled<kJoinBatch>([&](int i) {
      if (done + i >= summaries) return;
      carry.starts[at(done + i)] = value;
      value = fmaf(decays[i], value, added[i]);
    });
  }
  if (!finish) {
    carry.starts[at(count - 1)] = value;
  } else if (sequence.write >= 0) {
    carry.to.store(in_row(sequence.write), kBackward && sequence.read < 0 ? 0.f : value);
  }
}

// Grid: a thread for each element of a slice of the state, for as many sequences at once as make about kJoinBlocks.
// Warps: all alike. A thread loops over several sequences, because most sequences of a packed row are not split.
// Shared memory: none.
template <bool kBackward>
__global__ void __launch_bounds__(kJoinThreads) scan_join_time_splits(const CarryParams params) {
  const Inputs& in = params.in;
  const int64_t elements = int64_t{in.channels} * kSlice;
  const int blocks = ceil_div(elements, kJoinThreads);
  const int64_t element = int64_t{kJoinThreads} * (blockIdx.x % blocks) + threadIdx.x;
  if (element >= elements || params.plan.column + element % kSlice >= in.state_size) return;
  for (int index = blockIdx.x / blocks; index < in.sequences.count(); index += gridDim.x / blocks) {
    join<kBackward>(params, index, element);
  }
}

template <bool kBackward>
void carry(const CarryParams& params, const Device& device) {
  const Inputs& in = params.in;
  const Grid grid = {int64_t{params.plan.time_splits(in.sequences)} * params.plan.tiles, kThreads};
  dispatch_tokens(in, params.plan,
                  [&]<typename T>(T) { launch(scan_summarize_time_splits<kBackward, T>, grid, device, params); });
  const int blocks = ceil_div(int64_t{in.channels} * kSlice, kJoinThreads);
  const int64_t at_once = std::min(in.sequences.count(), ceil_div(kJoinBlocks, blocks));
  launch(scan_join_time_splits<kBackward>, {at_once * blocks, kJoinThreads}, device, params);
}

}  // namespace

void carry_forward(const CarryParams& params, const Device& device) { carry<false>(params, device); }
void carry_backward(const CarryParams& params, const Device& device) { carry<true>(params, device); }

}  // namespace jax_ssm::scan
