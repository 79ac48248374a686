// Prefill on Hopper with wgmma, after Shah and others, "FlashAttention-3".
//
// Grid: one persistent block for each multiprocessor. A block takes jobs from a counter until none is left. A job is
// 128 queries of one row and group, which go through their keys in tiles of 128.
//
// Warps: three warpgroups. The producer copies queries, keys and values to shared memory with cp.async. Each of the two
// consumers owns 64 queries and their accumulator, and computes one tile's softmax while the tensor cores multiply the
// previous tile's weights by its values.
//
// Shared memory: a pipeline of seven stages, each of which holds 128 queries, keys or values. That is 112 KiB for heads
// of up to 64 features, and 224 KiB for up to 128.
#include <algorithm>

#include "attention/softmax.cuh"
#include "common/chain_flags.h"
#include "common/launch.cuh"
#include "common/mma/mma.cuh"
#include "common/mma/pipeline.cuh"

namespace jax_ssm::attention {
namespace {

using Mma = Wgmma;

constexpr int kConsumers = 2, kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kRows = 2 * kTile;  // in a panel, which is a tile of queries, of keys or of values
constexpr int kHeight = kRows / kTile;
constexpr int kStages = 7;

// What the producer copies where there is no cell: past the last key, or in a page outside the pool. The key is NaN in
// both 16-bit types, so that a query that sees it gives NaN. The value is zero, so that it is harmless once masked.
struct alignas(16) Fillers {
  uint64_t words[2][32] = {};

  constexpr Fillers() {
    for (uint64_t& word : words[kKey]) word = ~uint64_t{0};
  }
};
__device__ const Fillers kFillers;

// One wgmma reads two neighbouring 64x64 tiles: two tiles of keys with the same features, or all the features of one
// tile of values. So keys are stored in the first order, and values and queries in the second.
template <typename T, int kWidth>
union Stage {
  Tile<T> by_features[kWidth][kHeight], by_rows[kHeight][kWidth];
};

// Through this, the producer tells all the block's threads the number of their next job.
struct JobQueue {
  Pipeline<1> pipeline;
  uint32_t job;
};

// Panels pass through the stages in this order: a job's queries, and then the keys and the values of each of its tiles.
template <typename T, int kWidth>
struct SharedStorage {
  Stage<T, kWidth> stages[kStages];
  Pipeline<kStages> pipeline;
  JobQueue jobs;
};

// Up to kRows queries of one row and group, and the keys that any of them sees.
struct Job {
  Row row;
  int group, first_query;
  Range keys;

