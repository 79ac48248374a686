// A few rows times some matrices, at the speed of reading the matrices. A block owns a narrow strip of columns from top
// to bottom, so no sum crosses blocks. Each of its warps takes a band of the strip, and they meet only at the end: the
// norm's factor is applied to the products, so nothing waits for the whole input while memory is idle.
#include <algorithm>
#include <utility>

#include "common/any_vector.cuh"
#include "common/element.cuh"
#include "common/index.h"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/mma/tile.cuh"
#include "common/ptx/pdl.cuh"
#include "project/params.h"

namespace jax_ssm::project {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kDepth = 16;  // the rows of a slice
constexpr int kRun = 8;     // the features that a thread prepares at a time

// How a call is cut up.
struct Plan : Params {
  int first_block[kMaxMatrices];  // of each matrix; INT_MAX past the last
  int group_size, warps_per_group;
  Divisor by_warps_per_group;
  int band;  // the most features that a warp has: whole slices, and all in one group

  // From one row of a warp's input to the next. The shift spreads the rows over the banks.
  __host__ __device__ int input_stride() const { return band + kRun; }
};

template <typename T, int kColumns>
struct Slice {
  static constexpr int kVector = Vector<T>::kSize, kVectors = kColumns / kVector;  // in a row
  T elements[kDepth * kColumns];

  // A row's vectors are permuted so that eight rows meet no bank conflict.
  __device__ __forceinline__ T* at(int row, int column) {
    return elements + row * kColumns + (column ^ row * kVectors / 8 % kVectors * kVector);
  }

  // The transpose of the 16 columns from `column` on.
  __device__ __forceinline__ Fragment<T> transposed(int column) {
    if constexpr (sizeof(T) == 2) {
      uint32_t m[4];
      ptx::load_matrices<true>(m, at(lane_id() / 16 * 8 + lane_id() % 8, column + (lane_id() & 8)));
      return {{{m[0], m[1]}, {m[2], m[3]}}};
    } else {
      Fragment<T> block;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = fragment_column(i / 2), c = column + fragment_row(i % 2);
        block.pairs[i / 2][i % 2] = {*at(r, c), *at(r + 1, c)};
      }
      return block;
    }
  }
};

// What a warp keeps in shared memory, besides its part of the input.
template <typename T, int kColumns, int kStages>
struct Workspace {
  union {
    Slice<T, kColumns> ring[kStages];
    float sums[kMaxRows * kColumns];
  };
  float squares[kMaxRows];  // the sums over the band, for the norm
};

// Copies the slices of a band, one after another.
template <typename T, int kColumns>
class Reader {
 public:
  __device__ __forceinline__ Reader(const Matrix& matrix, int begin, int length, int first_column)
      : columns_(matrix.columns),
        left_(first_column + column() < matrix.columns ? length - row() : 0),
        source_(static_cast<const T*>(matrix.kernel.data) + flat(begin + row(), columns_, first_column + column())) {}

  // What lies outside the band or the matrix becomes zero.
  __device__ __forceinline__ void start_next(Slice<T, kColumns>& slice) {
#pragma unroll
    for (int r = 0; r < kDepth; r += 32 / kVectors) {
      ptx::copy_async_wide(slice.at(r + row(), column()), source_ + flat(r, columns_, 0), r < left_);
    }
    ptx::commit_copies();
    left_ -= kDepth;
    source_ += flat(kDepth, columns_, 0);
  }

 private:
  static constexpr int kVectors = Slice<T, kColumns>::kVectors;
  __device__ __forceinline__ static int row() { return lane_id() / kVectors; }
  __device__ __forceinline__ static int column() { return lane_id() % kVectors * Vector<T>::kSize; }

  const int columns_;
  int left_;
  const T* source_;
};

// A run of the input as it is loaded, or zeros.
struct Run {
  AnyVector<kRun> x = {}, gate = {}, scale = {};

  __device__ __forceinline__ static Run load(const Params& params, int row, int feature, bool present) {
    Run run;
    if (!present) return run;
    run.x = AnyVector<kRun>::load(params.x, row * params.k + feature);
    if (params.gate) run.gate = AnyVector<kRun>::load(params.gate, row * params.k + feature);
    if (params.scale) run.scale = AnyVector<kRun>::load(params.scale, feature);
    return run;
  }

