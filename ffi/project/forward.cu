// A few rows times some matrices, at the speed of reading the matrices.
//
// A block computes a few columns over all of k. It splits k among its warps, which meet only in the epilogue.
// The norm's factor is applied there too, so no warp waits for the whole input's sum of squares.
//
// Each block prepares a small input for itself. A larger one is prepared once, by prepare.cu, and is then streamed
// through the stages beside the matrix. If the columns would then leave half of the card idle, two blocks share them,
// each with half of k.
#include <algorithm>
#include <utility>

#include "common/any_vector.cuh"
#include "common/element.cuh"
#include "common/index.h"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/mma/tile.cuh"
#include "common/ptx/pdl.cuh"
#include "common/ptx/prefetch.cuh"
#include "common/upcoming.cuh"
#include "project/input.cuh"
#include "project/output.cuh"

namespace jax_ssm::project {
namespace {

constexpr int kTileRows = 16;                     // of a matrix, in one stage
constexpr int kInputTile = kTileRows * kMaxRows;  // the elements of a prepared input in one stage

// A kernel that starts early keeps this many more tiles in registers, unless its input is streamed. That leaves less to
// read once the input has come, but allows fewer warps.
constexpr int kEarlyStages = 8;
template <int kStages, bool kStreams>
constexpr int kHeldTiles = kStages == kEarlyStages && !kStreams ? 2 : 0;
template <int kStages, bool kStreams>
constexpr int kMostWarps = kHeldTiles<kStages, kStreams> ? 24 : 32;  // on a multiprocessor

// How a call is divided among blocks and warps.
struct Plan : Params {
  Runs runs;                        // a block for each, or with `exchange` two
  int group_size, warps_per_group;  // with `exchange`, a block's half of k is its one group
  Divisor by_warps_per_group;
  int k_per_warp;  // the most features that a warp has: whole tiles, and all in one group of the norm
  int input_size;  // the elements of the input that a warp keeps in shared memory
  int prefetched;  // the rows that a warp brings into L2 after an early start

  // The distance between the rows of a warp's input. The padding spreads them over the banks.
  __host__ __device__ int input_stride() const { return k_per_warp + kInputVector; }
};

// One stage: 16 rows of the block's columns of a matrix.
template <typename T, int kColumns>
struct MatrixTile {
  static constexpr int kVector = Vector<T>::kSize, kVectors = kColumns / kVector;  // in a row
  T elements[kTileRows * kColumns];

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
      Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = fragment_column(i / 2), c = column + fragment_row(i % 2);
        fragment.pairs[i / 2][i % 2] = {*at(r, c), *at(r + 1, c)};
      }
      return fragment;
    }
  }
};

// What a warp keeps in shared memory, besides its part of the input.
template <typename T, int kColumns, int kStages>
struct Workspace {
  union {
    MatrixTile<T, kColumns> stages[kStages];
    float sums[kMaxRows * kColumns];
  };
  float squares[kMaxRows];  // summed over the warp's features, for the norm
};

// Copies a warp's rows of the matrix into its stages, a tile at a time.
template <typename T, int kColumns>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Matrix& matrix, int begin, int length, int first_column)
      : columns_(matrix.columns),
        left_(first_column + column() < matrix.columns ? length - row() : 0),
        source_(static_cast<const T*>(matrix.kernel.data) + flat(begin + row(), columns_, first_column + column())) {}

  // What lies outside the warp's rows or the matrix becomes zero.
  __device__ __forceinline__ void start_next(MatrixTile<T, kColumns>& tile) {
#pragma unroll
    for (int r = 0; r < kTileRows; r += 32 / kVectors) {
      ptx::copy_async_wide(tile.at(r + row(), column()), source_ + flat(r, columns_, 0), r < left_);
    }
    ptx::commit_copies();
    left_ -= kTileRows;
    source_ += flat(kTileRows, columns_, 0);
  }

 private:
  static constexpr int kVectors = MatrixTile<T, kColumns>::kVectors;
  __device__ __forceinline__ static int row() { return lane_id() / kVectors; }
  __device__ __forceinline__ static int column() { return lane_id() % kVectors * Vector<T>::kSize; }

  const int columns_;
  int left_;
  const T* source_;
};

// Starts to bring `rows` whole rows of a matrix into L2. They are contiguous, and each block asks for one part.
template <typename T, int kColumns>
__device__ __forceinline__ void prefetch_rows(const Matrix& matrix, int first_row, int rows, int first_column) {
  if (rows <= 0 || lane_id() != 0) return;
  const T* part = static_cast<const T*>(matrix.kernel.data) + flat(first_row, matrix.columns, first_column * rows);
  ptx::prefetch_bulk(part, min(kColumns, matrix.columns - first_column) * rows * sizeof(T));
}

