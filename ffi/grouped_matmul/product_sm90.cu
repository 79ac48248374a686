// The product, and the gradient of its rows, on Hopper. persistent_sm90.cuh has the grid and the warps.
//
// The kernel computes the transpose of a tile, with the weights as wgmma's left operand. The rows then lie on the axis
// whose length each instruction can choose. So a tile is as tall as its group needs, from 16 rows to 208, and a group
// of a few rows costs only the reading of its weights.
//
// Shared memory: three stages of 64 x 256 weights and 208 x 64 inputs, and 208 x 64 results for each consumer: 226 KiB.
#include "grouped_matmul/persistent_sm90.cuh"

namespace jax_ssm::grouped_matmul {
namespace {

// `kWeights` is how the stored weights give the left operand, which is columns by depth.
template <typename T, Layout kWeights>
struct Product {
  static constexpr int kSlices = 2;  // of 64 columns, for each consumer
  static constexpr int kRows = 208, kStages = 3;
  static constexpr int kPending = 0;  // with so few stages, each must go back to the producer at once
  static constexpr TileShape kShape = {kRows, kConsumers * kSlices * kTile};

  struct Stage {
    Panel<T, kTile, kSlices> weights[kConsumers];
    Panel<T, kRows, 1> x;
  };
  using Staging = Panel<T, kRows, 1>;

  TensorMap weights, tall_x, short_x;  // boxes of 64, 64 and 16 rows
  RaggedTarget<kRows> out;
  Params p;

  __device__ __forceinline__ int steps(const Job& job) const {
    return job.range.group < p.groups ? ceil_div<uint32_t>(p.x_width, kTile) : 0;
  }

  template <typename Commit>
  __device__ __forceinline__ void load(const Job& job, int step, Stage& stage, Commit commit) const {
    const auto [group, first, count] = job.range;
    const int slices = min(ceil_div<uint32_t>(p.out_width - job.column, kTile), uint32_t{kConsumers * kSlices});
    const int depth = step * kTile, height = ceil_div<uint32_t>(count, kRowMultiple) * kRowMultiple;
    ptx::MBarrier& barrier = commit((slices * kTile + height) * kTile * sizeof(T));
#pragma unroll 1
    for (int s = 0; s < slices; ++s) {
      const int column = job.column + s * kTile;
      ptx::copy_box(&stage.weights[0].tile(0) + s, weights,
                    {kWeights == kTransposed ? column : depth, kWeights == kTransposed ? depth : column, group},
                    barrier);
    }
    // Rows past the group's last reach only sums that are not stored.
#pragma unroll 1
    for (int row = 0; row < height;) {
      const bool is_tall = row + kTile <= height;
      ptx::copy_box(&stage.x.tile(0, row), is_tall ? tall_x : short_x, {depth, first + row, 0}, barrier);
      row += is_tall ? kTile : kRowMultiple;
    }
  }

  // Finds the lowest tile that holds the job's rows.
  template <int kHeight = kRows>
  __device__ __forceinline__ void consume(const Job& job, Consumer<Product>& consumer) const {
    if constexpr (kHeight > kRowMultiple) {
      if (job.range.count <= kHeight - kRowMultiple) return consume<kHeight - kRowMultiple>(job, consumer);
    }
    const int column = job.column + consumer.index * kSlices * kTile, count = steps(job);
    if (column >= p.out_width) return consumer.skip(count);

    Fragment<float> sums[kSlices][kHeight / 16] = {};
    consumer.accumulate(sums, count, [&](const Stage& stage) {
#pragma unroll
      for (int k = 0; k < kTile; k += 16) {
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          const auto& own = stage.weights[consumer.index];
          const uint64_t left =
              kWeights == kTransposed ? own.descriptor(k, s * kTile) : own.descriptor(0, s * kTile + k);
          ptx::wgmma<T, kAsStored, kWeights>(registers_of(sums[s]), left, stage.x.descriptor(0, k), true);
        }
      }
    });

#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      consumer.store_through(
          [&](Staging& staging) {
#pragma unroll
            for (int i = 0; i < kHeight / 16; ++i) {
              store_fragment<kTransposed>(round_to<T>(sums[s][i]), staging.tile(0, 16 * i), warp_tile_row(), 0);
            }
          },
          [&](const Staging& staging) { out.store(&staging, job.range.first, job.range.count, column + s * kTile); });
    }
  }
};

template <typename T, Layout kWeights>
__global__ void __launch_bounds__(kPersistentThreads, 1)
    grouped_matmul_product_sm90(const __grid_constant__ Product<T, kWeights> work) {
  if constexpr (Wgmma::kAvailable && sizeof(T) == 2) run_block(work);
}

template <typename T, Layout kWeights>
void start_product(const Params& p, const Device& device) {
  using Work = Product<T, kWeights>;
  const int width = kWeights == kTransposed ? p.out_width : p.x_width,
            rows = kWeights == kTransposed ? p.x_width : p.out_width;
  const Work work = {.weights = map_matrices(p.other, p.groups, rows, width, kTile, device),
                     .tall_x = map_matrices(p.x, 1, p.rows, p.x_width, kTile, device),
                     .short_x = map_matrices(p.x, 1, p.rows, p.x_width, kRowMultiple, device),
                     .out = RaggedTarget<Work::kRows>::of(p.out, p.rows, p.out_width, device),
                     .p = p};
  start(grouped_matmul_product_sm90<T, kWeights>, work, device);
}

}  // namespace

void product_sm90(const Params& params, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      (params.kind == Kind::kProduct ? start_product<T, kTransposed> : start_product<T, kAsStored>)(params, device);
    }
  });
}

}  // namespace jax_ssm::grouped_matmul
