// A consumer warpgroup of forward_sm90.cu, which owns 64 rows of each job.
//
// The tiles of all its jobs form one stream. At each tile it starts two products: this tile's scores, and the previous
// tile's weights times its values. It computes this tile's softmax while the second runs. The consumers take turns to
// start their products, so that the tensor cores work for one while the others compute exponentials.
#pragma once

#include "common/index.h"
#include "flash_attention/forward_sm90.cuh"

namespace jax_ssm::flash_attention::forward {

template <typename S>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const HopperParams& p, SharedStorage<S>& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run() {
    if (index_ == S::kConsumers - 1) end_turn(index_, S::kConsumers);
    await_job();  // every block has one
    start_scores<true>();
    end_turn(index_, S::kConsumers);
    compute_weights<0>(0);
    round_weights();
    while (true) {
#pragma unroll 1
      for (int tile = 1; tile < tiles_; ++tile) {
        start_scores<false>();
        start_values(tile > 1);
        end_turn(index_, S::kConsumers);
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
        ++item_;
        start_values(adds);
        const float2 factors = finish_softmax();
        Wgmma::wait(sums_);
        return store(factors);
      }
      start_scores<true>();
      start_values(adds);
      end_turn(index_, S::kConsumers);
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
  using Job = typename SharedStorage<S>::Job;
  static constexpr int kKeys = S::kKeys, kWidth = S::kWidth;

  __device__ __forceinline__ const Job& job(uint32_t number) const {
    return shared_.jobs[shared_.job_pipeline.at(number).stage];
  }
  __device__ __forceinline__ int warp_row() const { return index_ * kTile + warp_tile_row(); }
  __device__ __forceinline__ uint32_t query_item() const { return number_ * S::kConsumers + index_; }
  __device__ __forceinline__ auto& query_panel() {
    return shared_.panels[shared_.query_pipeline.at(query_item()).stage];
  }

  __device__ __forceinline__ void await_job() {
    await(shared_.job_pipeline, number_);
    tiles_ = uniform(job(number_).tiles);
    unmasked_ = {uniform(job(number_).unmasked.low), uniform(job(number_).unmasked.high)};
  }

  template <bool kFirst>
  __device__ __forceinline__ void start_scores() {
    if constexpr (kFirst) await(shared_.query_pipeline, query_item());
    if constexpr (kFirst && S::kQueriesInRegisters) {
#pragma unroll
      for (int k = 0; k < 4 * kWidth; ++k) {
        queries_[k] = load_fragment<kAsStored>(query_panel().tile(k / 4), warp_tile_row(), k % 4 * 16);
      }
    }
    const auto& keys = shared_.keys[await(shared_.key_pipeline, ++item_)];
    await_turn(index_);
    if constexpr (S::kQueriesInRegisters) {
      Wgmma::begin(queries_, weights_);
      multiply_keys(scores_, queries_, keys);
    } else {
      Wgmma::begin(weights_);
      multiply_keys(scores_, query_panel(), keys);
    }
    Wgmma::commit();
  }

  __device__ __forceinline__ void start_values(bool add) {
    const auto& values = shared_.values[await(shared_.value_pipeline, item_ - 1)];
    Wgmma::begin(sums_, weights_);
    multiply_values(sums_, weights_, values, add);
    Wgmma::commit();
  }

  // Waits for the scores, which `kPending` products follow. Returns whether the sums need `correction_`.
  template <int kPending>
  __device__ __forceinline__ bool compute_weights(int tile) {
    Wgmma::wait<kPending>(scores_);
    release(shared_.key_pipeline, item_);
    if (tile == (S::kQueriesInRegisters ? 0 : tiles_ - 1)) release(shared_.query_pipeline, query_item());
    if (!unmasked_.has(tile)) mask_scores();
    return softmax_.exponentiate(scores_, p_.scale.late, correction_);
  }

  __device__ __forceinline__ void mask_scores() {
    const Columns& columns = shared_.columns_of(item_);
    ColumnMask seen[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Range keys = job(number_).ranges[(warp_row() + fragment_row(i)) >> p_.head_bits];
      seen[i] = columns.real[lane_id() % 4] & columns_within({keys.low - columns.origin, keys.high - columns.origin});
    }
    if (p_.scale.early != 1.f) scale_rows(scores_, {p_.scale.early, p_.scale.early});
    mask(scores_, seen);
  }

  // ptxas hoists a wait for wgmma up to the nearest branch and sinks the exponentials below it, which would end the
  // overlap. Waiting again for the values is such a branch, and it is made to depend on the exponentials.
  __device__ __forceinline__ void await_values() {
    PipelineState state = shared_.value_pipeline.at(item_ - 1);
    state.phase += softmax_.total[0] + softmax_.total[1] < 0.f;  // which is never so
    shared_.value_pipeline.consumer_wait(state);
    Wgmma::wait(sums_, weights_);
    release_by_warp(shared_.value_pipeline, item_ - 1);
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
      const int row = warp_row() + fragment_row(i), token = row >> p_.head_bits, head = row - (token << p_.head_bits);
      Statistics* target = statistics_of(p_, done.row, done.token + token, done.head + head);
      factors[i] = finish(softmax_, i, !done.ranges[token].empty(), token < done.run.tokens ? target : nullptr);
    }
    softmax_ = {};
    return {factors[0], factors[1]};
  }

  // Writes the previous job's output.
  __device__ __forceinline__ void store(float2 factors) {
    const Job& done = job(number_ - 1);
    const Inputs& in = p_.in;
    T* const first = static_cast<T*>(p_.out) + head_offset(in, in.queries, done.row, done.token, done.head);
    const int rows = done.run.tokens << p_.head_bits;
    const auto target = [&](int own_row) {
      const int row = warp_row() + own_row, token = row >> p_.head_bits;
      T* const out = first + flat(token * in.queries.heads + row - (token << p_.head_bits), in.head_size, 0);
      return row < rows ? out : nullptr;
    };
    if constexpr (S::kStagesOutput) {
      store_through(shared_.panels[SharedStorage<S>::kQueryPanels + index_], sums_, factors, in.head_size, target);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        store_output(sums_, i, i ? factors.y : factors.x, target(fragment_row(i)), in.head_size);
    }
  }

  const HopperParams& p_;
  SharedStorage<S>& shared_;
  const int index_;

  uint32_t number_ = 0;  // of the job
  uint32_t item_ = ~0u;  // of the newest tile, counted over all jobs
  int tiles_;
  Range unmasked_;

  Fragment<T> queries_[4 * kWidth], weights_[kKeys / 16] = {};
  Fragment<float> scores_[kKeys / 16], sums_[4 * kWidth] = {};
  OnlineSoftmax softmax_;
  float2 correction_;
};

}  // namespace jax_ssm::flash_attention::forward