// Copies a warp's features of a prepared input into its stages, a tile at a time. It closes no group of copies.
template <typename T>
class InputProducer {
 public:
  __device__ __forceinline__ InputProducer(const Params& params, int begin, int length)
      : left_(own() / kInputVector % kMaxRows < params.rows ? length - own() / (kMaxRows * kInputVector) * kInputVector
                                                            : 0),
        source_(static_cast<const T*>(params.prepared.data) + prepared_place(0, begin) + own()) {}

  // What lies outside the warp's features or the input's rows becomes zero.
  __device__ __forceinline__ void start_next(T* tile) {
    if (own() < kInputTile) ptx::copy_async(tile + own(), source_, left_ > 0);
    left_ -= kTileRows;
    source_ += kInputTile;
  }

 private:
  __device__ __forceinline__ static int own() { return lane_id() * Vector<T>::kSize; }

  int left_;
  const T* source_;
};

// An input that is not yet normalised may overflow float16. So a warp divides it by this, and the epilogue multiplies.
template <typename T>
__device__ __forceinline__ float prescale(float squares) {
  return std::is_same_v<T, float16> && squares > 0.f ? sqrtf(squares) : 1.f;
}

// The prologue: writes the warp's features of each input row to shared memory, gated and scaled, with zeros past
// `length`. `vector` is the first that this lane needs, already loaded.
template <typename T>
__device__ __forceinline__ void prepare_own(const Plan& plan, int begin, int length, InputVector vector, T* input,
                                            float* squares) {
  const int first = lane_id() * kInputVector;
  const auto load = [&](int row, int at) {
    return InputVector::load(plan, row, begin + at, row < plan.rows && at < length);
  };
  float values[kInputVector];
#pragma unroll 1
  for (int row = 0; row < plan.rows; ++row) {
    float sum = 0.f, shrink = 1.f;
    if (std::is_same_v<T, float16> && plan.scale) {
      for (int at = first; at < length; at += 32 * kInputVector) sum += load(row, at).to(plan, values);
      shrink = 1.f / prescale<T>(warp_sum(std::exchange(sum, 0.f)));
    }
#pragma unroll 1
    for (int at = first; at < plan.k_per_warp; at += 32 * kInputVector) {
      sum += vector.to(plan, values);
      const bool last = at + 32 * kInputVector >= plan.k_per_warp;
      vector = load(row + last, last ? first : at + 32 * kInputVector);
#pragma unroll
      for (float& value : values) value *= shrink;
      Vector<T, kInputVector>::from(values).store(input + row * plan.input_stride() + at);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) squares[row] = sum;
  }
}

// Of the two threads that have half of an output's sum, the later gets the whole and returns true. A sum of two terms
// has the same bits in either order.
__device__ __forceinline__ bool join_halves(uint32_t* exchange, float& sum) {
  const uint32_t other = atomicExch(exchange, __float_as_uint(sum == sum ? sum : not_a_number()));
  sum += __uint_as_float(other);
  return other != kNoSum;
}

// Grid: a block for each kColumns columns of each matrix, or with `exchange` two.
// Warps: all alike, each with its own range of k. A warp is both producer and consumer of its stages, so the main loop
//   has no barrier across warps. In the epilogue a thread adds up the warps' accumulators for one output.
// Shared memory: a Workspace for each warp, and then each warp's features of the input, or with `kStreams` its stages
//   of a prepared input.
template <typename T, int kColumns, int kStages, bool kStreams>
__global__ void __launch_bounds__(32 * kMostWarps<kStages, kStreams>)
    project_forward(const __grid_constant__ Plan plan) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  auto* spaces = reinterpret_cast<Workspace<T, kColumns, kStages>*>(shared_memory());
  auto& space = spaces[warp];
  T* input = reinterpret_cast<T*>(spaces + warps) + warp * plan.input_size;

  const int group = warp / plan.by_warps_per_group, within = (warp - group * plan.warps_per_group) * plan.k_per_warp;
  const bool second_half = kStreams && static_cast<int>(blockIdx.x) >= plan.runs.count;
  const int block = second_half ? blockIdx.x - plan.runs.count : blockIdx.x;
  const int begin = (group + second_half) * plan.group_size + within;
  const int length = min(plan.k_per_warp, second_half ? plan.k - begin : plan.group_size - within);
  const auto found = plan.runs.find(plan, block, kColumns);
  const Matrix& matrix = found.matrix;
  const int first_column = found.first_column;

  // The input's loads go first, so that they do not queue behind the matrix's. After an early start they must wait for
  // the previous kernel, which writes the input.
  const auto first_vector = [&] {
    return InputVector::load(plan, 0, begin + lane_id() * kInputVector, lane_id() * kInputVector < length);
  };
  InputVector vector;
  if (!kStreams && !plan.pdl.starts_early) vector = first_vector();
  if (!kStreams && plan.pdl.starts_early) {
    InputVector::prefetch_scale(plan, begin + lane_id() * kInputVector, lane_id() * kInputVector < length);
  }
  Producer<T, kColumns> producer(matrix, begin, length, first_column);
