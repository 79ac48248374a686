// The producer warpgroup of prefill_sm90.cu. It takes jobs from the counter, and copies their queries, keys and values.
// With `appends_inline` it also copies each job's new tokens to the cache.
#pragma once

#include "attention/prefill.cuh"
#include "attention/schedule.cuh"

namespace jax_ssm::attention::prefill {

// What is copied for a key in a page outside the pool. It is NaN in both 16-bit types, so that a query that sees it
// gives NaN.
struct alignas(16) InvalidKey {
  uint64_t words[64] = {};

  constexpr InvalidKey() {
    for (uint64_t& word : words) word = ~uint64_t{0};
  }
};
static __device__ const InvalidKey kInvalidKey;

// The producer limits the kernel's speed unless its addressing takes few instructions. So each set of eight lanes
// copies up to eight rows that are kApart rows apart, which gives them all the same swizzle. Each lane looks up the
// address of one of those rows, `own_row`, and passes it to the others by a shuffle.
template <typename S>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Params& p, SharedStorage<S>& shared) : p_(p), shared_(shared) {}

  __device__ __forceinline__ void run() {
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
      copy_job(job);
      ++number_;
    }
    copy_panel(kValue, last_values_);
    publish([](Job& slot) { slot.tiles = 0; });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  using T = typename S::T;
  static constexpr int kLanes = kTile / kFeatures, kApart = kWarpgroup / kLanes;

  struct NewCells {
    int source, target, count;
  };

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
    const T* const source = reinterpret_cast<const T*>(p_.inputs[kQuery].data) +
                            output_offset(p_, job.row, query.token * p_.heads() + query.head, 0);
    fill<kQueries>(shared_.query_pipeline, number_, source,
                   [&](int, int row, int n) { return shared_.queries[row / kTile].elements[n] + row % kTile * kTile; });
  }

  // Copies in the order in which the consumers free the stages: this tile's keys, the previous tile's values, and then
  // the queries.
  __device__ __forceinline__ void copy_job(const Job& job) {
    const int group = cache_group(p_, job.group);
    const NewCells appended = new_cells(job);
    int tile = 0;
#pragma unroll 1
    for (int left = job.keys.size(); left > 0; left -= S::kKeys, ++tile, ++item_) {
      const bool exists = own_row() < left;
      const int cell = exists ? job.row.locate(p_, job.keys.high - left + own_row()) : kNoCell;
      const auto source = [&](int name, const void* otherwise) {
        const T* const cells = reinterpret_cast<const T*>(cell_array(p_, name, cell));
        return cell == kNoCell ? static_cast<const T*>(otherwise) : cells + cell_offset(p_, cell, group);
      };
      copy_panel(kKey, source(kKey, exists ? &kInvalidKey : nullptr));
      copy_panel(kValue, last_values_);
      last_values_ = source(kValue, nullptr);
      if (tile == 0) copy_queries(job);
      append(appended, group, tile);  // one piece a tile, in the time that the producer would wait for a free stage
    }
    while (append(appended, group, tile)) ++tile;
  }

  __device__ __forceinline__ void copy_panel(int name, const T* own_source) {
    fill<S::kKeys>(shared_.pipelines[name], item_, own_source,
                   [&](int stage, int row, int n) { return shared_.panels[name][stage].elements[n] + row * kTile; });
  }

  // The cells of the tokens whose last query a job has. They are neighbours, since the cache is plain.
  __device__ __forceinline__ NewCells new_cells(const Job& job) const {
    const Row& row = job.row;
    const int first = job.first_query / p_.by_heads_per_group;
    const int end =
        min((job.first_query + kQueries) / p_.by_heads_per_group, min(row.count, p_.cache.capacity - row.past));
    if (!p_.appends_inline || first >= end) return {};
    return {row.first + first, row.id * p_.cache.capacity + row.past + first, end - first};
  }

  // Appends a piece of kApart keys or values. Returns whether there is such a piece.
  __device__ __forceinline__ bool append(NewCells cells, int group, int piece) const {
    if (piece / 2 * kApart >= cells.count) return false;
    const int token = piece / 2 * kApart + threadIdx.x / kLanes;
#pragma unroll 1
    for (int i = threadIdx.x % kLanes * kFeatures; i < p_.head_size && token < cells.count; i += 2 * kTile) {
      const auto address = [&](char* array, uint32_t first) {
        return reinterpret_cast<T*>(array) + flat(first + token, p_.groups * p_.head_size, group * p_.head_size + i);
      };
      const T* const source = address(p_.cache.fresh[piece % 2], cells.source);
      T* const target = address(p_.cache.cells[piece % 2], cells.target);
      const bool both = i + kTile < p_.head_size;  // the registers allow two loads in flight
      const Vector<T> low = Vector<T>::load(source), high = both ? Vector<T>::load(source + kTile) : Vector<T>{};
      low.store(target);
      if (both) high.store(target + kTile);
    }
    __syncwarp();
    return true;
  }

  // Copies an item of `kRows` rows. target(stage, row, n) is where a row's features from 64 * n on go.
  // A null source gives zeros. They are not read from memory, where all blocks would queue at one line of L2.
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
                        source && feature + n * kTile < p_.head_size);
      }
    }
    pipeline.producer_commit_after_copies(state);
  }

  const Params& p_;
  SharedStorage<S>& shared_;
  uint32_t number_ = 0;             // of the job, among those that reach the consumers
  uint32_t item_ = 0;               // of this tile's keys and the previous tile's values, counted over all jobs
  const T* last_values_ = nullptr;  // this lane's row of the previous tile
};

}  // namespace jax_ssm::attention::prefill
