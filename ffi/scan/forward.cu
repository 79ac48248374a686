// The forward pass: a block walks one segment for one tile of channels, with the state in registers.
#include "common/chain_flags.cuh"
#include "common/launch.cuh"
#include "scan/staging.cuh"

namespace jax_ssm::scan {
namespace {

constexpr int kBatch = 2;  // tokens whose outputs are stored together

template <typename T>
struct Shared {
  TokenInbox<T> x[2], z[2], dt;  // x and z stay until y is finished, so chunks take turns
  Inbox<1> weights;
  ChannelTables channels;
  ChunkTables chunk;
  float4 outputs[kChunk][4][2][8];  // [token][pair][half][octet ^ 4 * half]: two quads' shares of two channels' S·C
  uint32_t block_index;             // if blocks are chained
};

// Takes a cell's state through chunks.
template <typename T>
struct Walker {
  Shared<T>& shared;
  const Cell& cell;
  Values rates, state, B, C;

  // For a chunk in which no token clears the state.
  __device__ __forceinline__ void walk() {
    const ChunkTables& chunk = shared.chunk;
    float4 next_steps = chunk.steps[0][cell.pair][cell.octet], next_B = chunk.weights[0][cell.quad];
    float2 outputs[kBatch];
    unrolled<kChunk>([&](int t) {
      // Loads cannot pass the stores below, so they run a token ahead.
      const float4 steps = next_steps, token_B = next_B, token_C = chunk.weights[t][4 + cell.quad];
      if (t + 1 < kChunk) {
        next_steps = chunk.steps[t + 1][cell.pair][cell.octet];
        next_B = chunk.weights[t + 1][cell.quad];
      }
      outputs[t % kBatch] = advance(steps, token_B, token_C, false);
      if ((t + 1) % kBatch == 0) unrolled<kBatch>([&](int i) { output(t + 1 - kBatch + i) = outputs[i]; });
    });
  }

  __device__ __forceinline__ void walk_and_wipe() {
    const ChunkTables& chunk = shared.chunk;
#pragma unroll 1
    for (int t = 0; t < kChunk; ++t) {
      const float4* weights = chunk.weights[t] + cell.quad;
      const float wipe = reinterpret_cast<const float*>(chunk.wipes)[t];
      output(t) = advance(chunk.steps[t][cell.pair][cell.octet], weights[0], weights[4], true, wipe);
    }
  }

 private:
  // Gives the cell's shares of its two channels' S·C.
  __device__ __forceinline__ float2 advance(float4 steps, float4 token_B, float4 token_C, bool wipes,
                                            float wipe = 0.f) {
    Values decays;
    float sums[2] = {};
    for_cell([&](int c, int s) {
      const float delta = part(steps, 2 * c);
      decays[c][s] = ptx::exp2(wipes ? fmaf(delta, rates[c][s], wipe) : delta * rates[c][s]);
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

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 5 : 4) forward_kernel(const ForwardParams params) {
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(shared_memory());
  const Inputs& in = params.in;
  const Plan& plan = params.plan;
  const uint32_t block = params.relay ? take_block_index(params.relay, shared.block_index) : blockIdx.x;
  const Work work(in, plan, own_work<false>(in, plan, bool{params.relay}, block));
  if (!work.exists()) return;
  const Columns<T> columns(in, plan, work);
  const WeightColumns<T> weights(in, plan, work);
  const auto side_of = [](uint32_t position) { return position / kChunk % 2; };
  const auto fetch = [&](Token token, int side) {
    columns.fetch(shared.x[side], in.x, token);
    columns.fetch(shared.dt, in.dt, token);
    if (in.z) columns.fetch(shared.z[side], in.z, token);
    weights.fetch(shared.weights, token);
    ptx::commit_copies();
  };
  Token next(work, work.begin);
  fetch(next, side_of(work.begin));

  const Cell cell(false);
  const CellView view = {in, plan, work, cell};
  Walker<T> walker = {shared, cell};
  view.load_rates(walker.rates);
  if (kIsAny<T>) view.load_constant(in.B, walker.B), view.load_constant(in.C, walker.C);
  shared.channels.fill(in, work);
  if (params.carry.starts && !(params.relay ? work.first() : work.whole())) {
    if (params.relay) wait_for_flag(params.relay, view.flag());
    view.load_slice(params.carry.starts, walker.state);
  } else if (work.sequence.read >= 0) {
    view.load(params.carry.from, work.sequence.read, walker.state);
  } else {
    view.fill(work.sequence.blank(), walker.state);
  }
  CheckpointCursor checkpoint(view, params.checkpoints, work.begin);
  __syncthreads();

  for (int position = work.begin; position < work.end; position += kChunk) {
    // 1. Prepare this chunk's tokens, and send for the next one's.
    const Token token = next;
    const int side = side_of(position);
    next = Token(work, position + kChunk);
    Octet x, delta, input, unused;
    ptx::wait_copies<0>();
    columns.read(shared.x[side], in.x, x);
    columns.read(shared.dt, in.dt, delta);
    const float4 own_weights = weights.read(shared.weights);
    to_step_sizes(in.step_size, shared.channels, token, delta, unused);
    unrolled<8>([&](int i) { input[i] = delta[i] * x[i]; });
    shared.chunk.fill(token, delta, input, own_weights);
    fetch(next, side ^ 1);
    if (params.checkpoints.states) {
      unrolled<2>([&](int c) {
        if (c < checkpoint.channels)
          Vector<float>::from(walker.state[c]).store(checkpoint.elements + c * params.checkpoints.width);
      });
      checkpoint.move(in, params.checkpoints, 1);
    }

    // 2. The recurrence.
    __syncthreads_or(token.fresh()) ? walker.walk_and_wipe() : walker.walk();
    __syncthreads();

    // 3. Finish y.
    Octet y, D, z;
    collect_outputs(shared, y);
    if (params.sums && token.real()) {
      add_over_slices(in, plan,
                      params.sums + (int64_t{token.index()} * plan.tiles + work.tile) * kTile + 8 * own_octet(), y);
    }
    if (plan.column + kSlice < in.state_size) continue;
    shared.channels.D.load(D);
    columns.read(shared.x[side], in.x, x);
    unrolled<8>([&](int i) { y[i] = fmaf(D[i], x[i], y[i]); });
    if (in.z) {
      columns.read(shared.z[side], in.z, z);
      unrolled<8>([&](int i) { y[i] *= silu(z[i]); });
    }
    columns.store(params.y, token, y);
  }

  ptx::wait_copies<0>();
  // Worked out again, since the loop has no registers to spare.
  const Work same(in, plan,
                  own_work<false>(in, plan, bool{params.relay}, params.relay ? shared.block_index : blockIdx.x));
  const CellView same_view = {in, plan, same, cell};
  if (same.last()) {
    if (same.sequence.write >= 0) same_view.store(params.carry.to, same.sequence.write, walker.state);
  } else if (params.relay) {
    same_view.store_slice(params.carry.starts, walker.state, 1);
    signal_flag(params.relay, same_view.flag(1));
  }
}

}  // namespace

void forward(const ForwardParams& params, const Device& device) {
  const int64_t blocks = int64_t{params.plan.segments(params.in.sequences)} * params.plan.tiles;
  clear(params.relay, device);
  dispatch_tokens(params.in, params.plan, [&]<typename T>(T) {
    launch(forward_kernel<T>, {blocks, kThreads, sizeof(Shared<T>)}, device, params);
  });
}

}  // namespace jax_ssm::scan
