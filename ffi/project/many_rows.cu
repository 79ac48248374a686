// Up to 64 prepared rows times some 16-bit matrices, at the speed of reading the matrices.
//
// Every run of columns must read the whole input from L2, so the runs are wide, and too few to fill the card. The work
// is therefore cut into steps of 64 features of one run, and each block takes an equal range of steps (stream-K; Osama
// and others, 2023). It leaves a partial sum for each run that it meets, and a second kernel adds those up in order.
#include <algorithm>

#include "common/any_vector.cuh"
#include "common/index.h"
#include "common/launch.cuh"
#include "common/mma/tile.cuh"
#include "common/ptx/pdl.cuh"
#include "project/output.cuh"

namespace jax_ssm::project {
namespace {

constexpr int kRun = 2 * kTile;  // columns
constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kFinished = kRun / 32;  // the columns that a thread finishes

struct Plan : Params {
  Runs runs;
  int steps_per_run, steps_per_block;
  Divisor by_steps_per_run, by_steps_per_block;

  // A block's partial sums of a run. No two pairs that meet have the same sum of indices.
  __device__ __forceinline__ float* partial(int block, int run, int row) const {
    return partials + flat(block + run, rows * kRun, row * kRun);
  }
};

template <typename T>
struct Stage {
  Tile<T> matrix[kRun / kTile], input;
};

// Starts this thread's copies of a step's tiles. What lies outside an operand becomes zero.
template <typename T>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Plan& plan, int step)
      : plan_(plan), run_(step / plan.by_steps_per_run), feature_((step - run_ * plan.steps_per_run) * kTile) {}

  __device__ __forceinline__ void start_matrix(Stage<T>& stage) const {
    constexpr int kVectors = kRun / kVector;
    const auto [matrix, first_column] = plan_.runs.find(plan_, run_, kRun);
    const int row = threadIdx.x / kVectors, column = threadIdx.x % kVectors * kVector;
    const int left = first_column + column < matrix.columns ? plan_.k - feature_ - row : 0;
#pragma unroll
    for (int r = 0; r < kTile; r += kThreads / kVectors) {
      copy(stage.matrix[column / kTile].at(r + row, column % kTile), matrix.kernel,
           flat(feature_ + row + r, matrix.columns, first_column + column), r < left);
    }
  }

  __device__ __forceinline__ void start_input(Stage<T>& stage) const {
    constexpr int kVectors = kTile / kVector;
    const int row = threadIdx.x / kVectors, column = threadIdx.x % kVectors * kVector;
    const int left = feature_ + column < plan_.k ? plan_.rows - row : 0;
#pragma unroll
    for (int r = 0; r < kTile; r += kThreads / kVectors) {
      copy(stage.input.at(r + row, column), plan_.prepared, flat(row + r, plan_.k, feature_ + column), r < left);
    }
  }

  __device__ __forceinline__ void advance() {
    feature_ += kTile;
    if (feature_ == plan_.steps_per_run * kTile) feature_ = 0, ++run_;
  }

 private:
  static constexpr int kVector = Vector<T>::kSize;

  __device__ __forceinline__ static void copy(T* target, const Floats& array, int64_t i, bool present) {
    ptx::copy_async(target, static_cast<const T*>(array.data) + (present ? i : 0), present);
  }

  const Plan& plan_;
  int run_, feature_;
};

// Grid: a block for each multiprocessor. It always starts early where it can, since `project_prepare` comes before it.
// Warps: all alike. Each has the sums of 32 rows and 32 columns, and all of them fill the stages.
// Shared memory: the stages.
template <typename T, int kStages>
__global__ void __launch_bounds__(kThreads, 2) project_many_rows(const __grid_constant__ Plan plan) {
  auto* stages = reinterpret_cast<Stage<T>*>(shared_memory());
  const int begin = blockIdx.x * plan.steps_per_block;
  const int steps = min(plan.steps_per_block, plan.runs.count * plan.steps_per_run - begin);
  Producer<T> ahead(plan, begin), producer = ahead;
#pragma unroll 1
  for (int i = 0; i < min(steps, kStages - 1); ++i, ahead.advance()) ahead.start_matrix(stages[i]);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i, producer.advance()) {
    if (i < steps) producer.start_input(stages[i]);
    ptx::commit_copies();
  }

  const int warp = threadIdx.x / 32, first_row = warp / 4 * 32, first_column = warp % 4 * 32;
  int run = begin / plan.by_steps_per_run, run_end = (run + 1) * plan.steps_per_run - begin;
  Fragment<float> sums[2][2] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::wait_copies<kStages - 2>();
    __syncthreads();
    if (const int next = step + kStages - 1; next < steps) {
      producer.start_matrix(stages[next % kStages]);
      producer.start_input(stages[next % kStages]);
      producer.advance();
    }
    ptx::commit_copies();
    if (first_row >= plan.rows) continue;

    const Stage<T>& stage = stages[step % kStages];
