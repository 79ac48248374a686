// One token of a Mamba-1 layer between its first and last projections. `x_proj` sums over all channels, so there are
// two kernels. Each loads its weights and states first, and only then waits for the kernel before it.
#include <algorithm>

#include "common/element.cuh"
#include "common/index.h"
#include "common/launch.cuh"
#include "common/ptx/pdl.cuh"
#include "conv/window.cuh"
#include "mamba_step/params.h"
#include "recurrent/step_size.cuh"

namespace jax_ssm::mamba_step {
namespace {

constexpr int kThreads = kMaxTile;
constexpr int kVectorFloats = 512;  // room for a tile's channels, or for the columns of `x_proj`

struct Plan : Params {
  bool overlaps;
};

// A block's row, and its tile of channels.
struct Work {
  int row, first, channels;
  Sequence sequence;
  int slot;  // that the states go to, or kNoRow

  __device__ __forceinline__ explicit Work(const Params& params)
      : row(blockIdx.x / params.tiles),
        first(blockIdx.x % params.tiles * params.tile),
        channels(min(params.tile, params.conv.channels - first)) {
    const Sequences sequences = params.conv.sequences.known<Steps::kOne>();
    sequence = sequences.at(row);
    slot = sequences.write_each && sequence.length ? sequences.write_after(row) : sequence.write;
  }

