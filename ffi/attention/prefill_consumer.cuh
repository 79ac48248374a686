// A consumer warpgroup of prefill_sm90.cu, which owns 64 queries of each job.
//
// Its schedule is that of flash_attention/forward_consumer.cuh. The tiles of all its jobs form one stream. At each it
// starts this tile's scores and the previous tile's weights times its values, and computes this tile's softmax while
// the second product runs. The two consumers take turns to start their products.
#pragma once

#include "attention/prefill.cuh"

namespace jax_ssm::attention::prefill {

template <typename S>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& p, SharedStorage<S>& shared, int index)
      : p_(p), shared_(shared), index_(index), scale_(only_scales(p) ? kLog2E * p.scale : 1.f) {}

  __device__ __forceinline__ void run() {
    await_job();
    if (tiles_ == 0) return;
    if (index_ == kConsumers - 1) end_turn();
    start_scores<true>();
    end_turn();
    compute_weights<0>(0);
    round_weights();
    while (true) {
#pragma unroll 1
      for (int tile = 1; tile < tiles_; ++tile) {
        start_scores<false>();
        start_values(tile > 1);
        end_turn();
        const bool rescales = compute_weights<1>(tile);
        await_values();
        if (rescales) scale_rows(sums_, correction_);
        round_weights();
      }

      // A job's last values go with the next job's first scores.
      const bool adds = tiles_ > 1;
      ++number_;
      await_job();
      if (tiles_ == 0) {
        await(shared_.pipelines[kValue], item_++);
        Wgmma::publish();
        start_values(adds);
        const float2 factors = finish_softmax();
        Wgmma::wait(sums_);
        return store(factors);
      }
      start_scores<true>();
      start_values(adds);
      end_turn();
      const float2 factors = finish_softmax();
      compute_weights<1>(0);
      await_values();
      round_weights();
      store(factors);
      release(shared_.job_pipeline, number_ - 1);
    }
  }

 private:
  using T = typename S::T;
  static constexpr int kKeys = S::kKeys, kWidth = S::kWidth;

  template <int kStages>
  __device__ __forceinline__ static void await(Pipeline<kStages>& pipeline, uint32_t item) {
    pipeline.consumer_wait(pipeline.at(item));
  }

  // A warp releases an item with one arrival.
  template <int kStages>
  __device__ __forceinline__ static void release(Pipeline<kStages>& pipeline, uint32_t item) {
    __syncwarp();
    if (lane_id() == 0) pipeline.consumer_release(pipeline.at(item));
    __syncwarp();
  }

  // Tells the compiler that all lanes have one value, so that it keeps the loop in uniform registers.
  __device__ __forceinline__ static int uniform(int x) { return __shfl_sync(~0u, x, 0); }

  __device__ __forceinline__ const Job& job(uint32_t number) const {
    return shared_.jobs[shared_.job_pipeline.at(number).stage];
  }
  __device__ __forceinline__ int warp_query(const Job& job) const {
    return job.first_query + index_ * kTile + warp_tile_row();
  }

  __device__ __forceinline__ void await_turn() const {
    if (S::kTakesTurns) ptx::barrier(1 + index_, 2 * kWarpgroup);
  }
  __device__ __forceinline__ void end_turn() const {
    if (S::kTakesTurns) ptx::barrier_arrive(1 + next_stage(index_, kConsumers), 2 * kWarpgroup);
  }

  __device__ __forceinline__ void await_job() {
    await(shared_.job_pipeline, number_);
    tiles_ = uniform(job(number_).tiles);
    unmasked_ = {uniform(job(number_).unmasked.low), uniform(job(number_).unmasked.high)};
  }

  // A thread's commit covers all its earlier copies, so waiting for these keys also waits for the previous values.
  template <bool kFirst>
  __device__ __forceinline__ void start_scores() {
    if constexpr (kFirst) await(shared_.query_pipeline, number_);
    if constexpr (kFirst && S::kQueriesInRegisters) {
#pragma unroll
      for (int k = 0; k < 4 * kWidth; ++k) {
        queries_[k] = load_fragment<kAsStored>(shared_.queries[index_].tile(k / 4), warp_tile_row(), k % 4 * 16);
      }
    }
    await(shared_.pipelines[kKey], ++item_);
    if (S::kFences) Wgmma::publish();
    const auto& keys = shared_.panels[kKey][item_ % S::kStages];
    await_turn();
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
    multiply_values(sums_, weights_, shared_.panels[kValue][(item_ - 1) % S::kStages], add);
    Wgmma::commit();
  }

  // Waits for the scores, which `kPending` products follow. Returns whether the sums need `correction_`.
  template <int kPending>
  __device__ __forceinline__ bool compute_weights(int tile) {
    Wgmma::wait<kPending>(scores_);
    release(shared_.pipelines[kKey], item_);
    if (tile == (S::kQueriesInRegisters ? 0 : tiles_ - 1)) release(shared_.query_pipeline, number_);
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
      const Range keys = current.row.seen(p_, token, token);
      seen[i] = columns_within(keys.low - (current.keys.low + first), keys.high - (current.keys.low + first));
    }
    mask(scores_, seen);
  }

  // ptxas hoists a wait for wgmma up to the nearest branch and sinks the exponentials below it, which would end the
  // overlap. Waiting for the values is such a branch, and it is made to depend on the exponentials.
  __device__ __forceinline__ void await_values() {
    PipelineState state = shared_.pipelines[kValue].at(item_ - 1);
    state.phase += softmax_.total[0] + softmax_.total[1] < 0.f;  // which is never so
    shared_.pipelines[kValue].consumer_wait(state);
    Wgmma::wait(sums_, weights_);
    release(shared_.pipelines[kValue], item_ - 1);
  }

  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) weights_[k] = round_fragment<T>(scores_[k]);
  }

  // Ends the previous job's softmax, and returns the factors that normalise its sums.
  __device__ __forceinline__ float2 finish_softmax() {
    const Job& done = job(number_ - 1);
    float factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Query query(p_, done.group, warp_query(done) + fragment_row(i));
      const float total = final_total(p_, done.row, query.token, query.head, warp_sum(softmax_.total[i], 4));
      const float sink = sink_weight(p_, query.head, softmax_.baseline[i]);
      factors[i] = total == 0.f ? 0.f : ptx::reciprocal(total + sink);
    }
    softmax_ = {};
    return {factors[0], factors[1]};
  }

  // Writes the previous job's output.
  __device__ __forceinline__ void store(float2 factors) {
    const Job& done = job(number_ - 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Query query(p_, done.group, warp_query(done) + fragment_row(i));
      T* const out = static_cast<T*>(p_.out) + output_offset(p_, done.row, query.token * p_.heads() + query.head, 0);
      store_output(sums_, i, i ? factors.y : factors.x, query.token < done.row.size ? out : nullptr, p_.head_size);
    }
  }

  const Params& p_;
  SharedStorage<S>& shared_;
  const int index_;
  const float scale_;  // that OnlineSoftmax applies

  uint32_t number_ = 0;  // of the job
  uint32_t item_ = ~0u;  // of the newest tile, counted over all jobs
  int tiles_;
  Range unmasked_;

  Fragment<T> queries_[4 * kWidth], weights_[kKeys / 16] = {};
  Fragment<float> scores_[kKeys / 16], sums_[4 * kWidth] = {};
  OnlineSoftmax softmax_;
  float2 correction_;
};

}  // namespace jax_ssm::attention::prefill
