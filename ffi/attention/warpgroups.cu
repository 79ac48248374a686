// Prefill on Hopper, after Shah and others, "FlashAttention-3". A block stays on its multiprocessor for many jobs of
// 128 queries. One warpgroup fetches. Two take 64 queries each, and do a tile's softmax behind the last tile's
// products.
#include <algorithm>

#include "attention/softmax.cuh"
#include "common/chain_flags.h"
#include "common/launch.cuh"
#include "common/mma/mma.cuh"
#include "common/ptx/mbarrier.cuh"

namespace jax_ssm::attention {
namespace {

using Mma = Wgmma;

constexpr int kConsumers = 2, kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kRows = 2 * kTile;  // of a panel: queries, keys or values
constexpr int kHeight = kRows / kTile;
constexpr int kSlots = 7;

// What is copied for a key and a value past the last, or in a page outside the pool: NaN in both 16-bit types, and
// zeros.
struct alignas(16) Fillers {
  uint64_t words[2][32] = {};

  constexpr Fillers() {
    for (uint64_t& word : words[kKey]) word = ~uint64_t{0};
  }
};
__device__ const Fillers kFillers;

// A product takes two neighbouring tiles at once. So keys are stored by features, and the others by rows.
template <typename T, int kWidth>
union Slot {
  Tile<T> by_features[kWidth][kHeight], by_rows[kHeight][kWidth];
};

// The number of the block's next job, for all its warps.
struct Notice {
  ptx::MBarrier posted, read;
  uint32_t job;
};

// Panels pass through the slots in turn. A job's are its queries, and then keys and values for each of its tiles.
template <typename T, int kWidth>
struct Ring {
  Slot<T, kWidth> slots[kSlots];
  ptx::MBarrier filled[kSlots], freed[kSlots];
  Notice notice;
};

struct Job {
  Row row;
  int group, first_query;
  Range keys;

  __device__ __forceinline__ int tiles() const { return ceil_div(uint32_t(keys.size()), kRows); }
};

__host__ __device__ int count_jobs(const Params& p) { return p.rows * p.groups * ceil_div(p.queries(), kRows); }

// A row's jobs come longest first, and a block takes the next one that is free. Which block it is changes no result.
template <bool kPosts, typename F>
__device__ __forceinline__ void for_each_job(const Params& p, Notice& notice, F f) {
  const int query_tiles = ceil_div(p.queries(), kRows);
#pragma unroll 1
  for (uint32_t round = 0;; ++round) {
    if (kPosts && threadIdx.x == 0) {
      const uint32_t next = round ? gridDim.x + atomicAdd(p.jobs_taken, 1) : blockIdx.x;
      if (round) notice.read.wait(round - 1);
      notice.job = next;
      notice.posted.arrive();
    }
    __syncwarp();
    notice.posted.wait(round);
    const uint32_t job = __shfl_sync(~0u, notice.job, 0);  // so the compiler knows that lanes agree
    notice.read.arrive();
    if (job >= count_jobs(p)) return;
    const Row row(p, job / p.groups / query_tiles);
    const int first = (query_tiles - 1 - job / p.groups % query_tiles) * kRows;
    f(Job{row, static_cast<int>(job % p.groups), first,
          row.seen(p, first / p.heads_per_group, (first + kRows - 1) / p.heads_per_group)});
  }
}

// The copies set the kernel's pace unless they take few instructions. So eight lanes share eight rows, which lie kApart
// apart and so have one swizzle. Each lane finds where one of them is.
template <typename T, int kWidth>
__device__ __forceinline__ void produce(const Params& p, Ring<T, kWidth>& ring) {
  constexpr int kLanes = kTile / kFeatures, kApart = kRows / kLanes;
  const int first = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int feature = lane * kFeatures, own = first + lane * kApart;
  uint32_t panel = 0;

  const auto fill = [&](int name, const T* own_row) {
    const int slot = panel % kSlots;
    if (panel >= kSlots) ring.freed[slot].wait(panel / kSlots - 1);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const auto* row = reinterpret_cast<const T*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(own_row), i, kLanes));
      const int half = i * kApart / kTile, down = i * kApart % kTile * kTile;
#pragma unroll
      for (int n = 0; n < kWidth; ++n) {
        Tile<T>& tile = name == kKey ? ring.slots[slot].by_features[n][half] : ring.slots[slot].by_rows[half][n];
        ptx::copy_async(tile.at(first, feature) + down, row + feature + n * kTile, feature + n * kTile < p.head_size);
      }
    }
    ring.filled[slot].arrive_after_copies();
    ++panel;
  };

  for_each_job<true>(p, ring.notice, [&](const Job& job) {
    if (job.tiles() == 0) return;
    const Query query(p, job.group, min(job.first_query + own, job.row.count * p.heads_per_group - 1));
    const T* queries = static_cast<const T*>(p.inputs[kQuery].data);
    fill(kQuery, queries + int64_t{(job.row.id * p.tokens + query.token) * p.heads() + query.head} * p.head_size);
    const int group = cache_group(p, job.group);
#pragma unroll 1
    for (int left = job.keys.size(); left > 0; left -= kRows) {
      const int cell = own < left ? job.row.locate(p, job.keys.high - left + own) : kNoCell;
#pragma unroll
      for (int name = kKey; name <= kValue; ++name) {
        const T* cells = reinterpret_cast<const T*>(cell_array(p, name, cell));
        const T* filler = reinterpret_cast<const T*>(kFillers.words[name]);
        fill(name, cell == kNoCell ? filler : cells + cell_offset(p, cell, group));
      }
    }
  });
  ptx::commit_copies();
  ptx::wait_copies<0>();
}

