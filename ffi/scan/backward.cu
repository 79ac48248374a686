// The selective scan's backward pass. A block runs over one time split from its end. For each chunk it recomputes the
// states from a checkpoint, and takes the state's gradient G back through them. With a = exp(Δ·A) and u = Δ·x, each
// token computes
//
//   G ← G + d_sum · C      d_C = Σ d_sum · S      d_B = Σ G · u      d_u = Σ G · B
//   G ← a · G              w = G · S_before       d_A = Σ w · Δ      d_Δ = Σ w · A + d_u · x
//
// where d_sum is the cotangent of S·C, which is d_y · silu(z).
#include "common/chain_flags.cuh"
#include "common/launch.cuh"
#include "scan/staging.cuh"

namespace jax_ssm::scan {
namespace {

constexpr int kSumWarps = 4;

enum ByChannel { kOutput, kInputGradient, kStepGradient };  // the sums over state elements: S·C, d_u and Σ w · A
enum ByElement { kB, kC };                                  // the sums over channels: d_B and d_C

struct Shared {
  StagingBuffer<2> x, dt, z, d_y, checkpoint;
  StagingBuffer<1> own_weights;
  ChannelTables channels;
  Octets<kThreads> kept_x, kept_slope, kept_gate;  // from the prologue to the epilogue

  // Indices with a `^` are swizzled against bank conflicts.
  float4 steps[kChunk][4][2][8];  // [token][pair][channel][octet ^ 4 * channel]: Δ, u, d_sum, reset exponent
  float4 weights[kChunk][4][8];   // [token][element_xor][(quad of B, then of C) ^ 4 * (element_xor % 2)]

  // The partial sums that the shuffles leave for the epilogue.
  float4 by_channel[3][kChunk][4][8];  // [which][token][pair][octet]: two partial sums for each of two channels
  float4 by_element[2][kChunk][8][4];  // [which][token][partial][quad]

  uint32_t block_index;  // if blocks are chained
};
static_assert(sizeof(Shared) <= kPortableSharedBytes);

// The recurrence, as one thread sees it.
template <typename T>
struct Recurrence {
  Shared& shared;
  const Cell& cell;
  Values rates, gradient, d_A = {};
  Values B, C, d_B = {}, d_C = {};  // the factors that are constant, only for Any

  struct Operands {
    float4 steps[2], B, C;
  };

  __device__ __forceinline__ Operands load(int t) const {
    const int flip = 4 * (cell.element_xor % 2);
    const auto steps = [&](int channel) { return shared.steps[t][cell.pair][channel][cell.octet ^ 4 * channel]; };
    return {{steps(cell.channel_xor), steps(cell.channel_xor ^ 1)},
            shared.weights[t][cell.element_xor][cell.quad ^ flip],
            shared.weights[t][cell.element_xor][(4 + cell.quad) ^ flip]};
  }

  __device__ __forceinline__ float decay(const Operands& now, int c, int s) const {
    return ptx::exp2(fmaf(now.steps[c].x, rates[c][s], now.steps[c].w));
  }
  __device__ __forceinline__ float write(const Operands& now, int c, int s) const {
    return part(now.B, s) * (kIsAny<T> ? B[c][s] : 1.f);
  }
  __device__ __forceinline__ float read(const Operands& now, int c, int s) const {
    return part(now.C, s) * (kIsAny<T> ? C[c][s] : 1.f);
  }

  // The sum of values[c][s] * factor(c, s) over two quads' elements, for this thread's first channel.
  template <typename Factor>
  __device__ __forceinline__ static float sum_elements(const Values& values, Factor factor) {
    float sum = values[1][0] * factor(1, 0);
    unrolled<3>([&](int s) { sum = fmaf(values[1][s + 1], factor(1, s + 1), sum); });
    sum = __shfl_xor_sync(~0u, sum, 4);
    unrolled<4>([&](int s) { sum = fmaf(values[0][s], factor(0, s), sum); });
    return sum;
  }

  // The sum of values[c][s] * factor[c] over four octets' channels, for this thread's first element.
  __device__ __forceinline__ static float sum_channels(const Values& values, float factor0, float factor1) {
    float sums[2];
    unrolled<2>([&](int s) {
      const float other = __shfl_xor_sync(~0u, fmaf(values[1][s + 2], factor1, values[0][s + 2] * factor0), 16);
      sums[s] = fmaf(values[1][s], factor1, fmaf(values[0][s], factor0, other));
    });
    return sums[0] + __shfl_xor_sync(~0u, sums[1], 8);
  }

