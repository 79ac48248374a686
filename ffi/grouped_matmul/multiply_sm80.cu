// The product and both gradients on any card, for any type and alignment.
//
// Grid: a block for each tile of the result, which is 128 x 128, or 64 x 64 in float32. The host knows only a bound on
// their number, so the last blocks have nothing to do.
//
// Warps: eight alike, in two rows of four. All copy, and all multiply. They skip the rows past the group's last, so a
// group of a few rows costs only the reading of its weights.
//
// Shared memory: three stages of both operands, 64 deep, which take 96 KiB. The first then holds the result.
#include "common/launch.cuh"
#include "common/mma/tile.cuh"
#include "grouped_matmul/jobs.cuh"

namespace jax_ssm::grouped_matmul {
namespace {

constexpr int kThreads = 256, kStages = 3;

template <typename T>
constexpr int kTiles = 4 / sizeof(T);  // along each side of a block's tile

// A part of a row-major matrix.
template <typename T>
struct View {
  T* data;
  int stride, rows, columns;

  __device__ __forceinline__ View from(int row, int column) const {
    return {data + int64_t{row} * stride + column, stride, rows - row, columns - column};
  }

  // Calls f(row, column, address, count) for this thread's vectors in the first Tile. `count` of each are in the view.
  template <typename F>
  __device__ __forceinline__ void for_each_vector(F f) const {
    constexpr int kVector = Vector<std::remove_const_t<T>>::kSize, kPerRow = kTile / kVector;
    const int column = threadIdx.x % kPerRow * kVector;
#pragma unroll
    for (int top = 0; top < kTile; top += kThreads / kPerRow) {
      const int row = top + threadIdx.x / kPerRow;
      f(row, column, data + int64_t{row} * stride + column, row < rows ? columns - column : 0);
    }
  }
};

// Kept out of line, so that the rare arrays that need it do not lengthen the main loop.
template <typename T>
__device__ __attribute__((noinline)) void load_unaligned(Tile<T>& tile, View<const T> view) {
  view.for_each_vector([&](int row, int column, const T* source, int count) {
    Vector<T>::load_some(source, count).store(tile.at(row, column));
  });
}

template <typename T>
__device__ __attribute__((noinline)) void store_unaligned(const Tile<T>& tile, View<T> view) {
  view.for_each_vector([&](int row, int column, T* target, int count) {
    Vector<T>::load(tile.at(row, column)).store_some(target, count);
  });
}

// One operand of a job. With kAsStored its rows are the result's rows or columns, and its columns are summed over.
template <typename T, Layout kLayout>
struct Operand {
  View<const T> view;

  // What lies outside the view becomes zero.
  __device__ __forceinline__ void load(Tile<T> (&tiles)[kTiles<T>], int depth, bool aligned) const {
#pragma unroll
    for (int i = 0; i < kTiles<T>; ++i) {
      const View<const T> part = kLayout == kAsStored ? view.from(i * kTile, depth) : view.from(depth, i * kTile);
      if (!aligned) {
        load_unaligned(tiles[i], part);
        continue;
      }
      part.for_each_vector([&](int row, int column, const T* source, int count) {
        ptx::copy_async_wide(tiles[i].at(row, column), source, count > 0);
      });
    }
  }
};

template <typename T>
struct Stage {
  Tile<T> left[kTiles<T>], right[kTiles<T>];
};

// out = left * transpose(right), over `steps` stages.
template <typename T, Layout kLeft, Layout kRight>
__device__ __forceinline__ void multiply(Operand<T, kLeft> left, Operand<T, kRight> right, View<T> out, int steps,
                                         bool aligned) {
  constexpr int kDown = 2 * kTiles<T>, kAcross = kTiles<T>;  // a warp's fragments
  Stage<T>* const stages = reinterpret_cast<Stage<T>*>(shared_memory());
  // The two rows of warps take fragments in turn, so that they share a short tile's work.
  const int warp = threadIdx.x / 32, top = warp / 4 * 16, first_column = warp % 4 * 16 * kAcross;

  const auto load = [&](int step) {
    if (step < steps) {
      left.load(stages[step % kStages].left, step * kTile, aligned);
      right.load(stages[step % kStages].right, step * kTile, aligned);
    }
    ptx::commit_copies();
  };

  Fragment<float> sums[kDown][kAcross] = {};
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    ptx::wait_copies<kStages - 2>();
    __syncthreads();
    load(step + kStages - 1);
    if (step < 0) continue;
    const Stage<T>& stage = stages[step % kStages];
    const auto multiply_rows = [&]<int kUsed>() {
#pragma unroll(sizeof(T) == 2 ? 4 : 1)
      for (int k = 0; k < kTile; k += 16) {
        Fragment<T> columns[kAcross];
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          columns[j] = load_fragment<kRight>(stage.right[first_column / kTile], first_column % kTile + 16 * j, k);
        }
#pragma unroll
        for (int i = 0; i < kUsed; ++i) {
          const Fragment<T> rows = load_fragment<kLeft>(stage.left[i / 2], top + i % 2 * 32, k);
#pragma unroll
          for (int j = 0; j < kAcross; ++j) mma(sums[i][j], rows, columns[j]);
        }
      }
    };
    if (out.rows > top + 32) {
      multiply_rows.template operator()<kDown>();
    } else if (out.rows > top) {
      multiply_rows.template operator()<1>();
    }
  }

