// The producer warpgroup of prefill_sm90.cu. It takes jobs from the counter, and copies their queries, keys and values.
// With `appends_inline` it also copies each job's new tokens from shared memory to the cache.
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
#pragma unroll 1
    for (int i = 0; i < 2 * S::kStages; ++i) append(i % 2, 1 + i / 2);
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
    const T* const source = reinterpret_cast<const T*>(p_.inputs[kQuery].data) +
                            output_offset(p_, job.row, query.token * p_.heads() + query.head, 0);
    shared_.query_pipeline.producer_acquire(shared_.query_pipeline.at(number_));
    fill<kQueries>(shared_.query_pipeline, number_, source,
                   [&](int, int row, int n) { return shared_.queries[row / kTile].elements[n] + row % kTile * kTile; });
  }

  // Copies in the order in which the consumers free the stages: this tile's keys, the previous tile's values, and then
  // the queries.
  __device__ __forceinline__ void copy_job(const Job& job) {
    const int group = cache_group(p_, job.group);
    const Range appended = new_tokens(job);
#pragma unroll 1
    for (int left = job.keys.size(); left > 0; left -= S::kKeys, ++item_, appending_ *= 2) {
      if (const int first = job.keys.high - left; p_.appends_inline && appended.low - first < S::kKeys) {
        appending_ |= 1;
        const Range rows = Range{appended.low - first, appended.high - first} & Range{0, S::kKeys};
        if (lane_id() == 0) new_cells(item_) = {rows, job.row.id * p_.cache.capacity + first, group};
        __syncwarp();
      }
      const bool exists = own_row() < left;
      const int cell = exists ? job.row.locate(p_, job.keys.high - left + own_row()) : kNoCell;
      const auto source = [&](int name, const void* otherwise) {
        const T* const cells = reinterpret_cast<const T*>(cell_array(p_, name, cell));
        return cell == kNoCell ? static_cast<const T*>(otherwise) : cells + cell_offset(p_, cell, group);
      };
      copy_panel(kKey, source(kKey, exists ? &kInvalidKey : nullptr));
      copy_panel(kValue, last_values_);
      last_values_ = source(kValue, nullptr);
      if (left == job.keys.size()) copy_queries(job);
    }
  }

  // An item's values are those of the tile before its keys.
  __device__ __forceinline__ void copy_panel(int name, const T* own_source) {
    shared_.pipelines[name].producer_acquire(shared_.pipelines[name].at(item_));
    append(name, S::kStages + (name == kValue));
    fill<S::kKeys>(shared_.pipelines[name], item_, own_source,
                   [&](int stage, int row, int n) { return shared_.panels[name][stage].elements[n] + row * kTile; });
  }

  // The indices of the new tokens whose last query a job has. Their cells are neighbours, since the cache is plain.
  __device__ __forceinline__ Range new_tokens(const Job& job) const {
    const Row& row = job.row;
    const int first = job.first_query / p_.by_heads_per_group;
    const int end = min((job.first_query + kQueries) / p_.by_heads_per_group, row.count);
    return Range{row.past + first, row.past + end} & job.keys;
  }

  __device__ __forceinline__ NewCells& new_cells(uint32_t item) const {
    return shared_.new_cells[item % SharedStorage<S>::kRecentTiles][threadIdx.x / 32];
  }

  // Appends the new keys or values of the tile that is `age` items old, and whose copies have landed. A thread takes
  // the features that it copied, just before it overwrites them, so it waits neither for memory nor for other threads.
  __device__ __forceinline__ void append(int name, uint32_t age) const {
    if (!(appending_ >> age & 1)) return;
    const NewCells cells = new_cells(item_ - age);
    auto& panel = shared_.panels[name][(item_ - age + (name == kValue)) % S::kStages];
    const int feature = threadIdx.x % kLanes * kFeatures;
    const int first = cells.rows.low + (threadIdx.x / kLanes - cells.rows.low) % kApart;
#pragma unroll 1
    for (int row = first; row < cells.rows.high; row += kApart) {
      T* const target =
          reinterpret_cast<T*>(p_.cache.cells[name]) + cell_offset(p_, cells.first_cell + row, cells.group);
#pragma unroll 1
      for (int i = feature; i < p_.head_size; i += kTile) {
        Vector<T>::load(panel.elements[i / kTile] + Tile<T>::offset(row, feature)).store(target + i);
      }
    }
    __syncwarp();
  }

  // Copies an item of `kRows` rows to its acquired stage. target(stage, row, n) is where a row's features from 64 * n
  // on go. A null source gives zeros. They are not read from memory, where all blocks would queue at one line of L2.
  template <int kRows, int kStages, typename F>
  __device__ __forceinline__ void fill(Pipeline<kStages>& pipeline, uint32_t item, const T* own_source,
                                       F target) const {
    const int feature = threadIdx.x % kLanes * kFeatures, offset = Tile<T>::offset(threadIdx.x / kLanes, feature);
    const PipelineState state = pipeline.at(item);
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
  uint32_t appending_ = 0;          // bit i says whether the tile that is i items old has NewCells
  const T* last_values_ = nullptr;  // this lane's row of the previous tile
};

}  // namespace jax_ssm::attention::prefill