  __device__ __forceinline__ void publish(ByChannel which, int t, float sum) const {
    reinterpret_cast<float*>(&shared.by_channel[which][t][cell.pair][cell.octet])[cell.quad] = sum;
  }
  __device__ __forceinline__ void publish(ByElement which, int t, float sum) const {
    reinterpret_cast<float*>(
        &shared.by_element[which][t][2 * cell.pair + cell.octet % 2][cell.quad])[cell.element_xor] = sum;
  }

  // states[0] is the checkpoint. Both loops load a token ahead, as the compiler cannot move loads above stores.
  __device__ __forceinline__ void run(Values (&states)[kChunk + 1]) {
    Operands next = load(0);
    unrolled<kChunk>([&](int t) {
      const Operands now = next;
      if (t + 1 < kChunk) next = load(t + 1);
      Values& state = states[t + 1];
      for_cell([&](int c, int s) {
        state[c][s] = fmaf(decay(now, c, s), states[t][c][s], now.steps[c].y * write(now, c, s));
        if (kIsAny<T>) d_C[c][s] = fmaf(state[c][s], now.steps[c].z, d_C[c][s]);
      });
      const float output = sum_elements(state, [&](int c, int s) { return read(now, c, s); });
      const float token_d_C = sum_channels(state, now.steps[0].z, now.steps[1].z);
      publish(kOutput, t, output);
      publish(kC, t, token_d_C);
    });
    __syncwarp();  // stops the compiler from keeping the operands and decays of the loop above, which would spill

    unrolled<kChunk>([&](int i) {
      const int t = kChunk - 1 - i;
      const Operands now = next;
      if (t > 0) next = load(t - 1);
      for_cell([&](int c, int s) {
        gradient[c][s] = fmaf(now.steps[c].z, read(now, c, s), gradient[c][s]);
        if (kIsAny<T>) d_B[c][s] = fmaf(gradient[c][s], now.steps[c].y, d_B[c][s]);
      });
      const float d_input = sum_elements(gradient, [&](int c, int s) { return write(now, c, s); });
      const float token_d_B = sum_channels(gradient, now.steps[0].y, now.steps[1].y);
      Values w;
      for_cell([&](int c, int s) {
        gradient[c][s] *= decay(now, c, s);
        w[c][s] = gradient[c][s] * states[t][c][s];
        d_A[c][s] = fmaf(w[c][s], now.steps[c].x, d_A[c][s]);
      });
      const float d_step = sum_elements(w, [&](int c, int s) { return rates[c][s]; });
      publish(kInputGradient, t, d_input);
      publish(kB, t, token_d_B);
      publish(kStepGradient, t, d_step);
    });
  }
};

__device__ __forceinline__ float4& own_steps(Shared& shared, int i) {
  return shared.steps[own_row()][i / 2][i % 2][own_octet() ^ 4 * (i % 2)];
}

// The prologue: turns this thread's token, whose copies have finished, into what the recurrence reads.
template <typename T>
__device__ __forceinline__ void prepare(const BackwardParams& params, Shared& shared, const Columns<T>& columns,
                                        const WeightColumns<T>& weights, Token token, Octet& d_D) {
  const Inputs& in = params.in;
  Octet x, delta, slope, d_sum = {};
  columns.read(shared.x, in.x, x);
  columns.read(shared.dt, in.dt, delta);
  if (params.d_y) columns.read(shared.d_y, params.d_y, d_sum);
  const float4 own = weights.read(shared.own_weights);
  to_step_sizes(in.step_size, shared.channels, token, delta, slope);
  if (in.z) {
    Octet z, gate;
    columns.read(shared.z, in.z, z);
    unrolled<8>([&](int i) {
      gate[i] = d_sum[i] * silu_slope(z[i]);
      d_sum[i] *= silu(z[i]);
    });
    shared.kept_gate.store(gate);
  }
  shared.kept_x.store(x);
  shared.kept_slope.store(slope);
  unrolled<8>([&](int i) {
    own_steps(shared, i) = {delta[i], delta[i] * x[i], d_sum[i], token.reset_exponent()};
    d_D[i] = fmaf(d_sum[i], x[i], d_D[i]);
  });
  unrolled<4>([&](int order) {
    const float4 permuted = {part(own, order), part(own, 1 ^ order), part(own, 2 ^ order), part(own, 3 ^ order)};
    shared.weights[own_row()][order][own_octet() ^ 4 * (order % 2)] = permuted;
  });
}

// The epilogue: writes the gradients of this thread's token, which must be real.
template <typename T>
__device__ __forceinline__ void finish(const BackwardParams& params, Shared& shared, const Work& work,
                                       const Columns<T>& columns, Token token, Octet& d_dt_bias) {
  const int64_t place = int64_t{token.index()} * params.plan.tiles + work.tile;
  const int which = own_octet() / 4;
  float4 total = shared.by_element[which][own_row()][which][own_octet() % 4];
  unrolled<7>([&](int k) {
    const float4 partial = shared.by_element[which][own_row()][(k + 1) ^ which][own_octet() % 4];
    total = {total.x + partial.x, total.y + partial.y, total.z + partial.z, total.w + partial.w};
  });
  if (params.d_weights) reinterpret_cast<float4*>(params.d_weights)[8 * place + own_octet()] = total;

  Octet sums[3];
  unrolled<12>([&](int i) {
    const float4 partials = shared.by_channel[i / 4][own_row()][i % 4][own_octet()];
    sums[i / 4][i % 4 * 2] = partials.x + partials.y;
    sums[i / 4][i % 4 * 2 + 1] = partials.z + partials.w;
  });
  if (params.sums) {
    unrolled<3>([&](int k) {
      add_over_slices(params.in, params.plan, params.sums + (3 * place + k) * kTile + 8 * own_octet(), sums[k]);
    });
    if (params.plan.column + kSlice < params.in.state_size) return;
  }

  Octet x, slope, gate, D, d_x, d_dt, d_z;
  shared.kept_x.load(x);
  shared.kept_slope.load(slope);
  shared.kept_gate.load(gate);
  shared.channels.D.load(D);
  unrolled<8>([&](int i) {
    const float4 steps = own_steps(shared, i);
    d_x[i] = fmaf(sums[kInputGradient][i], steps.x, D[i] * steps.z);
    d_dt[i] = fmaf(sums[kInputGradient][i], x[i], kLn2 * sums[kStepGradient][i]) * slope[i];
    d_z[i] = fmaf(D[i], x[i], sums[kOutput][i]) * gate[i];
    d_dt_bias[i] += d_dt[i];
  });
  columns.store(params.d_x, token, d_x);
  columns.store(params.d_dt, token, d_dt);
  columns.store(params.d_z, token, d_z);
}

// Adds up the rows' partial sums of d_D and d_dt_bias.
__device__ __forceinline__ void store_channel_sums(const BackwardParams& params, Shared& shared, const Work& work,
                                                   const Octet& d_D, const Octet& d_dt_bias) {
  shared.kept_x.store(d_D);
  shared.kept_slope.store(d_dt_bias);
  __syncthreads();
  const int channel = threadIdx.x % kTile;
  const Octets<kThreads>& partials = threadIdx.x < kTile ? shared.kept_x : shared.kept_slope;
  float* target = threadIdx.x < kTile ? params.d_D : params.d_dt_bias;
  float sum = 0.f;
  unrolled<kChunk>([&](int row) {
    sum += reinterpret_cast<const float*>(&partials.quads[channel / 4 % 2][8 * row + channel / 8])[channel % 4];
  });
  if (target && channel < work.channels)
    target[int64_t{work.time_split} * params.in.channels + work.channel + channel] = sum;
}

// Grid: a block for each time split and tile of channels. A block whose time split is empty runs no chunk, and so
//   writes zeros as its partial sums of the weights' gradients.
// Warps: four, all alike. For each chunk a thread prepares one token, recomputes its cell's 16 states in registers,
//   takes the gradient back through them, and finishes the gradients of its token.
// Shared memory: `Shared`, with the staging buffers of the next chunk, the tables of this one, and its partial sums.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2) scan_backward(const BackwardParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Inputs& in = params.in;
  const Plan& plan = params.plan;
  const uint32_t block = params.chain ? take_block_index(params.chain, shared.block_index) : blockIdx.x;
  const Work work(in, plan, own_work<true>(in, plan, bool{params.chain}, block));
  const Columns<T> columns(in, plan, work);
  const WeightColumns<T> weights(in, plan, work);
  const Cell cell(true);
  const CellView view = {in, plan, work, cell};
  int position = work.exists() ? work.last_chunk() : work.begin - kChunk;
  CheckpointCursor checkpoint({in, plan, work, Cell::in_memory_order()}, params.checkpoints, position);
  const auto fetch = [&](Token token) {
    columns.fetch(shared.x, in.x, token);
    columns.fetch(shared.dt, in.dt, token);
    if (in.z) columns.fetch(shared.z, in.z, token);
    if (params.d_y) columns.fetch(shared.d_y, params.d_y, token);
    weights.fetch(shared.own_weights, token);
    unrolled<2>([&](int c) {
      const bool valid = c < checkpoint.channels;
      const float* source = checkpoint.elements + c * params.checkpoints.width;
      ptx::copy_async(&shared.checkpoint.quads[c][threadIdx.x], valid ? source : params.checkpoints.states, valid);
    });
    checkpoint.move(in, params.checkpoints, -1);
    ptx::commit_copies();
  };
  Token next(work, position);
  if (position >= work.begin) fetch(next);

