// Split-KV scheduling. A split is a set of blocks, one for each group and tile of queries, that take the same keys.
//
// The rows are laid end to end, by their true lengths, and each split takes an equal stretch, as Stream-K divides a
// matrix product (Osama and others, 2023). Work is counted in units: one for each tile of a row's keys, and kRowCost
// for starting and ending the row. With no splits, each row has blocks of its own.
#pragma once

#include "attention/rows.cuh"
#include "common/math.cuh"

namespace jax_ssm::attention {

// The keys of one row that a split takes.
struct KeyRange {
  Range keys;
  int slot;  // where its partial result goes in `Partials`, or -1 if it has the whole row
};

struct QueryTile {
  int row;     // or the split, if there are splits; past the last if there is no such tile
  int number;  // within the row
};

// Finds a tile by its place among all the rows' tiles of `size` queries. Within a row the last tile comes first, since
// it sees most keys. The whole warp must call it.
__device__ __forceinline__ QueryTile find_query_tile(const Params& p, uint32_t place, int size) {
  const int* ends = p.packing.tile_ends;
  if (!ends) {
    const uint32_t tiles = ceil_div(p.queries(), size);
    return {int(place / tiles), int(tiles - 1 - place % tiles)};
  }
  int row = 0;  // counts the rows that end before the tile, five bits at a time
#pragma unroll 1
  for (int bit = (31 - __clz(p.rows)) / 5 * 5; bit >= 0; bit -= 5) {
    const int64_t last = row + (int64_t{threadIdx.x % 32 + 1} << bit) - 1;
    row += __popc(__ballot_sync(~0u, last < p.rows && uint32_t(ends[last]) <= place)) << bit;
  }
  return {row, row < p.rows ? int(ends[row] - 1 - place) : 0};
}

template <int kKeys>
class Scheduler {
 public:
  // Finds the split's first row. The whole warp must call it.
  __device__ __forceinline__ Scheduler(const Params& p, int split) : split_(split), row_(split), last_row_(split) {
    if (p.rows == 1) row_ = last_row_ = 0;
    if (p.rows == 1 || p.partials.splits == 0) return;
    const int lane = threadIdx.x % 32;
    const auto units_of = [&](int id) { return id < p.rows ? units(p, Row(p, id)) : 0; };
    int total = 0;
#pragma unroll 2
    for (int id = lane; id < p.rows; id += 32) total += units_of(id);
    quota_ = (__reduce_add_sync(~0u, total) + p.partials.splits - 1) / p.by_splits;

    start_ = split * quota_, row_ = 0, last_row_ = p.rows - 1;
    for (int skipped = 32; skipped == 32 && row_ < p.rows; row_ += skipped) {
      const int own = units_of(row_ + lane);
      const bool before = warp_prefix_sum(own) <= start_;
      skipped = __popc(__ballot_sync(~0u, before));
      start_ -= __reduce_add_sync(~0u, before ? own : 0);
    }
  }

  __device__ __forceinline__ bool done() const { return row_ > last_row_ || start_ <= -quota_; }
  __device__ __forceinline__ int row() const { return row_; }

  // Returns the split's keys in `row()`, and moves to the next row.
  __device__ __forceinline__ KeyRange take(const Params& p, const Row& row) {
    const Range seen = row.seen(p, 0, p.tokens);
    const int tiles = ceil_div(uint32_t(seen.size()), kKeys);
    const auto index = [&](int unit) { return unit < tiles ? seen.low + unit * kKeys : seen.high; };
    if (p.rows == 1 && p.partials.splits) {  // every split writes a part of a single row, even with no keys
      const int quota = (tiles + p.partials.splits - 1) / p.by_splits;
      ++row_;
      return {{index(split_ * quota), index((split_ + 1) * quota)}, 2 * split_ + (split_ == 0)};
    }
    const int all = units(p, row), first = max(start_, 0), last = min(start_ + quota_, all);
    if (first == 0 && last < all) begun_ = {row_, 1 + ceil_div(all - last, quota_)};
    start_ -= all, ++row_;
    return {{index(first), index(last)}, first == 0 && last == all ? -1 : 2 * split_ + (first == 0)};
  }

  // Once done, the split's entry in `Partials::rows`.
  __device__ __forceinline__ int2 begun() const { return begun_; }

 private:
  __device__ __forceinline__ static int units(const Params& p, const Row& row) {
    return ceil_div(uint32_t(row.seen(p, 0, p.tokens).size()), kKeys) + (row.size ? kRowCost : 0);
  }

  int split_, row_, last_row_;
  int quota_ = INT_MAX / 2;  // the units of each split
  int start_ = 0;            // the split's first unit, counted from the first unit of `row_`
  int2 begun_ = {0, 0};
};

}  // namespace jax_ssm::attention
