// A few rows times some matrices, at the speed of reading the matrices. A block owns a narrow strip of columns from top
// to bottom, so no sum crosses blocks. Its warps take the strip's slices of 16 rows in turn, each through a ring of its
// own in shared memory, which fills while the block gates and normalises the input.
#include <algorithm>
#include <span>

#include "common/any_vector.cuh"
#include "common/element.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/tile.cuh"
#include "project/params.h"

namespace jax_ssm::project {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kDepth = 16;  // the rows of a slice
constexpr int kRun = 8;     // the features that a thread prepares at a time

// The elements from one row of the prepared input to the next: whole slices, and a shift that spreads rows over banks.
__host__ __device__ int input_stride(int k) { return ceil_div(k, kDepth) * kDepth + kRun; }

template <typename T, int kColumns>
struct Slice {
  static constexpr int kVector = Vector<T>::kSize, kVectors = kColumns / kVector;  // in a row
  T elements[kDepth * kColumns];

  // A row's vectors are permuted so that eight rows meet no bank conflict.
  __device__ __forceinline__ T* at(int row, int column) {
    return elements + row * kColumns + (column ^ row * kVectors / 8 % kVectors * kVector);
  }

  // The transpose of the 16 columns from `column` on.
  __device__ __forceinline__ Block<T> transposed(int column) {
    if constexpr (sizeof(T) == 2) {
      uint32_t m[4];
      ptx::load_matrices<true>(m, at(lane_id() / 16 * 8 + lane_id() % 8, column + (lane_id() & 8)));
      return {{{m[0], m[1]}, {m[2], m[3]}}};
    } else {
      Block<T> block;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = block_column(i / 2), c = column + block_row(i % 2);
        block.pairs[i / 2][i % 2] = {*at(r, c), *at(r + 1, c)};
      }
      return block;
    }
  }
};

// Copies a warp's slices of the strip, one after another.
template <typename T, int kColumns>
class Reader {
 public:
  __device__ __forceinline__ Reader(const Matrix& matrix, int k, int first_column)
      : columns_(matrix.columns), k_(first_column + column() < matrix.columns ? k : 0) {
    row_ = threadIdx.x / 32 * kDepth + lane_id() / kVectors;
    source_ = static_cast<const T*>(matrix.kernel.data) + int64_t{row_} * columns_ + first_column + column();
  }

  // What lies outside the matrix becomes zero.
  __device__ __forceinline__ void start_next(Slice<T, kColumns>& slice) {
#pragma unroll
    for (int r = 0; r < kDepth; r += 32 / kVectors) {
      ptx::copy_async(slice.at(r + lane_id() / kVectors, column()), source_ + int64_t{r} * columns_, row_ + r < k_);
    }
    ptx::commit_copies();
    const int step = blockDim.x / 32 * kDepth;
    row_ += step;
    source_ += int64_t{step} * columns_;
  }

 private:
  static constexpr int kVectors = Slice<T, kColumns>::kVectors;
  __device__ __forceinline__ static int column() { return lane_id() % kVectors * Vector<T>::kSize; }

  const int columns_, k_;
  int row_;
  const T* source_;
};

// A run of the input, as loaded. Runs are numbered through all rows.
struct Run {
  AnyVector<kRun> x, gate, scale;
  int row, feature;

  __device__ __forceinline__ static Run load(const Params& params, int index) {
    Run run = {};
    run.row = params.rows == 1 ? 0 : index * kRun / params.k;
    run.feature = index * kRun - run.row * params.k;
    if (index * kRun >= params.rows * params.k) return run;
    run.x = AnyVector<kRun>::load(params.x, index * kRun);
    if (params.gate) run.gate = AnyVector<kRun>::load(params.gate, index * kRun);
    if (params.scale) run.scale = AnyVector<kRun>::load(params.scale, run.feature);
    return run;
  }

  __device__ __forceinline__ void gated(const Params& params, float* values) const {
    x.to(params.x.dtype, values);
    if (!params.gate) return;
    float gates[kRun];
    gate.to(params.gate.dtype, gates);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] *= silu(gates[i]);
  }
};

// Writes norm(x * silu(gate)) to `input`. `first` is this thread's first run, and `squares` has a float for each run.
template <typename T>
__device__ __forceinline__ void prepare(const Params& params, const Run& first, T* input, float* squares) {
  const int runs = params.rows * params.k / kRun, group_runs = params.k / kRun / params.groups;
  const auto for_each_run = [&](auto f) {
    Run run = first;
#pragma unroll 1
    for (int index = threadIdx.x; index < runs; run = Run::load(params, index += blockDim.x)) {
      float values[kRun];
      run.gated(params, values);
      f(index, run, values);
    }
  };

  if (params.scale) {
    for_each_run([&](int index, const Run&, const float* values) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum = fmaf(values[i], values[i], sum);
      squares[index] = sum;
    });
    __syncthreads();
    // A warp sums a group, and leaves its factor in the group's first cell.
    for (int begin = threadIdx.x / 32 * group_runs; begin < runs; begin += blockDim.x / 32 * group_runs) {
      float sum = 0.f;
#pragma unroll 4
      for (int i = lane_id(); i < group_runs; i += 32) sum += squares[begin + i];
      sum = warp_sum(sum);
      if (lane_id() == 0) squares[begin] = rsqrtf(sum * ptx::reciprocal(group_runs * kRun) + params.epsilon);
    }
    __syncthreads();
  }

  for_each_run([&](int index, const Run& run, float* values) {
    if (params.scale) {
      const float factor = squares[index - index % group_runs];
      float scales[kRun];
      run.scale.to(params.scale.dtype, scales);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = values[i] * factor * scales[i];
    }
    T* target = input + run.row * input_stride(params.k) + run.feature;
    Vector<T, kRun>::from(values).store(target);
    if (run.feature + kRun == params.k) Vector<T, kRun>{}.store(target + kRun);
  });
  __syncthreads();
}

