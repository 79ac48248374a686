// A consumer warpgroup of prefill_sm90.cu, which owns 64 queries of each job.
//
// The tiles of all its jobs form one stream. At each it starts this tile's scores and the previous tile's weights times
// its values, and computes this tile's softmax while the second product runs. The two consumers take turns to start
// their products.
#pragma once

#include "attention/inputs.cuh"
#include "attention/prefill.cuh"

namespace jax_ssm::attention::prefill {

template <typename S>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& p, SharedStorage<S>& shared, int index)
      : p_(p), shared_(shared), index_(index), scale_(only_scales(p) ? kLog2E * p.scale : 1.f) {}

  __device__ __forceinline__ void run() {
    if (index_ == kConsumers - 1) end_turn(index_, kConsumers);
#pragma unroll 1
    for (int tile = 0;; ++tile, ++item_) {
      // A job's first scores go with the previous job's last values. Before the first job, those are zeros.
      const bool adds = tile > 1, starts_job = tile >= tiles_;
      if (starts_job) {
        if (!await_job()) return finish(adds);
        tile = 0;
      }
      const bool ends_job = starts_job && number_ > 0;
      start_scores();
      start_values(adds);
      end_turn(index_, kConsumers);
      if (ends_job) finish_softmax();
      const bool rescales = compute_weights(tile);
      await_values();
      if (ends_job) {
        store();
      } else if (rescales) {
        scale_rows(sums_, correction_);
      }
      if (S::kQueriesInRegisters && starts_job) release_by_warp(shared_.query_pipeline, number_);
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) weights_[k] = round_fragment<T>(scores_[k]);
    }
  }

 private:
  using T = typename S::T;
  static constexpr int kKeys = S::kKeys, kWidth = S::kWidth;

  __device__ __forceinline__ const Job& job(uint32_t number) const {
    return shared_.jobs[shared_.job_pipeline.at(number).stage];
  }
  __device__ __forceinline__ int warp_query(const Job& job) const {
    return job.first_query + index_ * kTile + warp_tile_row();
  }

  // Moves to the next job and its queries. Returns whether there is one.
  __device__ __forceinline__ bool await_job() {
    await(shared_.job_pipeline, ++number_);
    tiles_ = uniform(job(number_).tiles);
    if (tiles_ == 0) return false;
    unmasked_ = {uniform(job(number_).unmasked.low), uniform(job(number_).unmasked.high)};
    await(shared_.query_pipeline, number_);
    if (p_.rope.pairs) rotate_queries(job(number_));
    if constexpr (S::kQueriesInRegisters) {
#pragma unroll
      for (int k = 0; k < 4 * kWidth; ++k) {
        queries_[k] = load_fragment<kAsStored>(shared_.queries[index_].tile(k / 4), warp_tile_row(), k % 4 * 16);
      }
    }
    return true;
  }

  // Applies RoPE to this warp's 16 queries in shared memory. Each set of kLanes lanes takes neighbouring queries, which
  // share their sines and cosines for as long as they are heads of one token.
  __device__ __forceinline__ void rotate_queries(const Job& job) const {
    constexpr int kLanes = kWidth * kTile / kFeatures, kRows = 16 * kLanes / 32;
    const int feature = lane_id() % kLanes * kFeatures, first = lane_id() / kLanes * kRows;
    const int first_query = warp_query(job) + first;
    Tile<T>& tile = shared_.queries[index_].tile(feature / kTile);
#pragma unroll 1
    for (int i = 0; i < kRows;) {
      const int token = (first_query + i) / p_.by_heads_per_group;
      const int end = __reduce_min_sync(~0u, min((token + 1) * p_.heads_per_group - first_query, kRows));
      Rotation<true> rotation(p_.rope, feature, position_of(p_, job.row, min(token, job.row.count - 1)));
      rotation.evaluate();
#pragma unroll 1
      do {
        T* const place = tile.at(warp_tile_row() + first + i, feature % kTile);
        Features x;
        Vector<T>::load(place).to(x.at);
        Vector<T>::from(rotation.rotate(x).at).store(place);
      } while (++i < end);
    }
    __syncwarp();
  }

  // Adds the last job's last values, and writes its output.
  __device__ __forceinline__ void finish(bool adds) {
    if (number_ == 0) return;
    await(shared_.pipelines[kValue], item_);
    Wgmma::publish();
    start_values(adds);
    finish_softmax();
    Wgmma::wait(sums_);
    store();
  }

  // A thread's commit covers all its earlier copies, so waiting for the previous values also waits for these keys.
  __device__ __forceinline__ void start_scores() {
    await(shared_.pipelines[kValue], item_);
    Wgmma::publish();
    const auto& keys = shared_.panels[kKey][item_ % S::kStages];
    await_turn(index_);
    if constexpr (S::kQueriesInRegisters) {
      Wgmma::begin(queries_, weights_);
      multiply_keys(scores_, queries_, keys);
    } else {
      Wgmma::begin(weights_);
      multiply_keys(scores_, shared_.queries[index_], keys);
    }
    Wgmma::commit();
  }

  __device__ __forceinline__ void start_values(bool add) {
    Wgmma::begin(sums_, weights_);
    multiply_values(sums_, weights_, shared_.panels[kValue][item_ % S::kStages], add);
    Wgmma::commit();
  }

  // Waits for the scores. Returns whether the sums need `correction_`.
  __device__ __forceinline__ bool compute_weights(int tile) {
    Wgmma::wait<1>(scores_);
    release_by_warp(shared_.pipelines[kKey], item_);
    if (!S::kQueriesInRegisters && tile == tiles_ - 1) release_by_warp(shared_.query_pipeline, number_);
    if (!unmasked_.has(tile)) mask_scores(tile * kKeys);
    return softmax_.exponentiate(scores_, scale_, correction_);
  }

  // Also applies the cap and ALiBi. What they need is looked up at each tile, so that it takes no registers.
  __device__ __forceinline__ void mask_scores(int first) {
    const Job& current = job(number_);
    if (!only_scales(p_)) {
      Softmax(p_, current.row, current.group, warp_query(current), current.keys).to_logits<false>(p_, scores_, first);
    }
    ColumnMask seen[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = (warp_query(current) + fragment_row(i)) / p_.by_heads_per_group;
      const Range keys = current.row.reach(p_, min(token, current.row.count - 1)) & current.keys;
      seen[i] = columns_within(keys.low - (current.keys.low + first), keys.high - (current.keys.low + first));
    }
    mask(scores_, seen);
  }

  // ptxas hoists a wait for wgmma up to the nearest branch and sinks the exponentials below it, which would end the
  // overlap. Waiting for the values is such a branch, and it is made to depend on the exponentials.
  __device__ __forceinline__ void await_values() {
    PipelineState state = shared_.pipelines[kValue].at(item_);
    state.phase += softmax_.total[0] + softmax_.total[1] < 0.f;  // which is never so
    shared_.pipelines[kValue].consumer_wait(state);
    Wgmma::wait(sums_, weights_);
    release_by_warp(shared_.pipelines[kValue], item_);
  }

  // Ends the previous job's softmax, and finds the factors that normalise its sums.
  __device__ __forceinline__ void finish_softmax() {
    const Job& done = job(number_ - 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Query query(p_, done.group, warp_query(done) + fragment_row(i));
      const float total = final_total(p_, done.row, query.token, query.head, warp_sum(softmax_.total[i], 4));
      const float sink = sink_weight(p_, query.head, softmax_.baseline[i]);
      factors_[i] = total == 0.f ? 0.f : ptx::reciprocal(total + sink);
    }
    softmax_ = {};
  }

  // Writes the previous job's output, and releases the job. Queries that are in registers leave their panel free for
  // it.
  __device__ __forceinline__ void store() {
    const Job& done = job(number_ - 1);
    const int first_query = warp_query(done), group = done.group;
    const Span row = done.row;
    const auto target = [&](int own_row) {
      const Query query(p_, group, first_query + own_row);
      T* const out = static_cast<T*>(p_.out) + output_offset(p_, row, query.token * p_.heads() + query.head, 0);
      return query.token < row.size ? out : nullptr;
    };
    if constexpr (S::kQueriesInRegisters) {
      store_through(shared_.queries[index_], sums_, {factors_[0], factors_[1]}, p_.head_size, target);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) store_output(sums_, i, factors_[i], target(fragment_row(i)), p_.head_size);
    }
    release_by_warp(shared_.job_pipeline, number_ - 1);
  }

  const Params& p_;
  SharedStorage<S>& shared_;
  const int index_;
  const float scale_;  // that OnlineSoftmax applies

  int number_ = -1;    // of the job
  uint32_t item_ = 0;  // of this tile's keys and the previous tile's values, counted over all jobs
  int tiles_ = 0;
  Range unmasked_;

  Fragment<T> queries_[4 * kWidth] = {}, weights_[kKeys / 16] = {};
  Fragment<float> scores_[kKeys / 16], sums_[4 * kWidth] = {};
  OnlineSoftmax softmax_;
  float2 correction_;
  float factors_[2];
};

}  // namespace jax_ssm::attention::prefill
