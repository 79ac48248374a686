// Adds up a lone row's parts without a second kernel, where the blocks that share a group are a cluster. Each sends its
// part of query i to the inbox of the cluster's block i.
#pragma once

#include "attention/softmax.cuh"
#include "common/ptx/cluster.cuh"

namespace jax_ssm::attention {

template <int kHeadSize>
class Inbox {
 public:
  __device__ __forceinline__ void send(const Partial& part, int team, int number, int feature) {
    SharedSums<kHeadSize>* target = ptx::in_block(parts_ + team, number);
    if (feature == 0) target->top_and_total = {part.top, part.total};
    store_features<false>(part.sums, target->sums, DType::kFloat32, feature);
  }

  // Once all parts have come, the whole block writes the output of query `number`.
  template <typename T, int kThreads>
  __device__ __forceinline__ void write(const Params& p, int group, int number) const {
    const float2 own = lane_id() < p.partials.teams ? parts_[lane_id()].top_and_total : float2{-INFINITY, 0.f};
    const float top = warp_max(own.x), weight = ptx::exp2(own.x - baseline(top)), total = warp_sum(weight * own.y);
    const Query query(p, group, number);
    const float factor = output_factor(p, query.head, cache_group(p, group), top, total);
    T* out = static_cast<T*>(p.out) + output_offset(p, 0, query.token * p.heads() + query.head, 0);
#pragma unroll 1
    for (int feature = threadIdx.x; feature < kHeadSize; feature += kThreads) {
      float sum = 0.f;
#pragma unroll
      for (int team = 0; team < kMostClusterBlocks; ++team) {
        const float share = __shfl_sync(~0u, weight, team);
        if (team < p.partials.teams) sum += share * parts_[team].sums[feature];
      }
      if (feature < p.head_size) out[feature] = T(total == 0.f ? 0.f : sum * factor);
    }
  }

 private:
  SharedSums<kHeadSize> parts_[kMostClusterBlocks];
};

}  // namespace jax_ssm::attention