  // Spare threads repeat the last channel, and store nothing.
  __device__ __forceinline__ bool has_channel() const { return static_cast<int>(threadIdx.x) < channels; }
  __device__ __forceinline__ int channel() const { return first + min(static_cast<int>(threadIdx.x), channels - 1); }
};

// Starts to copy `rows` rows of `columns` elements, which lie `stride` apart, to a dense matrix in shared memory.
template <typename T>
__device__ __forceinline__ void start_copy(T* target, const T* source, int rows, int columns, int stride) {
  const int vectors = columns / Vector<T>::kSize, slices = kThreads / vectors, slice = threadIdx.x / vectors;
  const int column = (threadIdx.x - slice * vectors) * Vector<T>::kSize;
#pragma unroll 4
  for (int row = slice < slices ? slice : rows; row < rows; row += slices) {
    ptx::copy_async(target + row * columns + column, source + flat(row, stride, column));
  }
  ptx::commit_copies();
}

// The shared memory that `for_column_sums` needs.
template <typename T>
constexpr int kSumsBytes = kThreads * Vector<T>::kSize * sizeof(float);

// Calls `use(column, sum)` with each column's sum of `factor(row) * matrix[row, column]`. Thread i gets column i. The
// threads divide the rows into slices, and meet in `sums`, which may lie over the matrix.
template <typename T, typename Factor, typename Use>
__device__ __forceinline__ void for_column_sums(const T* matrix, int rows, int columns, float* sums, Factor factor,
                                                Use use) {
  constexpr int kSize = Vector<T>::kSize, kInFlight = 4;
  const int vectors = columns / kSize, slices = kThreads / vectors, slice = threadIdx.x / vectors;
  const int own = (threadIdx.x - slice * vectors) * kSize;
  float totals[kSize] = {};
#pragma unroll 1
  for (int first = slice < slices ? slice : rows; first < rows; first += kInFlight * slices) {
    Vector<T> loaded[kInFlight] = {};
    float factors[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * slices;
      if (row < rows) loaded[i] = Vector<T>::load(matrix + row * columns + own), factors[i] = factor(row);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float values[kSize];
      loaded[i].to(values);
#pragma unroll
      for (int j = 0; j < kSize; ++j) totals[j] = fmaf(factors[i], values[j], totals[j]);
    }
  }
  __syncthreads();
  if (slice < slices) Vector<float, kSize>::from(totals).store(sums + slice * columns + own);
  __syncthreads();
#pragma unroll 1
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    float sum = 0.f;
#pragma unroll 4
    for (int i = 0; i < slices; ++i) sum += sums[i * columns + column];
    use(column, sum);
  }
}

// Grid: a block for each tile of each row.
// Warps: eight, all alike. A thread convolves one channel. The block then multiplies them by their rows of `x_proj`.
// Shared memory: the convolved channels, and those rows.
template <typename T>
__global__ void __launch_bounds__(kThreads, 4) mamba_step_convolve(const __grid_constant__ Plan plan) {
  using Shape = conv::Shape<T, kMaxTaps, 1>;
  float* convolved = reinterpret_cast<float*>(shared_memory());
  T* matrix = reinterpret_cast<T*>(convolved + kVectorFloats);
  if (plan.overlaps) ptx::pdl_launch_dependents();
  const conv::Inputs& in = plan.conv;
  const Work work(plan);
  const int channel = work.channel(), columns = plan.projected();
  start_copy(matrix, static_cast<const T*>(plan.x_proj.data) + flat(work.first, columns, 0), work.channels, columns,
             columns);
  const conv::Filter<Shape> filter(in, {in, channel});
  conv::Window<Shape> window(in, work.sequence, channel);
  ptx::wait_copies<0>();
  __syncthreads();  // a spare thread has read the window that another will write
  if (plan.overlaps) ptx::pdl_wait();

  Vector<T, 1> x = {};
  if (work.sequence.length) {
    float sum;
    window.push(conv::Column<Shape>(in.x, in.channels, channel)[work.row]);
    window.convolve(filter, [&](int back) { return back < in.width; }, &sum);
    x = conv::activate<Shape>(in, &sum);
  }
  x.to(convolved + threadIdx.x);
  if (work.has_channel()) {
    conv::Column<Shape>(plan.convolved, in.channels, channel)[work.row] = x;
    if (work.slot >= 0) window.store(in, in.state, work.slot, channel);
  }
  __syncthreads();
  for_column_sums(
      matrix, work.channels, columns, reinterpret_cast<float*>(matrix), [&](int row) { return convolved[row]; },
      [&](int column, float sum) { plan.partials[flat(blockIdx.x, columns, column)] = sum; });
}

// Warps 0, 1 and 2 apply the norms of dt, B and C where they lie.
template <typename T>
__device__ __forceinline__ void normalize(const Params& params, float* projected) {
  const int part = threadIdx.x / 32, size = part ? params.state_size : params.rank;
  if (part >= 3) return;
  float* values = projected + (part ? params.rank + (part - 1) * size : 0);
  const Floats& scale = params.scales[part];
  float squares = 0.f;
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < size; i += 32) squares = fmaf(values[i], values[i], squares);
  const float factor = rsqrtf(warp_sum(squares) / size + params.epsilon);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < size; i += 32) {
    values[i] = Element<T>::rounded(params.y, values[i] * factor * (scale ? scale[i] : 1.f));
  }
}