#pragma unroll
  for (auto& tile : space.stages) producer.start_next(tile);
  if (plan.pdl.launches_dependents) ptx::pdl_launch_dependents();
  constexpr int kHeld = kHeldTiles<kStages, kStreams>;
  Fragment<T> held[std::max(kHeld, 1)][kColumns / 16];
#pragma unroll
  for (int tile = 0; tile < kHeld; ++tile) {
    ptx::wait_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) held[tile][i] = space.stages[tile].transposed(16 * i);
    __syncwarp();
    producer.start_next(space.stages[tile]);
  }
  if (plan.pdl.starts_early) {
    constexpr int kStaged = (kStages + kHeld) * kTileRows;
    prefetch_rows<T, kColumns>(matrix, begin + kStaged, min(length - kStaged, plan.prefetched), first_column);
    ptx::pdl_wait();
    if (!kStreams) vector = first_vector();
  }
  InputProducer<T> input_producer(plan, begin, length);
  if constexpr (kStreams) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) input_producer.start_next(input + stage * kInputTile);
    ptx::commit_copies();
    if (lane_id() < kMaxRows) space.squares[lane_id()] = 0.f;
  } else {
    prepare_own(plan, begin, length, vector, input, space.squares);
  }

  // The output that this thread will finish.
  const int row = threadIdx.x / kColumns, column = first_column + threadIdx.x % kColumns;
  const bool finishes = row < plan.rows && column < matrix.columns;
  const int64_t place = flat(row, matrix.columns, column);
  Element<> bias, residual;
  if (finishes && matrix.bias) bias = Element<>::load(matrix.bias, column);
  if (finishes && plan.residual) residual = Element<>::load(plan.residual, place);

  // The main loop computes the transposed product, so the input's rows are the accumulators' first 8 columns.
  if (kStreams) ptx::wait_copies<0>();  // the first stages' inputs were the last group
  Fragment<float> accumulators[kColumns / 16] = {};
  const T* own_input = input + min(fragment_row(0), plan.rows - 1) * plan.input_stride();
  const auto input_fragment = [&](int at, int stage) {
    Fragment<T> x = {};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const T* pair = kStreams ? input + stage * kInputTile + prepared_place(fragment_row(0), fragment_column(j))
                               : own_input + at + fragment_column(j);
      x.pairs[j][0] = *reinterpret_cast<const Pair<T>*>(pair);
    }
    return x;
  };
#pragma unroll
  for (int tile = 0; tile < kHeld; ++tile) {
    if (tile * kTileRows >= length) break;
    __syncwarp();
    const Fragment<T> x = input_fragment(tile * kTileRows, tile);
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) mma(accumulators[i], held[tile][i], x);
  }
#pragma unroll 1
  for (int at = kHeld * kTileRows, stage = kHeld; at < length;
       at += kTileRows, stage = stage + 1 < kStages ? stage + 1 : 0) {
    ptx::wait_copies<kStages - 1>();
    __syncwarp();
    const Fragment<T> x = input_fragment(at, stage);
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) mma(accumulators[i], space.stages[stage].transposed(16 * i), x);
    __syncwarp();
    if (at + kStages * kTileRows < length) {
      if (kStreams) input_producer.start_next(input + stage * kInputTile);
      producer.start_next(space.stages[stage]);
    } else {
      ptx::commit_copies();
    }
  }
  prefetch_share(plan.upcoming);
  ptx::wait_copies<0>();
  __syncwarp();

  // The epilogue.
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) {
    float* target = space.sums + fragment_column(0) * kColumns + 8 * i + fragment_row(0);
    target[0] = accumulators[i / 2].pairs[0][i % 2].x;
    target[kColumns] = accumulators[i / 2].pairs[0][i % 2].y;
  }
  __syncthreads();
  if (!finishes) return;

  float y = second_half ? 0.f : bias.value(matrix.bias);
