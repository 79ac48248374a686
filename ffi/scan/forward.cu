// The forward pass: a block walks one segment for one tile of channels, with the state in registers.
#include "common/launch.cuh"
#include "scan/staging.cuh"

namespace jax_ssm::scan {
namespace {

template <typename T>
struct Shared {
  TokenInbox<T> x, dt, z;
  Inbox<1> weights;
  ChannelTables channels;
  ChunkTables chunk;
  Octets<kThreads> skips;           // D·x
  float4 outputs[kChunk][4][2][8];  // [token][pair][half][octet ^ 4 * half]: two quads' shares of two channels' S·C
};

// Takes the state through a chunk.
template <typename T>
__device__ __forceinline__ void advance(Shared<T>& shared, const Cell& cell, const Values& rates, const Values& B,
                                        const Values& C, Values& state) {
  const ChunkTables& chunk = shared.chunk;
  const int half = cell.quad / 2;
  float4 next_steps = chunk.steps[0][cell.pair][cell.octet], next_B = chunk.weights[0][cell.quad], wipes;
  unrolled<kChunk>([&](int t) {
    // Loads cannot pass the store below, so they run a token ahead.
    const float4 steps = next_steps, token_B = next_B, token_C = chunk.weights[t][4 + cell.quad];
    if (t % 4 == 0) wipes = chunk.wipes[t / 4];
    if (t + 1 < kChunk) {
      next_steps = chunk.steps[t + 1][cell.pair][cell.octet];
      next_B = chunk.weights[t + 1][cell.quad];
    }
    float sums[2] = {};
    for_cell([&](int c, int s) {
      const float decay = ptx::exp2(fmaf(part(steps, 2 * c), rates[c][s], part(wipes, t % 4)));
      const float write = part(token_B, s) * (kIsAny<T> ? B[c][s] : 1.f);
      const float read = part(token_C, s) * (kIsAny<T> ? C[c][s] : 1.f);
      state[c][s] = fmaf(decay, state[c][s], part(steps, 2 * c + 1) * write);
      sums[c] = fmaf(state[c][s], read, sums[c]);
    });
    float4& shares = shared.outputs[t][cell.pair][half][cell.octet ^ 4 * half];
    reinterpret_cast<float2*>(&shares)[cell.quad % 2] = {sums[0], sums[1]};
  });
}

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
  __shared__ Shared<T> shared;
  const Inputs& in = params.in;
  const Plan& plan = params.plan;
  const Work work(in, plan);
  if (!work.exists()) return;
  const Columns<T> columns(in, plan, work);
  const WeightColumns<T> weights(in, plan, work);
  const auto fetch = [&](Token token) {
    columns.fetch(shared.x, in.x, token);
    columns.fetch(shared.dt, in.dt, token);
    if (in.z) columns.fetch(shared.z, in.z, token);
    weights.fetch(shared.weights, token);
    ptx::commit_copies();
  };
  Token next(work, work.begin);
  fetch(next);

  const Cell cell(false);
  const CellView view = {in, plan, work, cell};
  Values rates, state, B, C;
  view.load_rates(rates);
  if (kIsAny<T>) view.load_constant(in.B, B), view.load_constant(in.C, C);
  if (params.carry.starts) {
    view.load_slice(params.carry.starts, state);
  } else if (work.sequence.read >= 0) {
    view.load(params.carry.from, work.sequence.read, state);
  } else {
    view.fill(work.sequence.blank(), state);
  }
  shared.channels.fill(in, work);
  CheckpointCursor checkpoint(view, params.checkpoints, work.begin);
  __syncthreads();

  for (int position = work.begin; position < work.end; position += kChunk) {
    // 1. Prepare this chunk's tokens, and send for the next one's.
    const Token token = next;
    next = Token(work, position + kChunk);
    Octet x, delta, input, z, skip, unused;
    ptx::wait_copies<0>();
    columns.read(shared.x, in.x, x);
    columns.read(shared.dt, in.dt, delta);
    columns.read(shared.z, in.z, z);
    const float4 own_weights = weights.read(shared.weights);
    to_step_sizes(in.step_size, shared.channels, token, delta, unused);
    shared.channels.D.load(skip);
    unrolled<8>([&](int i) { input[i] = delta[i] * x[i], skip[i] *= x[i]; });
    shared.skips.store(skip);
    shared.chunk.fill(token, delta, input, own_weights);
    fetch(next);
    if (params.checkpoints.states) {
      unrolled<2>([&](int c) {
        if (c < checkpoint.channels)
          Vector<float>::from(state[c]).store(checkpoint.elements + c * params.checkpoints.width);
      });
      checkpoint.move(in, params.checkpoints, 1);
    }
    __syncthreads();

    // 2. The recurrence.
    advance<T>(shared, cell, rates, B, C, state);
    __syncthreads();

    // 3. Finish y.
    Octet y;
    collect_outputs(shared, y);
    if (params.sums && token.real()) {
      add_over_slices(in, plan,
                      params.sums + (int64_t{token.index()} * plan.tiles + work.tile) * kTile + 8 * own_octet(), y);
    }
    if (plan.column + kSlice < in.state_size) continue;
    shared.skips.load(skip);
    unrolled<8>([&](int i) { y[i] += skip[i]; });
    if (in.z) unrolled<8>([&](int i) { y[i] *= silu(z[i]); });
    columns.store(params.y, token, y);
  }

  ptx::wait_copies<0>();
  const Work same(in, plan);  // worked out again, since the loop has no registers to spare
  if (same.last() && same.sequence.write >= 0)
    CellView{in, plan, same, cell}.store(params.carry.to, same.sequence.write, state);
}

}  // namespace

void forward(const ForwardParams& params, const Device& device) {
  const int64_t blocks = int64_t{params.plan.segments(params.in.sequences)} * params.plan.tiles;
  dispatch_tokens(params.in, params.plan,
                  [&]<typename T>(T) { launch(forward_kernel<T>, {blocks, kThreads}, device, params); });
}

}  // namespace jax_ssm::scan