  // Writes x * silu(gate) * scale, and returns the sum of the squares before the scale.
  __device__ __forceinline__ float to(const Params& params, float* values) const {
    float factors[kRun], squares = 0.f;
    x.to(params.x.dtype, values);
    if (params.gate) {
      gate.to(params.gate.dtype, factors);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] *= silu(factors[i]);
    }
    if (params.scale) {
      scale.to(params.scale.dtype, factors);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        squares = fmaf(values[i], values[i], squares);
        values[i] *= factors[i];
      }
    }
    return squares;
  }
};

// Float16 cannot hold what is not yet normalised, so a warp divides its input by this, and the sum multiplies it back.
template <typename T>
__device__ __forceinline__ float unit(float squares) {
  return std::is_same_v<T, float16> && squares > 0.f ? sqrtf(squares) : 1.f;
}

// Writes a band of each row of the input, with zeros past its `length`. `run` is this lane's first.
template <typename T>
__device__ __forceinline__ void prepare(const Plan& plan, int begin, int length, Run run, T* input, float* squares) {
  const int first = lane_id() * kRun;
  const auto load = [&](int row, int at) { return Run::load(plan, row, begin + at, row < plan.rows && at < length); };
  float values[kRun];
#pragma unroll 1
  for (int row = 0; row < plan.rows; ++row) {
    float sum = 0.f, shrink = 1.f;
    if (std::is_same_v<T, float16> && plan.scale) {
      for (int at = first; at < length; at += 32 * kRun) sum += load(row, at).to(plan, values);
      shrink = 1.f / unit<T>(warp_sum(std::exchange(sum, 0.f)));
    }
#pragma unroll 1
    for (int at = first; at < plan.band; at += 32 * kRun) {
      sum += run.to(plan, values);
      const bool last = at + 32 * kRun >= plan.band;
      run = load(row + last, last ? first : at + 32 * kRun);
#pragma unroll
      for (float& value : values) value *= shrink;
      Vector<T, kRun>::from(values).store(input + row * plan.input_stride() + at);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) squares[row] = sum;
  }
}

template <typename T, int kColumns, int kStages>
__global__ void __launch_bounds__(32 * kMaxWarps) project_kernel(const __grid_constant__ Plan plan) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  auto* spaces = reinterpret_cast<Workspace<T, kColumns, kStages>*>(shared_memory());
  auto& space = spaces[warp];
  T* input = reinterpret_cast<T*>(spaces + warps) + warp * plan.rows * plan.input_stride();

  const int group = warp / plan.by_warps_per_group, within = (warp - group * plan.warps_per_group) * plan.band;
  const int begin = group * plan.group_size + within, length = min(plan.band, plan.group_size - within);
  int which = 0;
#pragma unroll
  for (int i = 1; i < kMaxMatrices; ++i) which += plan.first_block[i] <= static_cast<int>(blockIdx.x);
  const Matrix& matrix = plan.matrices[which];
  const int first_column = (blockIdx.x - plan.first_block[which]) * kColumns;

  // If the input is there yet, its loads go first, so that they do not queue behind the matrix's.
  const auto first_run = [&] { return Run::load(plan, 0, begin + lane_id() * kRun, lane_id() * kRun < length); };
  Run run;
  if (!plan.pdl.starts_early) run = first_run();
  Reader<T, kColumns> reader(matrix, begin, length, first_column);
#pragma unroll
  for (auto& slice : space.ring) reader.start_next(slice);
  if (plan.pdl.launches_dependents) ptx::pdl_launch_dependents();
  if (plan.pdl.starts_early) {
    ptx::pdl_wait();
    run = first_run();
  }
  prepare(plan, begin, length, run, input, space.squares);

  // The output that this thread will finish.
  const int row = threadIdx.x / kColumns, column = first_column + threadIdx.x % kColumns;
  const bool finishes = row < plan.rows && column < matrix.columns;
  const int64_t place = flat(row, matrix.columns, column);
  Element<> bias, residual;
  if (finishes && matrix.bias) bias = Element<>::load(matrix.bias, column);
  if (finishes && plan.residual) residual = Element<>::load(plan.residual, place);

  // The transposed product: the strip's columns are rows here, and the input's rows are the first 8 columns.
  Fragment<float> sums[kColumns / 16] = {};
  const T* own_input = input + min(fragment_row(0), plan.rows - 1) * plan.input_stride();