  Recurrence<T> recurrence = {shared, cell};
  view.load_rates(recurrence.rates);
  if (kIsAny<T>) view.load_constant(in.B, recurrence.B), view.load_constant(in.C, recurrence.C);
  if (work.exists() && params.carry.starts && !(params.chain ? work.last() : work.whole())) {
    if (params.chain) wait_for_flag(params.chain, view.flag());
    view.load_slice(params.carry.starts, recurrence.gradient);
  } else if (params.carry.from) {
    view.load(params.carry.from, work.index, recurrence.gradient);
  } else {
    view.fill(0.f, recurrence.gradient);
  }
  Octet d_D = {}, d_dt_bias = {};
  shared.channels.fill(in, work);
  __syncthreads();

  for (; position >= work.begin; position -= kChunk) {
    const Token token = next;
    next = Token(work, position - kChunk);
    ptx::wait_copies<0>();
    __syncwarp();
    Values states[kChunk + 1];
    for_cell([&](int c, int s) {
      states[0][c][s] = reinterpret_cast<const float*>(
          &shared.checkpoint.quads[c ^ cell.channel_xor][cell.loading_thread()])[s ^ cell.element_xor];
    });
    prepare(params, shared, columns, weights, token, d_D);
    __syncwarp();
    if (position > work.begin) fetch(next);
    __syncthreads();
    recurrence.run(states);
    __syncthreads();
    if (token.real()) finish(params, shared, work, columns, token, d_dt_bias);
  }

