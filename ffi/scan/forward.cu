// The selective scan's forward pass.
#include "common/chain_flags.cuh"
#include "common/launch.cuh"
#include "scan/staging.cuh"

namespace jax_ssm::scan {
namespace {

constexpr int kBatch = 2;  // tokens whose outputs are stored together

template <typename T>
struct Shared {
  TokenStagingBuffer<T> x[2], z[2], dt;  // the epilogue reads x and z, so they have two stages
  StagingBuffer<1> weights;
  ChannelTables channels;
  ChunkTables chunk;
  // [token][pair][half][octet ^ 4 * half]: two quads' partial sums of S·C, for two channels
  float4 outputs[kChunk][4][2][8];
  uint32_t block_index;  // if blocks are chained
};

// Advances a cell's state over the 16 tokens of a chunk.
template <typename T>
struct Recurrence {
  Shared<T>& shared;
  const Cell& cell;
  Values rates, state, B, C;

  // For a chunk in which no token resets the state.
  __device__ __forceinline__ void run() {
    const ChunkTables& chunk = shared.chunk;
    float4 next_steps = chunk.steps[0][cell.pair][cell.octet], next_B = chunk.weights[0][cell.quad];
    float2 outputs[kBatch];
    unrolled<kChunk>([&](int t) {
      // The compiler cannot move loads above the stores below, so they are written a token ahead.
      const float4 steps = next_steps, token_B = next_B, token_C = chunk.weights[t][4 + cell.quad];
      if (t + 1 < kChunk) {
        next_steps = chunk.steps[t + 1][cell.pair][cell.octet];
        next_B = chunk.weights[t + 1][cell.quad];
      }
      outputs[t % kBatch] = advance(steps, token_B, token_C, false);
      if ((t + 1) % kBatch == 0) unrolled<kBatch>([&](int i) { output(t + 1 - kBatch + i) = outputs[i]; });
    });
  }

  __device__ __forceinline__ void run_with_resets() {
    const ChunkTables& chunk = shared.chunk;
#pragma unroll 1
    for (int t = 0; t < kChunk; ++t) {
      const float4* weights = chunk.weights[t] + cell.quad;
      const float reset = reinterpret_cast<const float*>(chunk.resets)[t];
      output(t) = advance(chunk.steps[t][cell.pair][cell.octet], weights[0], weights[4], true, reset);
    }
  }

 private:
  // Advances the state by one token, and returns the cell's partial sums of its two channels' S·C.
  __device__ __forceinline__ float2 advance(float4 steps, float4 token_B, float4 token_C, bool resets,
                                            float reset = 0.f) {
    Values decays;
    float sums[2] = {};
    for_cell([&](int c, int s) {
      const float delta = part(steps, 2 * c);
      decays[c][s] = ptx::exp2(resets ? fmaf(delta, rates[c][s], reset) : delta * rates[c][s]);
    });
    for_cell([&](int c, int s) {
      const float write = part(token_B, s) * (kIsAny<T> ? B[c][s] : 1.f);
      state[c][s] = fmaf(decays[c][s], state[c][s], part(steps, 2 * c + 1) * write);
    });
    for_cell([&](int c, int s) {
      const float read = part(token_C, s) * (kIsAny<T> ? C[c][s] : 1.f);
      sums[c] = s ? fmaf(state[c][s], read, sums[c]) : state[c][s] * read;
    });
    return {sums[0], sums[1]};
  }

