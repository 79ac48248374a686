// The producer warpgroup of prefill_sm90.cu. It takes jobs from the counter, and copies their queries, keys and values.
#pragma once

#include "attention/prefill.cuh"
#include "attention/schedule.cuh"

namespace jax_ssm::attention::prefill {

// What is copied where there is no cell: past the last key, or in a page outside the pool. The key is NaN in both
// 16-bit types, so that a query that sees it gives NaN. The value is zero, so that it is harmless once masked.
struct alignas(16) Fillers {
  uint64_t words[2][64] = {};

  constexpr Fillers() {
    for (uint64_t& word : words[kKey]) word = ~uint64_t{0};
  }
};
static __device__ const Fillers kFillers;

// The producer limits the kernel's speed unless its addressing takes few instructions. So each set of eight lanes
// copies up to eight rows that are kApart rows apart, which gives them all the same swizzle. Each lane looks up the
// address of one of those rows, `own_row`, and passes it to the others by a shuffle.
template <typename S>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Params& p, SharedStorage<S>& shared) : p_(p), shared_(shared) {}

  __device__ __forceinline__ void run() {
    // Values come one item later than their keys, since they are multiplied one tile later. The first item is a dummy.
    shared_.pipelines[kValue].producer_commit(shared_.pipelines[kValue].at(0));
#pragma unroll 1
    for (uint32_t round = 0;; ++round) {
      const uint32_t claim = round ? claim_job(round) : blockIdx.x, place = claim / p_.by_groups;
      const QueryTile tile = find_query_tile(p_, place, kQueries);
      if (tile.row >= p_.rows) break;
      const Job job = describe(Row(p_, tile.row), claim - place * p_.groups, tile.number * kQueries);
      if (job.tiles == 0) {
        write_without_keys(job);
        continue;
      }
      publish([&](Job& slot) { slot = job; });
      copy_queries(job);
      copy_keys_and_values(job);
      ++number_;
    }
    publish([](Job& slot) { slot.tiles = 0; });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  using T = typename S::T;
  static constexpr int kLanes = kTile / kFeatures, kApart = kWarpgroup / kLanes;

  __device__ __forceinline__ static int own_row() { return threadIdx.x / kLanes + threadIdx.x % kLanes * kApart; }

  // No result depends on which block takes a job.
  __device__ __forceinline__ uint32_t claim_job(uint32_t round) {
    if (threadIdx.x == 0) shared_.claims[round % 2] = gridDim.x + atomicAdd(p_.job_counter, 1);
    ptx::barrier(1 + kConsumers, kWarpgroup);
    return shared_.claims[round % 2];
  }

  __device__ __forceinline__ Job describe(const Row& row, int group, int first_query) const {
    const int first = first_query / p_.by_heads_per_group;
    const int last = min((first_query + kQueries - 1) / p_.by_heads_per_group, row.count - 1);
    if (last < first) return {row, group, first_query};
    const Range keys = row.seen(p_, first, last), all = row.seen(p_, first, first) & row.seen(p_, last, last);
    const Range whole = {int(ceil_div(uint32_t(all.low - keys.low), S::kKeys)), (all.high - keys.low) / S::kKeys};
    return {row,
            group,
            first_query,
            keys,
            int(ceil_div(uint32_t(keys.size()), S::kKeys)),
            only_scales(p_) ? whole : Range{}};
  }

  template <typename F>
  __device__ __forceinline__ void publish(F write) {
    if (threadIdx.x == 0) {
      const PipelineState state = shared_.job_pipeline.at(number_);
      shared_.job_pipeline.producer_acquire(state);
      write(shared_.jobs[state.stage]);
      shared_.job_pipeline.producer_commit(state);
    }
    __syncwarp();
  }

  // A job that sees no key never reaches the consumers. Its queries give zeros, or NaN if they overrun the cache.
  __device__ __forceinline__ void write_without_keys(const Job& job) const {
    const int end = min(job.first_query + kQueries, job.row.queries(p_));
#pragma unroll 1
    for (int number = job.first_query + threadIdx.x / kLanes; number < end; number += kApart) {
      const Query query(p_, job.group, number);
      const float value = final_total(p_, job.row, query.token, query.head, 0.f);
      T* const out = static_cast<T*>(p_.out) + output_offset(p_, job.row, query.token * p_.heads() + query.head, 0);
#pragma unroll 1
      for (int feature = threadIdx.x % kLanes * kFeatures; feature < p_.head_size; feature += kTile) {
        Vector<T>::from(Features::of([&](int) { return value; }).at).store(out + feature);
      }
    }
  }

  // Padding repeats the row's last real query.
  __device__ __forceinline__ void copy_queries(const Job& job) {
    const Query query(p_, job.group, min(job.first_query + own_row(), job.row.count * p_.heads_per_group - 1));
    const T* const source = static_cast<const T*>(p_.inputs[kQuery].data) +
                            output_offset(p_, job.row, query.token * p_.heads() + query.head, 0);
    fill<kQueries>(shared_.query_pipeline, number_, source,
                   [&](int, int row, int n) { return shared_.queries[row / kTile].elements[n] + row % kTile * kTile; });
  }

  __device__ __forceinline__ void copy_keys_and_values(const Job& job) {
    const int group = cache_group(p_, job.group);
#pragma unroll 1
    for (int left = job.keys.size(); left > 0; left -= S::kKeys, ++item_) {
      const int cell = own_row() < left ? job.row.locate(p_, job.keys.high - left + own_row()) : kNoCell;
#pragma unroll
      for (int name = kKey; name <= kValue; ++name) {
        const T* const cells = reinterpret_cast<const T*>(cell_array(p_, name, cell));
        const T* const filler = reinterpret_cast<const T*>(kFillers.words[name]);
        fill<S::kKeys>(
            shared_.pipelines[name], item_ + name, cell == kNoCell ? filler : cells + cell_offset(p_, cell, group),
            [&](int stage, int row, int n) { return shared_.panels[name][stage].elements[n] + row * kTile; });
      }
    }
  }

  // Copies an item of `kRows` rows. target(stage, row, n) is where a row's features from 64 * n on go.
  template <int kRows, int kStages, typename F>
  __device__ __forceinline__ void fill(Pipeline<kStages>& pipeline, uint32_t item, const T* own_source,
                                       F target) const {
    const int feature = threadIdx.x % kLanes * kFeatures, offset = Tile<T>::offset(threadIdx.x / kLanes, feature);
    const PipelineState state = pipeline.at(item);
    pipeline.producer_acquire(state);
#pragma unroll
    for (int i = 0; i < kRows / kApart; ++i) {
      const auto* source =
          reinterpret_cast<const T*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(own_source), i, kLanes));
#pragma unroll
      for (int n = 0; n < S::kWidth; ++n) {
        ptx::copy_async(target(state.stage, i * kApart, n) + offset, source + feature + n * kTile,
                        feature + n * kTile < p_.head_size);
      }
    }
    pipeline.producer_commit_after_copies(state);
  }

  const Params& p_;
  SharedStorage<S>& shared_;
  uint32_t number_ = 0;  // of the job, among those that reach the consumers
  uint32_t item_ = 0;    // of the tile of keys, counted over all jobs
};

}  // namespace jax_ssm::attention::prefill
