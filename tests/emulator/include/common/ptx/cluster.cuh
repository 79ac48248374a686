// Stands in for ffi/common/ptx/cluster.cuh. Blocks run one after another, so the emulated card has no clusters.
#pragma once

namespace jax_ssm::ptx {

constexpr bool kHasClusters = false;

void cluster_arrive();
void cluster_wait();
void cluster_announce();

template <typename T>
T* in_block(T* shared, int rank);

}  // namespace jax_ssm::ptx
