// A row's tokens: which of them each query sees, and where in the cache each one lives.
#pragma once

#include <climits>

#include "attention/params.h"

namespace jax_ssm::attention {

// Token indices from `low` up to, and not including, `high`.
struct Range {
  int low = 0, high = 0;

  __device__ __forceinline__ int size() const { return max(high - low, 0); }
  __device__ __forceinline__ bool has(int index) const { return index >= low && index < high; }
  __device__ __forceinline__ Range operator&(Range other) const { return {max(low, other.low), min(high, other.high)}; }
};

// A cell is named by an int. From 0 up, it counts all the cells of the cache. kNoCell means that there is none, and
// kFresh - i means new token i in `cache.fresh`.
constexpr int kNoCell = -1, kFresh = -2;

// Where a row's new tokens are among all those of the call. It includes padding, whose output the kernels also write.
struct Span {
  int first, size;

  __device__ __forceinline__ Span(const Params& p, int row) : first(row * uint32_t(p.tokens)), size(p.tokens) {
    if (!p.packing.offsets) return;
    first = offset(p, row), size = offset(p, row + 1) - first;
    if (size < p.packing.fewest_tokens || size > p.tokens) size = 0;
  }

  __device__ __forceinline__ static int offset(const Params& p, int row) {
    return min(max(p.packing.offsets[row], 0), p.packing.tokens);
  }

  __device__ __forceinline__ int queries(const Params& p) const { return size * p.heads_per_group; }
};

// The only row that can hold one of the call's new tokens.
__device__ __forceinline__ int row_of_token(const Params& p, uint32_t token) {
  if (!p.packing.offsets) return min(int(token / p.tokens), p.rows - 1);
  int row = 0;
  for (int step = 1 << (31 - __clz(p.rows)); step > 0; step /= 2) {
    if (step < p.rows - row && p.packing.offsets[row + step] <= int(token)) row += step;
  }
  return row;
}

struct Row : Span {
  int id, past, count;  // `count` of its new tokens are real

  __device__ __forceinline__ Row(const Params& p, int id)
      : Span(p, id),
        id(id),
        past(min(max(p.past[id], 0), p.most_past)),
        count(p.lengths ? min(max(p.lengths[id], 0), p.tokens) : size) {}

  // The indices that a real new token would see if the cache had no ends.
  __device__ __forceinline__ Range reach(const Params& p, int token) const {
    const int high = p.appends() ? past + token + 1 : past;
    return {p.appends() || p.cache.ring ? high - p.window : 0, high};
  }

  // The indices that any of the new tokens `from` to `last` sees.
  __device__ __forceinline__ Range seen(const Params& p, int from, int last) const {
    last = min(last, count - 1);
    if (last < from) return {};
    const int low = reach(p, from).low, high = reach(p, last).high;
    return {max(low, 0), p.cache.ring ? high : min(high, p.cache.capacity)};
  }

  // Whether a new token does not fit in the cache.
  __device__ __forceinline__ bool overruns(const Params& p, int token) const {
    return p.appends() && !p.cache.ring && past + token >= p.cache.capacity;
  }

  __device__ __forceinline__ bool attends(const Params& p, int token, int head) const {
    return token < count && (!p.head_mask || p.head_mask.flag(0, 0, id, head));
  }

  // The cell from which this row reads an index that it sees; kNoCell if its page is outside the pool.
  __device__ __forceinline__ int locate(const Params& p, int index) const {
    if (p.cache.fresh[kKey] && index >= past) return kFresh - (first + (index - past));
    const int cell = own_cell(p, index);
    if (!p.beams || index >= past) return place(p, id, cell);
    const int beam = p.beams[int64_t{id} * p.cache.capacity + cell];
    return place(p, id - id % p.beam_width + min(max(beam, 0), p.beam_width - 1), cell);
  }

  // The cell that a new token is stored in, if any.
  __device__ __forceinline__ int destination(const Params& p, int token) const {
    const bool replaced = p.cache.ring && token < count - p.cache.capacity;
    return replaced || overruns(p, token) ? kNoCell : place(p, id, own_cell(p, past + token));
  }

  // The cell of an index, counted within its row.
  __device__ __forceinline__ static int own_cell(const Params& p, int index) {
    return p.cache.ring ? index - index / p.cache.by_capacity * p.cache.capacity : index;
  }

  // Where one of a row's cells is among all the cells of the cache, or kNoCell if its page is outside the pool.
  __device__ __forceinline__ static int place(const Params& p, int row, int cell) {
    const Cache& cache = p.cache;
    if (!cache.table) return row * cache.capacity + cell;
    const int entry = cell / cache.by_page_size,
              page = cache.table[flat(row, cache.capacity / cache.by_page_size, entry)];
    return page >= 0 && page < cache.pages ? (page - entry) * cache.page_size + cell : kNoCell;
  }
};

// The first element of a cell's group, in `cache.cells` or, if it is fresh, in `cache.fresh`.
__device__ __forceinline__ int64_t cell_offset(const Params& p, int cell, int group) {
  const uint32_t place = cell <= kFresh ? kFresh - cell : cell;
  return uint64_t{place} * static_cast<uint32_t>(p.cache.groups * p.head_size) + group * p.head_size;
}

__device__ __forceinline__ char* cell_array(const Params& p, int name, int cell) {
  return cell <= kFresh ? p.cache.fresh[name] : p.cache.cells[name];
}

// The cache's group that a block's group of queries reads.
__device__ __forceinline__ int cache_group(const Params& p, int group) { return p.own_group ? *p.own_group : group; }

}  // namespace jax_ssm::attention
