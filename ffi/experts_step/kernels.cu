// The three kernels of a decoding step. In each, a block multiplies one token by one tile of a matrix, as product.cuh
// describes. A token reads only the experts that it chose.
#include "common/any_vector.cuh"
#include "common/element.cuh"
#include "common/math.cuh"
#include "common/ptx/pdl.cuh"
#include "common/thread_group.cuh"
#include "common/upcoming.cuh"
#include "experts_step/params.h"
#include "experts_step/product.cuh"
#include "route/choose.cuh"

namespace jax_ssm::experts_step {
namespace {

constexpr int kStages = 4;            // of the first two kernels
constexpr int kReservedBytes = 2048;  // of shared memory, for two blocks' Choices and what the card keeps for itself
constexpr int kDenseCount = 4;

// What the first warp tells the block, after the stages.
struct Choices {
  const char* matrices[33];  // of the token's experts, and then the shared one
  float weight;
};

template <typename Params>
struct Plan : Params {
  Tiling tiling;
  int tiles;  // of one token, or in the second kernel of one choice
  Divisor by_hidden;

  int shared_bytes() const { return tiling.shared_bytes() + sizeof(Choices); }

  __device__ __forceinline__ Choices& choices() const {
    return *reinterpret_cast<Choices*>(shared_memory() + tiling.stages_start() + tiling.stages * kStageBytes);
  }

  // The column of `matrix` whose product this thread gets, or else `columns`.
  __device__ __forceinline__ int own_column(int tile, DType dtype, int columns) const {
    const int each = tiling.bytes() / size_of(dtype), thread = threadIdx.x;
    return thread < each ? min(tile * each + thread, columns) : columns;
  }
};

// The memory of the product's sums serves the router before it, and the norm after it.
static_assert(route::kMaxExperts * sizeof(uint32_t) <= kSumBytes);
__device__ __forceinline__ uint32_t* keys() { return reinterpret_cast<uint32_t*>(shared_memory()); }

__device__ __forceinline__ ThreadGroupScratch<2>& reduction_scratch() {
  return *reinterpret_cast<ThreadGroupScratch<2>*>(shared_memory());
}

__host__ __device__ int tiles_of(int columns, DType dtype, int tile_bytes) {
  return ceil_div(columns * size_of(dtype), tile_bytes);
}

// A token times the norm's gain. The norm's factor waits for the sum of the squares, and multiplies the products.
struct Scaled {
  struct Loaded {
    AnyVector<4> x, scale;
  };
  static constexpr int kAtOnce = 3;
  const Input& params;
  const int token;
  float squares = 0.f;  // of what this thread has converted

  __device__ __forceinline__ Loaded load(int feature) const {
    Loaded loaded = {AnyVector<4>::load(params.x, flat(token, params.width, feature))};
    if (params.scale) loaded.scale = AnyVector<4>::load(params.scale, feature);
    return loaded;
  }

  __device__ __forceinline__ Vector<float> convert(const Loaded& loaded) {
    float x[4], scale[4];
    loaded.x.to(params.x.dtype, x);
    loaded.scale.to(params.scale.dtype, scale);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      squares = fmaf(x[i], x[i], squares);
      x[i] *= params.scale ? params.offset + scale[i] : 1.f;
    }
    return Vector<float>::from(x);
  }