  __device__ __forceinline__ float2& output(int t) const {
    const int half = cell.quad / 2;
    return reinterpret_cast<float2*>(&shared.outputs[t][cell.pair][half][cell.octet ^ 4 * half])[cell.quad % 2];
  }
};

template <typename T>
__device__ __forceinline__ void collect_outputs(const Shared<T>& shared, Octet& y) {
  unrolled<4>([&](int j) {
    const float4 low = shared.outputs[own_row()][j][0][own_octet()];
    const float4 high = shared.outputs[own_row()][j][1][own_octet() ^ 4];
    y[2 * j] = (low.x + low.z) + (high.x + high.z);
    y[2 * j + 1] = (low.y + low.w) + (high.y + high.w);
  });
}

// Grid: a block for each time split and tile of channels.
// Warps: four, all alike. For each chunk a thread prepares one token, advances its cell of the state in registers, and
//   finishes y for its token.
// Shared memory: `Shared`, with the staging buffers of the next chunk, the tables of this one, and its partial sums.
template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 5 : 4) scan_forward(const ForwardParams params) {
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(shared_memory());
  const Inputs& in = params.in;
  const Plan& plan = params.plan;
  const uint32_t block = params.chain ? take_block_index(params.chain, shared.block_index) : blockIdx.x;
  const Work work(in, plan, own_work<false>(in, plan, bool{params.chain}, block));
  if (!work.exists()) return;
  const Columns<T> columns(in, plan, work);
  const WeightColumns<T> weights(in, plan, work);
  const auto stage_of = [](uint32_t position) { return position / kChunk % 2; };
  const auto fetch = [&](Token token, int stage) {
    columns.fetch(shared.x[stage], in.x, token);
    columns.fetch(shared.dt, in.dt, token);
    if (in.z) columns.fetch(shared.z[stage], in.z, token);
    weights.fetch(shared.weights, token);
    ptx::commit_copies();
  };
  Token next(work, work.begin);
  fetch(next, stage_of(work.begin));

  const Cell cell(false);
  const CellView view = {in, plan, work, cell};
  Recurrence<T> recurrence = {shared, cell};
  view.load_rates(recurrence.rates);
  if (kIsAny<T>) view.load_constant(in.B, recurrence.B), view.load_constant(in.C, recurrence.C);
  shared.channels.fill(in, work);
  if (params.carry.starts && !(params.chain ? work.first() : work.whole())) {
    if (params.chain) wait_for_flag(params.chain, view.flag());
    view.load_slice(params.carry.starts, recurrence.state);
  } else if (work.sequence.read >= 0) {
    view.load(params.carry.from, work.sequence.read, recurrence.state);
  } else {
    view.fill(work.sequence.blank(), recurrence.state);
  }
  CheckpointCursor checkpoint(view, params.checkpoints, work.begin);
  __syncthreads();

  for (int position = work.begin; position < work.end; position += kChunk) {
    // 1. The prologue: prepare this chunk's tokens, and start to copy the next one's.
    const Token token = next;
    const int stage = stage_of(position);
    next = Token(work, position + kChunk);
    Octet x, delta, input, unused;
    ptx::wait_copies<0>();
    columns.read(shared.x[stage], in.x, x);
    columns.read(shared.dt, in.dt, delta);
    const float4 own_weights = weights.read(shared.weights);
    to_step_sizes(in.step_size, shared.channels, token, delta, unused);
    unrolled<8>([&](int i) { input[i] = delta[i] * x[i]; });
    shared.chunk.fill(token, delta, input, own_weights);
    fetch(next, stage ^ 1);
    if (params.checkpoints.states) {
      unrolled<2>([&](int c) {
        if (c < checkpoint.channels)
          Vector<float>::from(recurrence.state[c]).store(checkpoint.elements + c * params.checkpoints.width);
      });
      checkpoint.move(in, params.checkpoints, 1);
    }

    // 2. The recurrence.
    __syncthreads_or(token.fresh()) ? recurrence.run_with_resets() : recurrence.run();
    __syncthreads();

    // 3. The epilogue: add up S·C, apply D and the gate, and store y.
    Octet y, D, z;
    collect_outputs(shared, y);
    if (params.sums && token.real()) {
      add_over_slices(in, plan,
                      params.sums + (int64_t{token.index()} * plan.tiles + work.tile) * kTile + 8 * own_octet(), y);
    }
    if (plan.column + kSlice < in.state_size) continue;
    shared.channels.D.load(D);
    columns.read(shared.x[stage], in.x, x);
    unrolled<8>([&](int i) { y[i] = fmaf(D[i], x[i], y[i]); });
    if (in.z) {
      columns.read(shared.z[stage], in.z, z);
      unrolled<8>([&](int i) { y[i] *= silu(z[i]); });
    }
    columns.store(params.y, token, y);
  }

  ptx::wait_copies<0>();
  // The work is derived again, because the loop has no registers to keep it in.
  const Work same(in, plan,
                  own_work<false>(in, plan, bool{params.chain}, params.chain ? shared.block_index : blockIdx.x));
  const CellView same_view = {in, plan, same, cell};
  if (same.last()) {
    if (same.sequence.write >= 0) same_view.store(params.carry.to, same.sequence.write, recurrence.state);
  } else if (params.chain) {
    same_view.store_slice(params.carry.starts, recurrence.state, 1);
    signal_flag(params.chain, same_view.flag(1));
  }
}

}  // namespace

void forward(const ForwardParams& params, const Device& device) {
  const int64_t blocks = int64_t{params.plan.time_splits(params.in.sequences)} * params.plan.tiles;
  clear(params.chain, device);
  dispatch_tokens(params.in, params.plan, [&]<typename T>(T) {
    launch(scan_forward<T>, {blocks, kThreads, sizeof(Shared<T>)}, device, params);
  });
}

}  // namespace jax_ssm::scan