#pragma unroll 1
  for (int first = 0; first < warps; first += plan.warps_per_group) {
    float sum = 0.f, squares = 0.f;
#pragma unroll 4
    for (int w = first; w < first + plan.warps_per_group; ++w) {
      sum = fmaf(spaces[w].sums[threadIdx.x], prescale<T>(spaces[w].squares[row]), sum);
      squares += spaces[w].squares[row];
    }
    y += plan.scale ? sum * rsqrtf(squares * ptx::reciprocal(plan.group_size) + plan.epsilon) : sum;
  }
  if (kStreams && plan.exchange && !join_halves(plan.exchange + place, y)) return;
  matrix.y.store(place, with_residual(plan, y, residual.value(plan.residual)));
}

// `sharing` of the plan's blocks must fit on one multiprocessor.
template <typename T, int kColumns, int kStages, bool kStreams>
void launch_tiles(Plan plan, int sharing, const Device& device) {
  // All blocks should be on the card at once, with as many warps as then fit.
  constexpr int kSpace = sizeof(Workspace<T, kColumns, kStages>);
  const int input_bytes = kStreams ? 0 : plan.rows * plan.k * sizeof(T);
  const int per_warp = (kStreams ? kStages * kInputTile : plan.rows * (kTileRows + kInputVector)) * sizeof(T);
  const int fitting = ((device.shared_bytes + 1024) / sharing - 1024 - input_bytes) / (kSpace + per_warp);
  int wanted = std::min({fitting, kMostWarps<kStages, kStreams> / sharing, 24});
  plan.group_size = plan.k / plan.groups;
  if (plan.exchange) {
    plan.group_size = kTileRows * ceil_div(plan.k, 2 * kTileRows);
    wanted = std::min(wanted, ceil_div(plan.group_size, kStages * kTileRows));  // more would leave stages empty
  }
  plan.warps_per_group = std::max(wanted / plan.groups, kMaxRows / plan.groups);
  plan.by_warps_per_group = plan.warps_per_group;
  plan.k_per_warp = kTileRows * ceil_div(plan.group_size, kTileRows * plan.warps_per_group);
  plan.input_size = kStreams ? kStages * kInputTile : plan.rows * plan.input_stride();
  const int warps = plan.groups * plan.warps_per_group;
  plan.prefetched = plan.prefetch_bytes / (int64_t{plan.runs.count} * warps * kColumns * sizeof(T));
  launch(project_forward<T, kColumns, kStages, kStreams>,
         {.blocks = plan.exchange ? 2 * plan.runs.count : plan.runs.count,
          .threads = 32 * warps,
          .shared_bytes = warps * static_cast<int>(kSpace + plan.input_size * sizeof(T)),
          .starts_early = plan.pdl.starts_early,
          .leaves_room = plan.pdl.leaves_room},
         device, plan);
}

template <typename T, int kColumns, bool kStreams>
void launch_products(const Plan& plan, const Device& device) {
  // A kernel that starts early has time to fill more stages, if it has the room.
  const int sharing = std::min(ceil_div(plan.runs.count, device.multiprocessors), 4);
  if (plan.pdl.starts_early && sharing <= 2)
    return launch_tiles<T, kColumns, kEarlyStages, kStreams>(plan, sharing, device);
  launch_tiles<T, kColumns, 4, kStreams>(plan, sharing, device);
}

}  // namespace

void forward(const Params& params, const Device& device) {
  for (int i = 0; i < params.count; ++i) {
    if (!start_aligned(kInputVector, params.matrices[i].kernel, params.x, params.gate, params.scale, params.prepared)) {
      throw std::invalid_argument("project: an operand is not aligned to 16 bytes");
    }
  }
  if (params.rows > kMaxRows) return forward_many_rows(params, device);
  dispatch(params.matrices[0].kernel.dtype, [&]<typename T>(T) {
    constexpr int kColumns = 64 / sizeof(T);
    Plan plan = {params, Runs(params, kColumns)};
    const bool halves = params.count == 1 && params.k > kTileRows && 2 * plan.runs.count <= device.multiprocessors;
    if (!params.prepared || !halves) plan.exchange = nullptr;
    if (!params.prepared) return launch_products<T, kColumns, false>(plan, device);

    prepare(plan, {.starts_early = params.pdl.starts_early, .launches_dependents = device.hopper}, device);
    plan.scale = {}, plan.groups = 1, plan.prefetch_bytes = 0, plan.pdl.starts_early = device.hopper;
    launch_products<T, kColumns, true>(plan, device);
  });
}

}  // namespace jax_ssm::project