template <int kWarpTiles>
__device__ __forceinline__ auto& blocks(WarpTile<float> (&warp_tiles)[kWarpTiles]) {
  return reinterpret_cast<Fragment<float>(&)[4 * kWarpTiles]>(warp_tiles);
}

// Neighbouring lanes swap pairs, so that each stores 8 bytes and a query's four lanes fill a sector.
template <typename T, int kBlocks>
__device__ __forceinline__ void write(const Params& p, const Job& job, int warp_query, const Softmax& softmax,
                                      const Fragment<float> (&sums)[kBlocks]) {
  const bool odd = lane_id() % 2;
  const int feature = fragment_column(odd) - 2 * odd;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Query query(p, job.group, warp_query + fragment_row(i));
    const float total = final_total(p, job.row, query.token, query.head, softmax.total[i]);
    const float factor = output_factor(p, query.head, 0, softmax.top[i], total);
    const int64_t head = (int64_t{job.row.id} * p.tokens + query.token) * p.heads() + query.head;
#pragma unroll
    for (int k = 0; k < kBlocks; ++k) {
      const auto pair = [&](int j) {
        return total == 0.f ? 0 : pack<T>({factor * sums[k].pairs[j][i].x, factor * sums[k].pairs[j][i].y});
      };
      const uint32_t left = pair(0), right = pair(1), theirs = __shfl_xor_sync(~0u, odd ? left : right, 1);
      if (query.token < p.tokens && 16 * k + feature < p.head_size) {
        T* target = static_cast<T*>(p.out) + head * p.head_size + 16 * k + feature;
        *reinterpret_cast<uint2*>(target) = odd ? uint2{theirs, right} : uint2{left, theirs};
      }
    }
  }
}