template <typename T, int kColumns, int kStages>
__global__ void __launch_bounds__(32 * kMaxWarps) project_kernel(const __grid_constant__ Params params) {
  union Ring {
    Slice<T, kColumns> slices[kStages];
    float sums[kMaxRows * kColumns];
  };
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  Ring* rings = reinterpret_cast<Ring*>(shared_memory());
  T* input = reinterpret_cast<T*>(rings + warps);
  float* squares = reinterpret_cast<float*>(input + params.rows * input_stride(params.k));

  int which = 0;
#pragma unroll
  for (int i = 1; i < kMaxMatrices; ++i) which += i < params.count && params.matrices[i].first_block <= blockIdx.x;
  const Matrix& matrix = params.matrices[which];
  const int first_column = (blockIdx.x - matrix.first_block) * kColumns;

  // The input's loads go first, so that they do not queue behind the matrix's.
  const Run first = Run::load(params, threadIdx.x);
  Reader<T, kColumns> reader(matrix, params.k, first_column);
#pragma unroll
  for (auto& slice : rings[warp].slices) reader.start_next(slice);
  prepare(params, first, input, squares);

  // The output that this thread will finish.
  const int row = threadIdx.x / kColumns, column = first_column + threadIdx.x % kColumns;
  const bool finishes = row < params.rows && column < matrix.columns;
  const int64_t place = int64_t{row} * matrix.columns + column;
  const auto bias = Element<>::load(matrix.bias, column, finishes && matrix.bias);
  const auto residual = Element<>::load(params.residual, place, finishes && params.residual);

  // The transposed product: the strip's columns are rows here, and the input's rows are the first 8 columns.
  Block<float> sums[kColumns / 16] = {};
  const T* own_input = input + min(block_row(0), params.rows - 1) * input_stride(params.k);
#pragma unroll 1
  for (int feature = warp * kDepth, stage = 0; feature < params.k; feature += warps * kDepth) {
    Block<T> x = {};
#pragma unroll
    for (int j = 0; j < 2; ++j)
      x.pairs[j][0] = *reinterpret_cast<const Pair<T>*>(own_input + feature + block_column(j));
    Slice<T, kColumns>& slice = rings[warp].slices[stage];
    stage = (stage + 1) % kStages;
    ptx::wait_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) mma(sums[i], slice.transposed(16 * i), x);
    __syncwarp();
    reader.start_next(slice);
  }
  ptx::wait_copies<0>();
  __syncwarp();

#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) {
    float* target = rings[warp].sums + block_column(0) * kColumns + 8 * i + block_row(0);
    target[0] = sums[i / 2].pairs[0][i % 2].x;
    target[kColumns] = sums[i / 2].pairs[0][i % 2].y;
  }
  __syncthreads();
  if (!finishes) return;
  float y = bias.value(matrix.bias);
#pragma unroll 4
  for (int w = 0; w < warps; ++w) y += rings[w].sums[threadIdx.x];
  matrix.y.store(place, Element<>::rounded({.dtype = params.rounding}, y) + residual.value(params.residual));
}

template <typename T, int kColumns, int kStages>
void launch_strips(Params params, const Device& device) {
  int blocks = 0;
  for (Matrix& matrix : std::span(params.matrices, params.count)) {
    if (!start_aligned(kRun, matrix.kernel, params.x, params.gate, params.scale)) {
      throw std::invalid_argument("project: an operand is not aligned to 16 bytes");
    }
    matrix.first_block = blocks;
    blocks += ceil_div(matrix.columns, kColumns);
  }
  const int ring_bytes = kStages * sizeof(Slice<T, kColumns>);
  const int input_bytes = params.rows * (input_stride(params.k) * sizeof(T) + params.k / kRun * sizeof(float));
  int warps = blocks <= device.multiprocessors ? 24 : 10;
  warps =
      std::max(std::min(warps, (device.shared_bytes - input_bytes) / ring_bytes), ceil_div(params.rows * kColumns, 32));
  launch(project_kernel<T, kColumns, kStages>, {blocks, 32 * warps, warps * ring_bytes + input_bytes}, device, params);
}

}  // namespace

void forward(Params params, const Device& device) {
  dispatch(params.matrices[0].kernel.dtype,
           [&]<typename T>(T) { launch_strips<T, 64 / sizeof(T), 4>(params, device); });
}

}  // namespace jax_ssm::project