// Grid: a block for each tile of each row.
// Warps: eight, all alike. The block adds up the tiles' parts of dt, B and C, and multiplies dt by its columns of
//   `dt_proj`. A thread then advances one channel's state, which it holds in registers.
// Shared memory: dt, B and C; the sums of the products; and those columns.
template <typename T>
__global__ void __launch_bounds__(kThreads, 3) mamba_step_scan(const __grid_constant__ Plan plan) {
  float* projected = reinterpret_cast<float*>(shared_memory());
  float* sums = projected + kVectorFloats;
  T* matrix = reinterpret_cast<T*>(sums + kSumsBytes<T> / sizeof(float));
  if (plan.overlaps) ptx::pdl_launch_dependents();
  const Work work(plan);
  const int channel = work.channel(), d = plan.conv.channels, n = plan.state_size, read = work.sequence.read;
  start_copy(matrix, static_cast<const T*>(plan.dt_proj.data) + work.first, plan.rank, work.channels, d);
  AnyVector<4> A_log[kMaxStateSize / 4] = {}, stored[kMaxStateSize / 4] = {};
#pragma unroll
  for (int i = 0; i < kMaxStateSize / 4; ++i) {
    if (4 * i < n) A_log[i] = AnyVector<4>::load(plan.A_log, flat(channel, n, 4 * i));
    if (4 * i < n && read >= 0) stored[i] = AnyVector<4>::load(plan.state, flat(read, d, channel) * n + 4 * i);
  }
  const float D = plan.D[channel], dt_bias = plan.dt_bias[channel];
  float rates[kMaxStateSize], state[kMaxStateSize];
#pragma unroll
  for (int i = 0; i < kMaxStateSize / 4; ++i) {
    A_log[i].to(plan.A_log.dtype, rates + 4 * i);
    stored[i].to(plan.state.dtype, state + 4 * i);
  }
#pragma unroll
  for (int i = 0; i < kMaxStateSize; ++i) {
    rates[i] = -kLog2E * expf(rates[i]);
    if (read < 0) state[i] = work.sequence.blank();
  }
  ptx::wait_copies<0>();
  if (plan.overlaps) ptx::pdl_wait();

  // Each product is rounded, as it is when it is an op of its own.
  const int64_t place = flat(work.row, d, channel);
  const auto x = Element<T>::load(plan.convolved, place), z = Element<T>::load(plan.z, place);
  for_column_sums(
      plan.partials + flat(work.row, plan.tiles, 0) * plan.projected(), plan.tiles, plan.projected(), sums,
      [](int) { return 1.f; }, [&](int column, float sum) { projected[column] = Element<T>::rounded(plan.y, sum); });
  __syncthreads();
  if (plan.normalizes) {
    normalize<T>(plan, projected);
    __syncthreads();
  }
  float dt = 0.f;
  for_column_sums(
      matrix, plan.rank, work.channels, sums, [&](int row) { return projected[row]; },
      [&](int, float sum) { dt = Element<T>::rounded(plan.y, sum); });
  if (!work.has_channel()) return;

  float y = 0.f;
  if (work.sequence.length) {
    const float *B = projected + plan.rank, *C = B + n;
    const float delta = step_size(plan.step_size, dt + dt_bias), input = x.value(plan.convolved);
#pragma unroll
    for (int i = 0; i < kMaxStateSize; ++i) {
      if (i / 4 * 4 >= n) break;
      state[i] = fmaf(ptx::exp2(rates[i] * delta), state[i], delta * input * B[i]);
      y = fmaf(state[i], C[i], y);
    }
    y = fmaf(D, input, y) * silu(z.value(plan.z));
  }
  Element<T>::store(plan.y, place, y);
#pragma unroll
  for (int i = 0; i < kMaxStateSize; i += 4) {
    if (i < n && work.slot >= 0) AnyVector<4>::store(plan.state, flat(work.slot, d, channel) * n + i, state + i);
  }
}

}  // namespace

void mix(const Params& params, const Device& device) {
  if (!start_aligned(8, params.x_proj, params.dt_proj, params.A_log, params.state, Floats{params.partials})) {
    throw std::invalid_argument("mamba_step: an operand is not aligned to 16 bytes");
  }
  const Plan plan = {params, device.hopper};
  dispatch(params.y.dtype, [&]<typename T>(T) {
    const auto start = [&](void (*kernel)(Plan), int bytes) {
      launch(kernel,
             {.blocks = int64_t{params.conv.sequences.rows} * params.tiles,
              .threads = kThreads,
              .shared_bytes = kVectorFloats * static_cast<int>(sizeof(float)) + bytes,
              .starts_early = plan.overlaps},
             device, plan);
    };
    const int tile_bytes = params.tile * sizeof(T);
    start(mamba_step_convolve<T>, std::max(params.projected() * tile_bytes, kSumsBytes<T>));
    start(mamba_step_scan<T>, params.rank * tile_bytes + kSumsBytes<T>);
  });
}

}  // namespace jax_ssm::mamba_step