template <typename T, int kWidth>
__device__ __forceinline__ void consume(const Params& p, Ring<T, kWidth>& ring, int consumer) {
  const auto await = [&](uint32_t panel) { ring.filled[panel % kSlots].wait(panel / kSlots); };
  const auto acquire = [&](uint32_t panel) -> auto& {
    await(panel);
    Mma::publish();
    return ring.slots[panel % kSlots];
  };
  const auto release = [&](uint32_t panel) { ring.freed[panel % kSlots].arrive(); };
  constexpr bool kShrinksLate = kWidth == 2;  // behind the next scores, if those take long enough to hide it
  const bool plain = p.softcap == 0.f && !p.slopes && p.scale > 0.f;
  uint32_t panel = 0;

  for_each_job<false>(p, ring.notice, [&](const Job& job) {
    const int warp_query = job.first_query + consumer * kTile + warp_tile_row(), tiles = job.tiles();
    Softmax softmax(p, job.row, job.group, warp_query, job.keys);
    WarpTile<float> sums[kWidth] = {};
    if (tiles > 0) {
      WarpTile<T> queries[kWidth], weights[kHeight];
      WarpTile<float> scores[kHeight];
      const auto start_scores = [&](const Slot<T, kWidth>& keys) {
#pragma unroll
        for (int n = 0; n < kWidth; ++n) Mma::multiply<kAsStored>(scores, queries[n], keys.by_features[n], n);
        Mma::commit();
      };
      const auto start_sums = [&](const Slot<T, kWidth>& values) {
        Mma::begin(sums, weights);
#pragma unroll
        for (int n = 0; n < kHeight; ++n) {
          if constexpr (kWidth == 1) {
            Mma::multiply<kTransposed>(sums[0], weights[n], values.by_rows[n][0], true);
          } else {
            Mma::multiply<kTransposed>(sums, weights[n], values.by_rows[n], true);
          }
        }
        Mma::commit();
      };
      const Range open = softmax.seen_by_all();
      const auto weigh = [&](int tile) {
        if (!plain) softmax.shape<false>(p, blocks(scores), tile * kRows);
        if (tile * kRows < open.low || tile * kRows > open.high - kRows) softmax.limit(blocks(scores), tile * kRows);
        return softmax.weigh(blocks(scores), plain ? kLog2E * p.scale : 1.f);
      };
      float2 shrink = {1.f, 1.f};
      const auto shrink_sums = [&] {
        if (__any_sync(~0u, shrink.x != 1.f || shrink.y != 1.f)) scale_rows(blocks(sums), shrink);
      };
      const auto round_weights = [&] {
#pragma unroll
        for (int n = 0; n < kHeight; ++n) weights[n] = round_to<T>(scores[n]);
      };

      const auto& all_queries = acquire(panel);
#pragma unroll
      for (int n = 0; n < kWidth; ++n)
        queries[n] = load_warp_tile<kAsStored>(all_queries.by_rows[consumer][n], warp_tile_row());
      const auto& first_keys = acquire(panel + 1);
      Mma::begin(queries);
      start_scores(first_keys);
      Mma::wait(scores);
      release(panel);
      release(panel + 1);
      weigh(0);
      round_weights();

      // `panel` is the last tile's values, which are summed while this tile's scores become weights.
      panel += 2;
      await(panel);
#pragma unroll 1
      for (int tile = 1; tile < tiles; ++tile, panel += 2) {
        const auto& keys = acquire(panel + 1);
        Mma::begin(weights);
        start_scores(keys);
        if (kShrinksLate) shrink_sums();
        start_sums(ring.slots[panel % kSlots]);
        Mma::wait<1>(scores);
        release(panel + 1);
        shrink = weigh(tile);
        // ptxas moves a wait for products up to the last branch. This loop keeps it below the softmax.
        for_each_score(blocks(scores), [](float& weight, int, int) { ptx::pin(weight); });
        await(panel + 2);
        Mma::wait(sums, weights);
        release(panel);
        if (!kShrinksLate) shrink_sums();
        round_weights();
      }
      if (kShrinksLate) shrink_sums();
      start_sums(acquire(panel));
      Mma::wait(sums);
      release(panel++);
    }
    softmax.close();
    write<T>(p, job, warp_query, softmax, blocks(sums));
  });
}

// Heads have up to `kWidth` tiles of features.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ Params p) {
  if constexpr (Mma::kAvailable && kWidth > 0) {
    auto& ring = *reinterpret_cast<Ring<T, kWidth>*>(shared_memory());
    if (threadIdx.x < kSlots) {
      ring.filled[threadIdx.x].init(kWarpgroup);
      ring.freed[threadIdx.x].init(kConsumers * kWarpgroup);
    }
    if (threadIdx.x == 0) ring.notice.posted.init(1), ring.notice.read.init(kThreads);
    __syncthreads();
    if (const int role = warpgroup_id(); role == 0) {
      Mma::keep_registers<40>();
      produce(p, ring);
    } else {
      Mma::take_registers<232>();
      consume(p, ring, role - 1);
    }
  }
}

template <typename T, int kWidth>
void start(const Params& p, const Device& device) {
  clear(ChainFlags{p.jobs_taken, 1}, device);
  launch(prefill<T, kWidth>, {std::min(count_jobs(p), device.multiprocessors), kThreads, sizeof(Ring<T, kWidth>)},
         device, p);
}

}  // namespace

Attender warpgroup_kernel(const Params& p) {
  const bool brain = p.cache.dtype == DType::kBfloat16;
  if (p.head_size <= kTile) return {brain ? start<bfloat16, 1> : start<float16, 1>, {kRows, kRows}};
  return {brain ? start<bfloat16, 2> : start<float16, 2>, {kRows, kRows}};
}

}  // namespace jax_ssm::attention