  __device__ __forceinline__ float factor(float all_squares) const {
    return params.scale ? rsqrtf(all_squares / params.width + params.epsilon) : 1.f;
  }
};

__device__ __forceinline__ void write_normed_and_gate(const Input& params, int token) {
  Scaled input = {params, token};
  float x[4], logit = 0.f;
#pragma unroll 2
  for (int at = 4 * threadIdx.x; at < params.width; at += 4 * kThreads) {
    float gate[4];
    const auto kernel = params.gate_kernel ? AnyVector<4>::load(params.gate_kernel, at) : AnyVector<4>{};
    input.convert(input.load(at)).to(x);
    kernel.to(params.gate_kernel.dtype, gate);
#pragma unroll
    for (int i = 0; i < 4; ++i) logit = fmaf(x[i], gate[i], logit);
  }
  float sums[] = {input.squares, logit};
  thread_group_sums(sums, kThreads, reduction_scratch());
  const float factor = input.factor(sums[0]);
  if (threadIdx.x == 0) params.gate[token] = params.gate_kernel ? sigmoid(factor * sums[1]) : 1.f;
  for (int at = 4 * threadIdx.x; at < params.width; at += 4 * kThreads) {
    input.convert(input.load(at)).to(x);
#pragma unroll
    for (float& value : x) value *= factor;
    Vector<float>::from(x).store(params.normed + flat(token, params.width, at));
  }
}

__host__ __device__ const Dense& dense_of(const Input& params, int i) {
  return i == 0 ? params.router : i == 1 ? params.shared_gate : i == 2 ? params.shared_up : params.latent;
}

// Grid: for each token, a block for each tile of each matrix, and one for the norm and the gate.
__global__ void __launch_bounds__(kThreads) experts_step_input(const __grid_constant__ Plan<Input> plan) {
  ptx::pdl_launch_dependents();
  const int token = blockIdx.x % plan.tokens;
  int tile = blockIdx.x / plan.tokens, which = 0;
  for (; which < kDenseCount; ++which) {
    const Dense& dense = dense_of(plan, which);
    const int tiles = tiles_of(dense.columns, dense.kernel.dtype, plan.tiling.bytes());
    if (tile < tiles) break;
    tile -= tiles;
  }
  if (which == kDenseCount) return write_normed_and_gate(plan, token);

  const Dense dense = dense_of(plan, which);
  const int row_bytes = dense.columns * size_of(dense.kernel.dtype);
  const auto row_at = [&](int row) { return static_cast<const char*>(dense.kernel.data) + flat(row, row_bytes, 0); };
  Scaled input = {plan, token};
  Window window(input, plan.tiling, plan.width);
  const Product product(plan.tiling, plan.width, tile * plan.tiling.bytes(), row_bytes, row_at);
  const float y = product.times(window, dense.kernel.dtype);
  float sums[] = {input.squares, 0.f};
  thread_group_sums(sums, kThreads, reduction_scratch());
  const int column = plan.own_column(tile, dense.kernel.dtype, dense.columns);
  if (column < dense.columns) dense.y[flat(token, dense.columns, column)] = y * input.factor(sums[0]);
}

__device__ __forceinline__ float activate(bool gated, float gate, float up) {
  return gated ? silu(gate) * up : relu(up) * relu(up);
}

__device__ __forceinline__ void activate_shared(const Up& params, int token) {
  for (int i = threadIdx.x; i < params.shared; i += kThreads) {
    const int64_t at = flat(token, params.shared, i);
    const float y = activate(params.gated, params.gated ? params.shared_gate[at] : 0.f, params.shared_up[at]);
    params.shared_y[flat(token, params.shared_stride, i)] = params.gate[token] * y;
  }
}

// Grid: for each token, a block for each tile of each of its choices, and then one for each token's shared expert.
// Every block routes its token for itself, which costs less than a launch.
__global__ void __launch_bounds__(kThreads, 3) experts_step_up(const __grid_constant__ Plan<Up> plan) {
  const int k = plan.rule.top_k, tile = blockIdx.x % plan.tiles, choice = blockIdx.x / plan.tiles;
  const int token = choice / k, slot = choice % k;
  const int inputs = plan.gated ? 2 : 1, row_bytes = inputs * plan.hidden * size_of(plan.kernel.dtype);
  // In this order, since the next kernel reads the logits as soon as it starts.
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (token >= plan.tokens) return activate_shared(plan, blockIdx.x - plan.tokens * k * plan.tiles);

  const float* logits = plan.logits + flat(token, plan.rule.count, 0);
  Choices& choices = plan.choices();
  Stored<2> input = {plan.x + flat(token, plan.width, 0)};
  Window window(input, plan.tiling, plan.width);
  int expert = 0;
  if (threadIdx.x < 32) expert = route::choose(plan.rule, logits, keys());
  if (static_cast<int>(threadIdx.x) == slot) {
    choices.matrices[0] = static_cast<const char*>(plan.kernel.data) + flat(plan.width, row_bytes, 0) * expert;
  }
  __syncthreads();
  const auto row_at = [&, matrix = choices.matrices[0]](int row) { return matrix + flat(row, row_bytes, 0); };
  const Product product(plan.tiling, plan.width, tile * plan.tiling.bytes(), row_bytes, row_at);
  if (threadIdx.x < 32) {
    const float weight = route::weigh(plan.rule, logits, expert);
    if (static_cast<int>(threadIdx.x) == slot) choices.weight = weight;
  }

  const float up = product.times(window, plan.kernel.dtype), gate = __shfl_up_sync(~0u, up, 1);
  const int column = plan.own_column(tile, plan.kernel.dtype, inputs * plan.hidden);
  if (column < inputs * plan.hidden && column % inputs == inputs - 1) {
    plan.y[flat(token, plan.stride, slot * plan.hidden + column / inputs)] =
        choices.weight * activate(plan.gated, gate, up);
  }
}

// Grid: a block for each tile of each token. It fills its stages while the previous kernel still runs.
__global__ void __launch_bounds__(kThreads) experts_step_down(const __grid_constant__ Plan<Down> plan) {
  ptx::pdl_launch_dependents();
  const int k = plan.rule.top_k, tile = blockIdx.x % plan.tiles, token = blockIdx.x / plan.tiles;
  const int rows = k * plan.hidden + plan.shared, row_bytes = plan.width * size_of(plan.kernel.dtype);
  Choices& choices = plan.choices();
  if (threadIdx.x < 32) {
    const int expert =
        plan.logits ? route::choose(plan.rule, plan.logits + flat(token, plan.rule.count, 0), keys()) : 0;
    const char* matrix = static_cast<const char*>(plan.kernel.data) + flat(plan.hidden, row_bytes, 0) * expert;
    if (static_cast<int>(threadIdx.x) < k) choices.matrices[threadIdx.x] = matrix;
    if (threadIdx.x == 0) choices.matrices[k] = static_cast<const char*>(plan.shared_kernel.data);
  }
  __syncthreads();
  const auto row_at = [&](int row) {
    const int slot = min(row / plan.by_hidden, k);
    return choices.matrices[slot] + flat(row - slot * plan.hidden, row_bytes, 0);
  };
  const Product product(plan.tiling, rows, tile * plan.tiling.bytes(), row_bytes, row_at);
  const int column = plan.own_column(tile, plan.kernel.dtype, plan.width);
  const auto residual =
      Element<>::load(plan.residual, flat(token, plan.width, column), plan.residual && column < plan.width);

  ptx::pdl_wait();
  Stored<kMaxWindow / (4 * kThreads)> input = {plan.x + flat(token, rows, 0)};
  Window window(input, plan.tiling, rows);
  prefetch_share(plan.upcoming);
  const float y = Element<>::rounded({.dtype = plan.rounding}, product.times(window, plan.kernel.dtype));
  if (column < plan.width) {
    plan.y.store(flat(token, plan.stride, column), fmaf(plan.multiplier, y, residual.value(plan.residual)));
  }
}

template <typename Params>
void launch_plan(void (*kernel)(Plan<Params>), const Plan<Params>& plan, int64_t blocks, const Device& device) {
  launch(kernel,
         {.blocks = blocks,
          .threads = kThreads,
          .shared_bytes = plan.shared_bytes(),
          .starts_early = device.hopper && !std::is_same_v<Params, Input>,
          .leaves_room = device.hopper},
         device, plan);
}

}  // namespace

