// Divides the keys of all rows evenly among teams of blocks, by their true lengths, as Stream-K divides a matrix
// product (Osama and others, 2023). A row costs a unit for each tile of its keys, and a few more for starting and
// ending it.
#pragma once

#include "attention/rows.cuh"
#include "common/math.cuh"

namespace jax_ssm::attention {

// The keys of one row that a team takes.
struct Share {
  Range keys;
  int slot;  // in `Partials`, or -1 if that is the whole row
};

template <int kKeys>
class Schedule {
 public:
  // Finds the team's first row. The whole warp must call it.
  __device__ __forceinline__ Schedule(const Params& p, int team) : team_(team), row_(team), last_row_(team) {
    if (p.rows == 1) row_ = last_row_ = 0;
    if (p.rows == 1 || p.partials.teams == 0) return;
    const int lane = threadIdx.x % 32;
    const auto units_of = [&](int id) { return id < p.rows ? units(Row(p, id).seen(p, 0, p.tokens)) : 0; };
    int total = 0;
#pragma unroll 2
    for (int id = lane; id < p.rows; id += 32) total += units_of(id);
    quota_ = (__reduce_add_sync(~0u, total) + p.partials.teams - 1) / p.by_teams;

    start_ = team * quota_, row_ = 0, last_row_ = p.rows - 1;
    for (int skipped = 32; skipped == 32 && row_ < p.rows; row_ += skipped) {
      const int own = units_of(row_ + lane);
      const bool before = warp_prefix_sum(own) <= start_;
      skipped = __popc(__ballot_sync(~0u, before));
      start_ -= __reduce_add_sync(~0u, before ? own : 0);
    }
  }

  __device__ __forceinline__ bool done() const { return row_ > last_row_ || start_ <= -quota_; }
  __device__ __forceinline__ int row() const { return row_; }

  // The team's share of `row()`, after which it moves to the next row.
  __device__ __forceinline__ Share take(const Params& p, const Row& row) {
    const Range seen = row.seen(p, 0, p.tokens);
    const int tiles = ceil_div(uint32_t(seen.size()), kKeys);
    const auto index = [&](int unit) { return unit < tiles ? seen.low + unit * kKeys : seen.high; };
    if (p.rows == 1 && p.partials.teams) {  // all teams share a lone row, even those that get no keys
      const int quota = (tiles + p.partials.teams - 1) / p.by_teams;
      ++row_;
      return {{index(team_ * quota), index((team_ + 1) * quota)}, 2 * team_ + (team_ == 0)};
    }
    const int all = units(seen), first = max(start_, 0), last = min(start_ + quota_, all);
    if (first == 0 && last < all) begun_ = {row_, 1 + ceil_div(all - last, quota_)};
    start_ -= all, ++row_;
    return {{index(first), index(last)}, first == 0 && last == all ? -1 : 2 * team_ + (first == 0)};
  }

  // For `Partials::rows`, once done.
  __device__ __forceinline__ int2 begun() const { return begun_; }

 private:
  __device__ __forceinline__ static int units(Range keys) { return ceil_div(uint32_t(keys.size()), kKeys) + kRowCost; }

  int team_, row_, last_row_;
  int quota_ = INT_MAX / 2;
  int start_ = 0;  // of the team's units, counted from the first of `row_`
  int2 begun_ = {0, 0};
};

}  // namespace jax_ssm::attention
