// Merges the splits of a single row without a second kernel. The blocks of one group form a cluster. Each block writes
// its partial result for query i to the shared memory of the cluster's block i, which then merges that query.
#pragma once

#include "attention/softmax.cuh"
#include "common/ptx/cluster.cuh"

namespace jax_ssm::attention {

// One query's partial results, one from each split.
template <int kHeadSize>
class StagingBuffer {
 public:
  __device__ __forceinline__ void send(const Partial& part, int split, int number, int feature) {
    SharedAccumulator<kHeadSize>* target = ptx::in_block(parts_ + split, number);
    if (feature == 0) target->max_and_total = {part.max_logit, part.total};
    store_features<false>(part.sums, target->sums, DType::kFloat32, feature);
  }

  // Writes the output of query `number`. The whole block calls it, after the cluster's barrier.
  template <typename T, int kThreads>
  __device__ __forceinline__ void merge(const Params& p, int group, int number) const {
    const float2 own = lane_id() < p.partials.splits ? parts_[lane_id()].max_and_total : float2{-INFINITY, 0.f};
    const float max_logit = warp_max(own.x), weight = ptx::exp2(own.x - baseline(max_logit)),
                total = warp_sum(weight * own.y);
    const Query query(p, group, number);
    const float factor = output_factor(p, query.head, cache_group(p, group), max_logit, total);
    T* out = static_cast<T*>(p.out) + flat(query.token * p.heads() + query.head, p.head_size, 0);
#pragma unroll 1
    for (int feature = threadIdx.x; feature < kHeadSize; feature += kThreads) {
      float sum = 0.f;
#pragma unroll
      for (int split = 0; split < kMostClusterBlocks; ++split) {
        const float its_weight = __shfl_sync(~0u, weight, split);
        if (split < p.partials.splits) sum += its_weight * parts_[split].sums[feature];
      }
      if (feature < p.head_size) out[feature] = T(total == 0.f ? 0.f : sum * factor);
    }
  }

 private:
  SharedAccumulator<kHeadSize> parts_[kMostClusterBlocks];
};

}  // namespace jax_ssm::attention
