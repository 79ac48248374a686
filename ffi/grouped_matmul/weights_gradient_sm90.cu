// The weights' gradient on Hopper. persistent_sm90.cuh has the grid and the warps.
//
// A job sums a 128 x 256 tile over all its group's rows, 32 at a time. TMA pads the last of them with zeros.
//
// Shared memory: six stages of 32 rows of x and d_y, and 64 x 256 results for each consumer: 208 KiB.
#include "grouped_matmul/persistent_sm90.cuh"

namespace jax_ssm::grouped_matmul {
namespace {

template <typename T>
struct WeightsGradient {
  static constexpr int kSlices = 4;  // of 64 columns
  static constexpr int kDepth = 32, kStages = 6, kPending = 1;
  static constexpr TileShape kShape = {kConsumers * kTile, kSlices * kTile};

  struct Stage {
    Panel<T, kDepth, 1> x[kConsumers];
    Panel<T, kDepth, kSlices> d_y;
  };
  using Staging = Panel<T, kTile, kSlices>;

  RaggedSource<kDepth> x, d_y;
  TensorMap out;
  Params p;

  __device__ __forceinline__ int steps(const Job& job) const { return ceil_div<uint32_t>(job.range.count, kDepth); }

  template <typename Commit>
  __device__ __forceinline__ void load(const Job& job, int step, Stage& stage, Commit commit) const {
    const int first = job.range.first + step * kDepth, count = min(job.range.count - step * kDepth, kDepth);
    ptx::MBarrier& barrier = commit(sizeof(Stage));
#pragma unroll
    for (int c = 0; c < kConsumers; ++c) x.load(&stage.x[c], first, count, job.row + c * kTile, barrier);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) d_y.load(&stage.d_y.tile(s), first, count, job.column + s * kTile, barrier);
  }

  // Finds the fewest slices that hold the job's columns.
  template <int kUsed = kSlices>
  __device__ __forceinline__ void consume(const Job& job, Consumer<WeightsGradient>& consumer) const {
    if constexpr (kUsed > 1) {
      if (p.out_width - job.column <= (kUsed - 1) * kTile) return consume<kUsed - 1>(job, consumer);
    }
    const int row = job.row + consumer.index * kTile, count = steps(job);
    if (row >= p.x_width) return consumer.skip(count);

    Fragment<float> sums[4 * kUsed] = {};
    consumer.accumulate(sums, count, [&](const Stage& stage) {
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) {
        ptx::wgmma<T, kTransposed, kTransposed>(registers_of(sums), stage.x[consumer.index].descriptor(k, 0),
                                                stage.d_y.descriptor(k, 0), true);
      }
    });

    consumer.store_through(
        [&](Staging& staging) {
#pragma unroll
          for (int i = 0; i < 4 * kUsed; ++i) {
            store_fragment<kAsStored>(round_to<T>(sums[i]), staging.tile(i / 4), warp_tile_row(), i % 4 * 16);
          }
        },
        [&](Staging& staging) {
#pragma unroll
          for (int s = 0; s < kUsed; ++s)
            ptx::store_box(&staging.tile(s), out, {job.column + s * kTile, row, job.range.group});
        });
  }
};

template <typename T>
__global__ void __launch_bounds__(kPersistentThreads, 1)
    grouped_matmul_weights_gradient_sm90(const __grid_constant__ WeightsGradient<T> work) {
  if constexpr (Wgmma::kAvailable && sizeof(T) == 2) run_block(work);
}

}  // namespace

void weights_gradient_sm90(const Params& p, const Device& device) {
  dispatch(p.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      using Rows = RaggedSource<WeightsGradient<T>::kDepth>;
      start<WeightsGradient<T>>(
          grouped_matmul_weights_gradient_sm90<T>,
          {Rows::of(p.x, p.rows, p.x_width, device), Rows::of(p.other, p.rows, p.out_width, device),
           map_matrices(p.out, p.groups, p.x_width, p.out_width, kTile, device), p},
          device);
    }
  });
}

}  // namespace jax_ssm::grouped_matmul
