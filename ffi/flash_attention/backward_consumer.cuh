// A consumer warpgroup of the backward pass. It holds the gradients of 64 owned tokens in registers.
#pragma once

#include "common/mma/online_softmax.cuh"
#include "flash_attention/backward_weights.cuh"
#include "flash_attention/heads.cuh"
#include "flash_attention/loads.cuh"

namespace jax_ssm::flash_attention::backward {

template <typename C>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const GradientParams& p, BackwardStorage<C>& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (uint32_t round = 0;; ++round) {
      const PipelineState job = shared_.job.at(round);
      shared_.job.consumer_wait(job);
      const Task task = uniform_task(shared_.tasks[index_]);
      if (task.steps < 0) return;

      // The prologue. Once the owned operands are in registers, the loader may bring the next job's.
      const uint32_t real = shared_.tasks[index_].real >> (warp_tile_row() + fragment_row(0));
      if constexpr (C::kOwnedInRegisters) {
#pragma unroll
        for (int i = 0; i < C::kOwned * kWidth; ++i) {
          owned_[i / kWidth][i % kWidth] = load_own_rows(shared_.owned[index_][i / kWidth][i % kWidth]);
        }
      }
      if constexpr (C::kOwnsQueries) prepare_statistics(task.own);
      if constexpr (C::kOwnedInRegisters) {
        Mma::publish();  // so that TMA overwrites nothing that is still being read
        shared_.job.consumer_release(job);
      }
#pragma unroll
      for (int i = 0; i < C::kSums * kWidth; ++i) sums_[i] = {};

      pass_stages(2 * task.begin);
#pragma unroll 1
      for (int i = task.begin; i < task.end; ++i) step(task.own, i > task.begin);
      Mma::wait(sums_);
      if (kLeavesSumsRunning && task.end > task.begin) release_stages(C::kSums);
      if constexpr (!C::kOwnedInRegisters) shared_.job.consumer_release(job);
      pass_stages(2 * (task.steps - task.end));

      const BackwardParams& call = p_.call;
      if constexpr (C::kSumsValues) store_gradient(0, call.d_v, 1.f, task.own, real);
      if constexpr (C::kGradients != Gradients::kValues) {
        store_gradient(C::kSums - 1, C::kOwnsQueries ? call.d_q : call.d_k, call.in.scale, task.own, real);
      }
    }
  }

 private:
  using Mma = typename C::Mma;
  using T = typename C::T;
  using Operand = typename C::Operand;
  static constexpr int kWidth = C::kWidth;

  // Whether a step returns while the tensor cores still add to the sums. The next step then releases their operands.
  static constexpr bool kLeavesSumsRunning = C::kHopper;

  // One streamed tile. `Gradients` says which operands it has.
  __device__ __forceinline__ void step(const OwnedTile& own, bool follows_another) {
    WarpTile<float> scores, d_weights;

    const Operand& first = shared_.stages[take_stage()];
    start_product(C::kSumsValues ? scores : d_weights, 0, first);
    if constexpr (kLeavesSumsRunning) {
      Mma::template wait<1>();
      if (follows_another) release_stages(C::kSums);
    }
    if constexpr (!C::kHopper && C::kSums == 1) release_stages(1);  // it may be the only stage

    const int stage = take_stage();
    const Operand& second = shared_.stages[stage];
    if constexpr (C::kOwned == 2) start_product(C::kSumsValues ? d_weights : scores, 1, second);
    const BorderMask mask(p_.jobs, own, shared_.headers[stage]);
    const auto queries = statistics_at(stage);
    const float scale = kLog2E * p_.call.in.scale;
    Mma::template wait<C::kOwned - 1>(C::kSumsValues ? scores : d_weights);
    if constexpr (C::kHopper && C::kSums == 1) release_stages(1);

    if constexpr (C::kSumsValues) {
      to_weights(scores, queries, scale);
      mask.apply(scores);
      if constexpr (C::kSums == 2) {
        Mma::wait(d_weights);
        to_d_scores(d_weights, scores, queries);
        mask.apply(d_weights);
        WarpTile<T> weights = round_to<T>(scores), d_scores = round_to<T>(d_weights);
        Mma::begin(weights, d_scores);
        add_to_sum(0, weights, second);
        add_to_sum(1, d_scores, first);
        Mma::commit();
      } else {
        start_sum(0, scores, second);
      }
    } else {
      Mma::wait(scores);
      to_weights(scores, queries, scale);
      to_d_scores(d_weights, scores, queries);
      mask.apply(d_weights);
      start_sum(0, d_weights, second);
    }
    if constexpr (!kLeavesSumsRunning) {
      Mma::wait(sums_);
      release_stages(C::kSums);
    }
  }

  // product = owned[which] * transpose(streamed)
  __device__ __forceinline__ void start_product(WarpTile<float>& product, int which, const Operand& streamed) {
    Mma::begin();
#pragma unroll
    for (int n = 0; n < kWidth; ++n) {
      if constexpr (C::kOwnedInRegisters) {
        Mma::template multiply<kAsStored>(product, owned_[which][n], streamed[n], n > 0);
      } else {
        Mma::template multiply<kAsStored>(product, shared_.owned[index_][which][n], streamed[n], n > 0);
      }
    }
    Mma::commit();
  }

  // sums[which] += factors * streamed
  __device__ __forceinline__ void start_sum(int which, const WarpTile<float>& factors, const Operand& streamed) {
    WarpTile<T> rounded = round_to<T>(factors);
    Mma::begin(rounded);
    add_to_sum(which, rounded, streamed);
    Mma::commit();
  }

  __device__ __forceinline__ void add_to_sum(int which, const WarpTile<T>& rounded, const Operand& streamed) {
    if constexpr (C::kHopper && kWidth > 1) {
#pragma unroll
      for (int n = 0; n < kWidth; n += 2) {
        Mma::template multiply<kTransposed>(reinterpret_cast<WarpTile<float>(&)[2]>(sums_[which * kWidth + n]), rounded,
                                            reinterpret_cast<const Tile<T>(&)[2]>(streamed[n]), true);
      }
    } else {
#pragma unroll
      for (int n = 0; n < kWidth; ++n)
        Mma::template multiply<kTransposed>(sums_[which * kWidth + n], rounded, streamed[n], true);
    }
  }

  __device__ __forceinline__ auto statistics_at(int stage) const {
    if constexpr (C::kOwnsQueries) {
      return rows_;
    } else {
      return ColumnStatistics(shared_.statistics[stage]);
    }
  }

  // Completes the owned queries' statistics with the sums of out * d_out, and writes them for the later kernels.
  __device__ __forceinline__ void prepare_statistics(const OwnedTile& own) {
    const Side& side = p_.call.in.queries;
    Statistics statistics[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = token_of(own, i);
      if (token < side.tokens)
        statistics[i] = p_.call.statistics[(int64_t{own.row} * side.heads + own.head) * side.tokens + token];
    }

    pass_stages(index_);
    const Operand& out = shared_.stages[take_stage()];
    float2 sums[2] = {};
#pragma unroll
    for (int n = 0; n < kWidth; ++n) {
      const WarpTile<T> outs = load_own_rows(out[n]);
      const WarpTile<T> d_outs = C::kOwnedInRegisters ? owned_[0][n] : load_own_rows(shared_.owned[index_][0][n]);
      for_each_pair([&](int j, int i) {
        const float2 a = unpack<T>(outs.pair(j, i)), b = unpack<T>(d_outs.pair(j, i));
        sums[i] = {fmaf(a.x, b.x, sums[i].x), fmaf(a.y, b.y, sums[i].y)};
      });
    }
    Mma::publish();
    release_stages(1);
    pass_stages(C::kConsumers - 1 - index_);

    rows_.set(statistics, {warp_sum(sums[0].x + sums[0].y, 4), warp_sum(sums[1].x + sums[1].y, 4)});
    if (own.tile < side.summaries_per_row()) rows_.store(*p_.statistics_of(own.row, own.head, own.tile));
  }

  // Bit 8 i of `real` says whether the lane's token `i` is. Padding gets zeros.
  __device__ __forceinline__ void store_gradient(int which, void* gradient, float factor, const OwnedTile& own,
                                                 uint32_t real) const {
    const Side& side = p_.jobs.owned;
    const auto& sums = reinterpret_cast<const Fragment<float>(&)[4 * kWidth]>(sums_[which * kWidth]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = token_of(own, i);
      T* target = static_cast<T*>(gradient) + head_offset(p_.call.in, side, own.row, token, own.head);
      store_output(sums, i, real >> 8 * i & 1 ? factor : 0.f, token < side.tokens ? target : nullptr,
                   p_.call.in.head_size);
    }
  }

  // Stages are taken in turn, and released in the same order.
  __device__ __forceinline__ int take_stage() {
    const int stage = taken_.stage;
    shared_.cleaned[stage].wait(taken_.phase);
    taken_.advance(C::kStages);
    return stage;
  }

  __device__ __forceinline__ void release_stages(int count) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      shared_.stream.consumer_release({.stage = released_});
      released_ = next_stage(released_, C::kStages);
    }
  }

  __device__ __forceinline__ void pass_stages(int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) take_stage(), release_stages(1);
  }

  __device__ __forceinline__ static Task uniform_task(const Task& task) {
    const OwnedTile& own = task.own;
    return {{uniform(own.row), uniform(own.tile), uniform(own.head)},
            uniform(task.begin),
            uniform(task.end),
            uniform(task.steps)};
  }

  __device__ __forceinline__ static int token_of(const OwnedTile& own, int i) {
    return own.tile * kTile + warp_tile_row() + fragment_row(i);
  }

  __device__ __forceinline__ static WarpTile<T> load_own_rows(const Tile<T>& tile) {
    return load_warp_tile<kAsStored>(tile, warp_tile_row());
  }

  const GradientParams& p_;
  BackwardStorage<C>& shared_;
  const int index_;
  PipelineState taken_;
  int released_ = 0;
  WarpTile<float> sums_[C::kSums * kWidth];
  WarpTile<T> owned_[C::kOwned][kWidth];  // if kOwnedInRegisters
  RowStatistics rows_;                    // if kOwnsQueries
};

}  // namespace jax_ssm::flash_attention::backward