  __syncthreads();
  Tile<T>* const result = reinterpret_cast<Tile<T>*>(stages);
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      store_fragment<kAsStored>(round_to<T>(sums[i][j]), result[i / 2 * kTiles<T> + first_column / kTile],
                                top + i % 2 * 32, first_column % kTile + 16 * j);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kTiles<T> * kTiles<T>; ++i) {
    const View<T> part = out.from(i / kTiles<T> * kTile, i % kTiles<T> * kTile);
    if (!aligned) {
      store_unaligned(result[i], part);
      continue;
    }
    part.for_each_vector([&](int row, int column, T* target, int count) {
      if (count > 0) Vector<T>::load(result[i].at(row, column)).store(target);
    });
  }
}

template <typename T, Kind kKind>
__global__ void __launch_bounds__(kThreads, 2) grouped_matmul_sm80(const Params p) {
  const Job job = find_job(p, {kTiles<T> * kTile, kTiles<T> * kTile}, p.queue->ranges, blockIdx.x);
  if (!job.exists()) return;
  const auto *x = static_cast<const T*>(p.x), *other = static_cast<const T*>(p.other);
  T* const out = static_cast<T*>(p.out);
  const bool aligned = is_aligned(x, p.x_width, p.out_width) && is_aligned(other) && is_aligned(out);

  const auto rows_of = [&]<typename U>(U* data, int width) {
    return View<U>{data + int64_t{job.range.first} * width, width, job.range.count, width};
  };
  const auto matrix_of = [&]<typename U>(U* data, int rows, int width) {
    return View<U>{data + int64_t{job.range.group} * rows * width, width, rows, width};
  };
  if constexpr (kKind == Kind::kWeightsGradient) {
    multiply<T, kTransposed, kTransposed>({rows_of(x, p.x_width).from(0, job.row)},
                                          {rows_of(other, p.out_width).from(0, job.column)},
                                          matrix_of(out, p.x_width, p.out_width).from(job.row, job.column),
                                          ceil_div<uint32_t>(job.range.count, kTile), aligned);
  } else {
    constexpr Layout kRight = kKind == Kind::kProduct ? kTransposed : kAsStored;
    const View<const T> weights = kRight == kTransposed ? matrix_of(other, p.x_width, p.out_width).from(0, job.column)
                                                        : matrix_of(other, p.out_width, p.x_width).from(job.column, 0);
    const int steps = job.range.group < p.groups ? ceil_div<uint32_t>(p.x_width, kTile) : 0;
    multiply<T, kAsStored, kRight>({rows_of(x, p.x_width)}, {weights}, rows_of(out, p.out_width).from(0, job.column),
                                   steps, aligned);
  }
}

}  // namespace

void multiply_sm80(const Params& params, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    const auto kernel = params.kind == Kind::kProduct             ? grouped_matmul_sm80<T, Kind::kProduct>
                        : params.kind == Kind::kTransposedProduct ? grouped_matmul_sm80<T, Kind::kTransposedProduct>
                                                                  : grouped_matmul_sm80<T, Kind::kWeightsGradient>;
    const int64_t blocks = fill_queue(params, {kTiles<T> * kTile, kTiles<T> * kTile}, device);
    launch(kernel, {blocks, kThreads, kStages * sizeof(Stage<T>)}, device, params);
  });
}

}  // namespace jax_ssm::grouped_matmul