  if (params.chain && work.exists() && !work.first()) {
    view.store_slice(params.carry.starts, recurrence.gradient, -1);
    signal_flag(params.chain, view.flag(-1));
  }
  if (work.first() && params.carry.to) {
    if (work.sequence.read < 0) view.fill(0.f, recurrence.gradient);
    view.store(params.carry.to, work.index, recurrence.gradient);
  }
  if (params.d_A) view.store(params.d_A, work.time_split, recurrence.d_A);
  if (kIsAny<T> && in.B.constant() && params.d_B)
    view.store(static_cast<float*>(params.d_B.data), work.time_split, recurrence.d_B);
  if (kIsAny<T> && in.C.constant() && params.d_C)
    view.store(static_cast<float*>(params.d_C.data), work.time_split, recurrence.d_C);
  store_channel_sums(params, shared, work, d_D, d_dt_bias);
}

// Adds up the tiles' partial sums of d_B and d_C.
//
// Grid: a block for each group and each four tokens.
// Warps: each has one token. Lanes 0 to 15 each add up an element of d_B, and the others one of d_C.
// Shared memory: none.
__global__ void __launch_bounds__(32 * kSumWarps) scan_sum_tiles(const BackwardParams params) {
  const Inputs& in = params.in;
  const Sequences& sequences = in.sequences;
  const int lane = threadIdx.x % 32, group = blockIdx.x % in.groups, column = params.plan.column + lane % kSlice;
  const int index = blockIdx.x / in.groups * kSumWarps + threadIdx.x / 32;
  const int groups = lane < kSlice ? in.B.groups : in.C.groups;
  const Floats target = lane < kSlice ? params.d_B : params.d_C;
  if (index >= sequences.rows * sequences.tokens || !target || group >= groups || column >= in.state_size) return;

  const int row = index / sequences.tokens;
  const int token = sequences.order ? row * sequences.tokens + sequences.order[index] / 2 : index;
  const int tiles = sequences.padding(row, index % sequences.tokens) < 0 ? params.plan.tiles / groups : 0;
  const float* partials = params.d_weights + (int64_t{token} * params.plan.tiles + group * tiles) * 32 + lane;
  float sum = 0.f;
#pragma unroll 8
  for (int tile = 0; tile < tiles; ++tile) sum += partials[int64_t{32} * tile];
  target.store((int64_t{token} * groups + group) * in.state_size + column, sum);
}

}  // namespace

void backward(const BackwardParams& params, const Device& device) {
  const Sequences& sequences = params.in.sequences;
  const Grid grid = {int64_t{params.plan.time_splits(sequences)} * params.plan.tiles, kThreads, sizeof(Shared)};
  clear(params.chain, device);
  dispatch_tokens(params.in, params.plan, [&]<typename T>(T) { launch(scan_backward<T>, grid, device, params); });
  if (!params.d_weights) return;
  const int64_t blocks = int64_t{ceil_div(sequences.rows * sequences.tokens, kSumWarps)} * params.in.groups;
  launch(scan_sum_tiles, {blocks, 32 * kSumWarps}, device, params);
}

}  // namespace jax_ssm::scan