#pragma unroll 1
  for (int at = 0, stage = 0; at < length; at += kDepth, stage = stage + 1 < kStages ? stage + 1 : 0) {
    ptx::wait_copies<kStages - 1>();
    __syncwarp();
    Fragment<T> x = {};
#pragma unroll
    for (int j = 0; j < 2; ++j) x.pairs[j][0] = *reinterpret_cast<const Pair<T>*>(own_input + at + fragment_column(j));
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) mma(sums[i], space.ring[stage].transposed(16 * i), x);
    __syncwarp();
    if (at + kStages * kDepth < length) {
      reader.start_next(space.ring[stage]);
    } else {
      ptx::commit_copies();
    }
  }
  ptx::wait_copies<0>();
  __syncwarp();

#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) {
    float* target = space.sums + fragment_column(0) * kColumns + 8 * i + fragment_row(0);
    target[0] = sums[i / 2].pairs[0][i % 2].x;
    target[kColumns] = sums[i / 2].pairs[0][i % 2].y;
  }
  __syncthreads();
  if (!finishes) return;

  float y = bias.value(matrix.bias);
#pragma unroll 1
  for (int first = 0; first < warps; first += plan.warps_per_group) {
    float sum = 0.f, squares = 0.f;
#pragma unroll 4
    for (int w = first; w < first + plan.warps_per_group; ++w) {
      sum = fmaf(spaces[w].sums[threadIdx.x], unit<T>(spaces[w].squares[row]), sum);
      squares += spaces[w].squares[row];
    }
    y += plan.scale ? sum * rsqrtf(squares * ptx::reciprocal(plan.group_size) + plan.epsilon) : sum;
  }
  matrix.y.store(place, Element<>::rounded({.dtype = plan.rounding}, y) + residual.value(plan.residual));
}

template <typename T, int kColumns, int kStages>
void launch_strips(const Params& params, const Device& device) {
  Plan plan = {params};
  int blocks = 0;
  std::ranges::fill(plan.first_block, INT_MAX);
  for (int i = 0; i < params.count; ++i) {
    if (!start_aligned(kRun, params.matrices[i].kernel, params.x, params.gate, params.scale)) {
      throw std::invalid_argument("project: an operand is not aligned to 16 bytes");
    }
    plan.first_block[i] = blocks;
    blocks += ceil_div(params.matrices[i].columns, kColumns);
  }

  // All blocks should be on the card at once, with as many warps as then fit.
  constexpr int kSpace = sizeof(Workspace<T, kColumns, kStages>);
  const int sharing = std::min(ceil_div(blocks, device.multiprocessors), 4);
  const int input_bytes = params.rows * params.k * sizeof(T), padding = params.rows * (kDepth + kRun) * sizeof(T);
  const int fitting = ((device.shared_bytes + 1024) / sharing - 1024 - input_bytes) / (kSpace + padding);
  const int wanted = std::min({fitting, kMaxWarps / sharing, 24});
  plan.group_size = params.k / params.groups;
  plan.warps_per_group = std::max(wanted / params.groups, kMaxRows / params.groups);
  plan.by_warps_per_group = plan.warps_per_group;
  plan.band = kDepth * ceil_div(plan.group_size, kDepth * plan.warps_per_group);
  const int warps = params.groups * plan.warps_per_group;
  const int bytes = warps * (kSpace + params.rows * plan.input_stride() * sizeof(T));
  launch(project_kernel<T, kColumns, kStages>,
         {.blocks = blocks, .threads = 32 * warps, .shared_bytes = bytes, .starts_early = params.pdl.starts_early},
         device, plan);
}

}  // namespace

void forward(const Params& params, const Device& device) {
  dispatch(params.matrices[0].kernel.dtype, [&]<typename T>(T) {
    // A kernel that starts early has time to fill deeper rings.
    if (params.pdl.starts_early) return launch_strips<T, 64 / sizeof(T), 8>(params, device);
    launch_strips<T, 64 / sizeof(T), 4>(params, device);
  });
}

}  // namespace jax_ssm::project