#pragma unroll
    for (int at = 0; at < kTile; at += 16) {
      Fragment<T> x[2], w[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        x[i] = load_fragment<kAsStored>(stage.input, first_row + 16 * i, at);
        w[i] = load_fragment<kTransposed>(stage.matrix[first_column / kTile], first_column % kTile + 16 * i, at);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) mma(sums[i / 2][i % 2], x[i / 2], w[i % 2]);
    }
    if (step + 1 < min(run_end, steps)) continue;

#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int r = i / 4, c = i % 4, row = first_row + fragment_row(r);
      float2& pair = sums[r / 2][c / 2].pairs[c % 2][r % 2];
      float* target = plan.partial(blockIdx.x, run, row) + first_column + fragment_column(c);
      if (row < plan.rows) *reinterpret_cast<float2*>(target) = pair;
      pair = {};
    }
    ++run, run_end += plan.steps_per_run;
  }
}

// Grid: a block for each 8 rows of each run of columns.
// Warps: each adds up the partial sums of one row, and applies the bias and the residual.
// Shared memory: none.
__global__ void __launch_bounds__(kThreads) project_finish(const __grid_constant__ Plan plan) {
  using Values = AnyVector<kFinished>;
  const int run = blockIdx.x % plan.runs.count, row = blockIdx.x / plan.runs.count * kWarps + threadIdx.x / 32;
  const auto [matrix, first_column] = plan.runs.find(plan, run, kRun);
  const int own = lane_id() * kFinished, column = first_column + own;
  const bool finishes = row < plan.rows && column < matrix.columns;
  const int64_t place = flat(row, matrix.columns, column);
  Values bias = {}, residual = {};
  if (finishes && matrix.bias) bias = Values::load(matrix.bias, column);
  if (finishes && plan.residual) residual = Values::load(plan.residual, place);
  if (plan.pdl.launches_dependents) ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (!finishes) return;

  float y[kFinished], terms[kFinished];
  bias.to(matrix.bias.dtype, y);
  const int first = run * plan.steps_per_run / plan.by_steps_per_block;
  const int last = ((run + 1) * plan.steps_per_run - 1) / plan.by_steps_per_block;
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int block = first; block <= last; block += kInFlight) {
    Vector<float> partials[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (block + i <= last) partials[i] = Vector<float>::load(plan.partial(block + i, run, row) + own);
    }
#pragma unroll
    for (const Vector<float>& partial : partials) {
      partial.to(terms);
#pragma unroll
      for (int c = 0; c < kFinished; ++c) y[c] += terms[c];
    }
  }
  residual.to(plan.residual.dtype, terms);
#pragma unroll
  for (int c = 0; c < kFinished; ++c) y[c] = with_residual(plan, y[c], terms[c]);
  Values::store(matrix.y, place, y);
}

}  // namespace

void forward_many_rows(const Params& params, const Device& device) {
  Plan plan = {params, Runs(params, kRun), ceil_div(params.k, kTile)};
  if (params.partial_count <= plan.runs.count) throw std::invalid_argument("project: too little room for partial sums");
  for (int i = 0; i < params.count; ++i) {
    if (!start_aligned(kFinished, params.matrices[i].bias, params.matrices[i].y, params.residual)) {
      throw std::invalid_argument("project: an operand is not aligned to 16 bytes");
    }
  }
  const int steps = plan.runs.count * plan.steps_per_run;
  plan.steps_per_block = ceil_div(steps, std::min(device.multiprocessors, params.partial_count - plan.runs.count));
  plan.by_steps_per_run = plan.steps_per_run, plan.by_steps_per_block = plan.steps_per_block;

  prepare(params, {.starts_early = params.pdl.starts_early, .launches_dependents = device.hopper}, device);
  dispatch(params.prepared.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      // More stages let a second projection read more of its matrix while it waits for its input.
      const bool deep = params.pdl.starts_early && device.shared_bytes >= 6 * static_cast<int>(sizeof(Stage<T>));
      launch(deep ? project_many_rows<T, 6> : project_many_rows<T, 4>,
             {.blocks = ceil_div(steps, plan.steps_per_block),
              .threads = kThreads,
              .shared_bytes = (deep ? 6 : 4) * static_cast<int>(sizeof(Stage<T>)),
              .starts_early = device.hopper,
              .leaves_room = true},
             device, plan);
    } else {
      throw std::invalid_argument("project: more than 8 rows need 16-bit matrices");
    }
  });
  launch(project_finish,
         {.blocks = plan.runs.count * ceil_div(params.rows, kWarps),
          .threads = kThreads,
          .starts_early = device.hopper,
          .leaves_room = true},
         device, plan);
}

}  // namespace jax_ssm::project
