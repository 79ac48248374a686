// Numbers the tiles of a call's result, in an order that lets the blocks share their operands through L2.
#pragma once

#include "grouped_matmul/params.h"

namespace jax_ssm::grouped_matmul {

constexpr int kRowMultiple = 16;  // the tensor cores take a product's rows in these steps

// One tile of `out`.
struct Job {
  RowRange range;
  int row;  // for the weights' gradient: where the tile starts within its group's matrix
  int column;

  __device__ __forceinline__ bool exists() const { return column >= 0; }
};

__device__ __forceinline__ RowRange* ranges_of(Queue* queue) { return reinterpret_cast<RowRange*>(queue + 1); }

__host__ __device__ inline int64_t jobs_per_range(const Params& p, TileShape tile) {
  const int64_t columns = ceil_div<uint32_t>(p.out_width, tile.columns);
  return p.kind == Kind::kWeightsGradient ? columns * ceil_div<uint32_t>(p.x_width, tile.rows) : columns;
}

// The row and the column of cell `index` in a grid. The cells go along each row of a band of columns in turn.
__device__ __forceinline__ int2 in_bands(uint32_t index, uint32_t rows, uint32_t columns) {
  constexpr uint32_t kBand = 16;
  const uint32_t left = index / rows / kBand * kBand, width = min(kBand, columns - left), rest = index - left * rows;
  return {static_cast<int>(rest / width), static_cast<int>(left + rest % width)};
}

// `ranges` is that of the queue.
__device__ __forceinline__ Job find_job(const Params& p, TileShape tile, uint32_t ranges, uint32_t index) {
  const uint32_t columns = ceil_div<uint32_t>(p.out_width, tile.columns), per_range = jobs_per_range(p, tile);
  if (index >= ranges * per_range) return {.column = -1};
  const bool whole_groups = p.kind == Kind::kWeightsGradient;
  const int2 cell =
      in_bands(whole_groups ? index % per_range : index, whole_groups ? per_range / columns : ranges, columns);
  return {.range = ranges_of(p.queue)[whole_groups ? index / per_range : cell.x],
          .row = whole_groups ? cell.x * tile.rows : 0,
          .column = cell.y * tile.columns};
}

}  // namespace jax_ssm::grouped_matmul