void run(const Input& params, const Device& device) {
  const auto blocks = [&](int tile_bytes) {
    int64_t tiles = 1;
    for (int i = 0; i < kDenseCount; ++i) {
      tiles += tiles_of(dense_of(params, i).columns, dense_of(params, i).kernel.dtype, tile_bytes);
    }
    return tiles * params.tokens;
  };
  const Tiling tiling = Tiling::of(params.width, kStages, device, blocks);
  launch_plan(experts_step_input, {params, tiling}, blocks(tiling.bytes()), device);
}

void run(const Up& params, const Device& device) {
  const auto tiles = [&](int bytes) {
    return tiles_of((1 + params.gated) * params.hidden, params.kernel.dtype, bytes);
  };
  const auto blocks = [&](int bytes) { return int64_t{params.tokens} * params.rule.top_k * tiles(bytes); };
  const Tiling tiling = Tiling::of(params.width, kStages, device, blocks);
  launch_plan(experts_step_up, {params, tiling, tiles(tiling.bytes())},
              blocks(tiling.bytes()) + (params.shared ? params.tokens : 0), device);
}

void run(const Down& params, const Device& device) {
  const auto tiles = [&](int bytes) { return tiles_of(params.width, params.kernel.dtype, bytes); };
  const auto blocks = [&](int bytes) { return int64_t{params.tokens} * tiles(bytes); };
  Tiling tiling = Tiling::of(params.rule.top_k * params.hidden + params.shared, kMaxStages, device, blocks);
  // If each block has a multiprocessor to itself, it takes the memory that a block of the previous kernel leaves.
  const int beside = Tiling::of(params.width, kStages, device, blocks).shared_bytes();
  const int room = device.shared_bytes - beside - tiling.stages_start() - kReservedBytes;
  const bool alone = blocks(tiling.bytes()) <= device.multiprocessors;
  tiling.stages = std::min(tiling.stages, std::max(alone ? room / kStageBytes : 0, kStages - 1));
  launch_plan(experts_step_down, {params, tiling, tiles(tiling.bytes()), Divisor(params.hidden)},
              blocks(tiling.bytes()), device);
}

}  // namespace jax_ssm::experts_step