  __device__ __forceinline__ int tiles() const { return ceil_div(uint32_t(keys.size()), kRows); }
};

__host__ __device__ int count_jobs(const Params& p) { return p.rows * p.groups * ceil_div(p.queries(), kRows); }

// Calls f(job) for each job that this block takes. Within a row, the jobs with most keys come first, which balances the
// load. No result depends on which block takes a job.
template <bool kProducer, typename F>
__device__ __forceinline__ void for_each_job(const Params& p, JobQueue& queue, F f) {
  const int query_tiles = ceil_div(p.queries(), kRows);
#pragma unroll 1
  for (uint32_t round = 0;; ++round) {
    const PipelineState state = queue.pipeline.at(round);
    if (kProducer && threadIdx.x == 0) {
      const uint32_t next = round ? gridDim.x + atomicAdd(p.job_counter, 1) : blockIdx.x;
      queue.pipeline.producer_acquire(state);
      queue.job = next;
      queue.pipeline.producer_commit(state);
    }
    __syncwarp();
    queue.pipeline.consumer_wait(state);
    const uint32_t job = __shfl_sync(~0u, queue.job, 0);  // tells the compiler that all lanes have one value
    queue.pipeline.consumer_release(state);
    if (job >= count_jobs(p)) return;
    const Row row(p, job / p.groups / query_tiles);
    const int first = (query_tiles - 1 - job / p.groups % query_tiles) * kRows;
    f(Job{row, static_cast<int>(job % p.groups), first,
          row.seen(p, first / p.heads_per_group, (first + kRows - 1) / p.heads_per_group)});
  }
}

// The producer limits the kernel's speed unless its addressing takes few instructions. So each group of eight lanes
// copies eight rows of a panel that are kApart rows apart, which gives them all the same swizzle. Each lane looks up
// the address of one of those rows, and passes it to the others by a shuffle.
template <typename T, int kWidth>
__device__ __forceinline__ void produce(const Params& p, SharedStorage<T, kWidth>& shared) {
  constexpr int kLanes = kTile / kFeatures, kApart = kRows / kLanes;
  const int first = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int feature = lane * kFeatures, own = first + lane * kApart;
  uint32_t panel = 0;

  const auto fill = [&](int name, const T* own_row) {
    const PipelineState state = shared.pipeline.at(panel);
    shared.pipeline.producer_acquire(state);
    Stage<T, kWidth>& stage = shared.stages[state.stage];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const auto* row = reinterpret_cast<const T*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(own_row), i, kLanes));
      const int half = i * kApart / kTile, down = i * kApart % kTile * kTile;
#pragma unroll
      for (int n = 0; n < kWidth; ++n) {
        Tile<T>& tile = name == kKey ? stage.by_features[n][half] : stage.by_rows[half][n];
        ptx::copy_async(tile.at(first, feature) + down, row + feature + n * kTile, feature + n * kTile < p.head_size);
      }
    }
    shared.pipeline.producer_commit_after_copies(state);
    ++panel;
  };

  for_each_job<true>(p, shared.jobs, [&](const Job& job) {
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
__device__ __forceinline__ auto& fragments(WarpTile<float> (&warp_tiles)[kWarpTiles]) {
  return reinterpret_cast<Fragment<float>(&)[4 * kWarpTiles]>(warp_tiles);
}

// Normalises the accumulator and writes it straight from registers. Neighbouring lanes first swap pairs of features, so
// that each lane stores 8 bytes and a query's four lanes fill a 32-byte sector.
template <typename T, int kFragments>
__device__ __forceinline__ void epilogue(const Params& p, const Job& job, int warp_query, const Softmax& softmax,
                                         const Fragment<float> (&accumulator)[kFragments]) {
  const bool odd = lane_id() % 2;
  const int feature = fragment_column(odd) - 2 * odd;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Query query(p, job.group, warp_query + fragment_row(i));
    const float total = final_total(p, job.row, query.token, query.head, softmax.total[i]);
    const float factor = output_factor(p, query.head, 0, softmax.max_logit[i], total);
    const int64_t head = (int64_t{job.row.id} * p.tokens + query.token) * p.heads() + query.head;
#pragma unroll
    for (int k = 0; k < kFragments; ++k) {
      const auto pair = [&](int j) {
        return total == 0.f ? 0
                            : pack<T>({factor * accumulator[k].pairs[j][i].x, factor * accumulator[k].pairs[j][i].y});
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
__device__ __forceinline__ void consume(const Params& p, SharedStorage<T, kWidth>& shared, int consumer) {
  const auto await = [&](uint32_t panel) { shared.pipeline.consumer_wait(shared.pipeline.at(panel)); };
  const auto acquire = [&](uint32_t panel) -> auto& {
    await(panel);
    Mma::publish();
    return shared.stages[panel % kStages];
  };
  const auto release = [&](uint32_t panel) { shared.pipeline.consumer_release(shared.pipeline.at(panel)); };
  // With wide heads the next tile's scores take long enough to hide the rescaling of the accumulator.
  constexpr bool kRescalesLate = kWidth == 2;
  // Without a cap or ALiBi, the scale is fused into the exponent.
  const bool fused = p.softcap == 0.f && !p.slopes && p.scale > 0.f;
  uint32_t panel = 0;

  for_each_job<false>(p, shared.jobs, [&](const Job& job) {
    const int warp_query = job.first_query + consumer * kTile + warp_tile_row(), tiles = job.tiles();
    Softmax softmax(p, job.row, job.group, warp_query, job.keys);
    WarpTile<float> accumulator[kWidth] = {};
    if (tiles > 0) {
      WarpTile<T> queries[kWidth], weights[kHeight];
      WarpTile<float> scores[kHeight];
      const auto start_scores = [&](const Stage<T, kWidth>& keys) {
#pragma unroll
        for (int n = 0; n < kWidth; ++n) Mma::multiply<kAsStored>(scores, queries[n], keys.by_features[n], n);
        Mma::commit();
      };
      const auto start_values = [&](const Stage<T, kWidth>& values) {
        Mma::begin(accumulator, weights);
#pragma unroll
        for (int n = 0; n < kHeight; ++n) {
          if constexpr (kWidth == 1) {
            Mma::multiply<kTransposed>(accumulator[0], weights[n], values.by_rows[n][0], true);
          } else {
            Mma::multiply<kTransposed>(accumulator, weights[n], values.by_rows[n], true);
          }
        }
        Mma::commit();
      };
      const Range unmasked = softmax.seen_by_all();
      const auto exponentiate = [&](int tile) {
        if (!fused) softmax.to_logits<false>(p, fragments(scores), tile * kRows);
        if (tile * kRows < unmasked.low || tile * kRows > unmasked.high - kRows)
          softmax.mask(fragments(scores), tile * kRows);
        return softmax.exponentiate(fragments(scores), fused ? kLog2E * p.scale : 1.f);
      };
      float2 correction = {1.f, 1.f};
      const auto rescale = [&] {
        if (__any_sync(~0u, correction.x != 1.f || correction.y != 1.f)) scale_rows(fragments(accumulator), correction);
      };
      const auto round_weights = [&] {
#pragma unroll
        for (int n = 0; n < kHeight; ++n) weights[n] = round_to<T>(scores[n]);
      };

      // The prologue moves the queries to registers and computes the first tile's weights.
      const auto& all_queries = acquire(panel);
#pragma unroll
      for (int n = 0; n < kWidth; ++n) {
        queries[n] = load_warp_tile<kAsStored>(all_queries.by_rows[consumer][n], warp_tile_row());
      }
      const auto& first_keys = acquire(panel + 1);
      Mma::begin(queries);
      start_scores(first_keys);
      Mma::wait(scores);
      release(panel);
      release(panel + 1);
      exponentiate(0);
      round_weights();

      // In the main loop `panel` is the previous tile's values. They are added to the accumulator while this tile's
      // scores become weights.
      panel += 2;
      await(panel);
#pragma unroll 1
      for (int tile = 1; tile < tiles; ++tile, panel += 2) {
        const auto& keys = acquire(panel + 1);
        Mma::begin(weights);
        start_scores(keys);
        if (kRescalesLate) rescale();
        start_values(shared.stages[panel % kStages]);
        Mma::wait<1>(scores);
        release(panel + 1);
        correction = exponentiate(tile);
        // ptxas hoists a wait for wgmma up to the nearest branch, which would end the overlap. `await` is such a
        // branch, and pinning the weights keeps the softmax above it.
        for_each_score(fragments(scores), [](float& weight, int, int) { ptx::pin(weight); });
        await(panel + 2);
        Mma::wait(accumulator, weights);
        release(panel);
        if (!kRescalesLate) rescale();
        round_weights();
      }

      // The last tile's values remain.
      if (kRescalesLate) rescale();
      start_values(acquire(panel));
      Mma::wait(accumulator);
      release(panel++);
    }
    softmax.reduce_totals();
    epilogue<T>(p, job, warp_query, softmax, fragments(accumulator));
  });
}

// Heads have up to `kWidth` tiles of features.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) attention_prefill_sm90(const __grid_constant__ Params p) {
  if constexpr (Mma::kAvailable && kWidth > 0) {
    auto& shared = *reinterpret_cast<SharedStorage<T, kWidth>*>(shared_memory());
    shared.pipeline.init(kWarpgroup, kConsumers * kWarpgroup);
    shared.jobs.pipeline.init(1, kThreads);
    __syncthreads();
    if (const int role = warpgroup_id(); role == 0) {
      Mma::keep_registers<40>();
      produce(p, shared);
    } else {
      Mma::take_registers<232>();
      consume(p, shared, role - 1);
    }
  }
}

template <typename T, int kWidth>
void start(const Params& p, const Device& device) {
  clear(ChainFlags{p.job_counter, 1}, device);
  launch(attention_prefill_sm90<T, kWidth>,
         {std::min(count_jobs(p), device.multiprocessors), kThreads, sizeof(SharedStorage<T, kWidth>)}, device, p);
}

}  // namespace

AttentionKernel prefill_kernel(const Params& p) {
  const bool is_bfloat16 = p.cache.dtype == DType::kBfloat16;
  if (p.head_size <= kTile) return {is_bfloat16 ? start<bfloat16, 1> : start<float16, 1>, {kRows, kRows}};
  return {is_bfloat16 ? start<bfloat16, 2> : start<float16, 2>, {kRows, kRows}};
}

}  // namespace jax_ssm::attention
