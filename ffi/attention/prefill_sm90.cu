// Prefill on Hopper with wgmma, after Shah and others, "FlashAttention-3".
//
// Grid: one persistent block for each multiprocessor. A block takes jobs from a counter until none is left. A job is
// 128 queries of one row and group, which go through their keys in tiles of 128, or of 80 for heads of over 128.
//
// Warps: a producer warpgroup (prefill_producer.cuh), and two consumer warpgroups (prefill_consumer.cuh).
//
// Shared memory: four pipelines, of jobs, queries, keys and values. That is 144 KiB for heads of up to 64 features, and
// 224 KiB for larger ones.
#include <algorithm>

#include "attention/prefill_consumer.cuh"
#include "attention/prefill_producer.cuh"
#include "common/launch.cuh"

namespace jax_ssm::attention {
namespace prefill {
namespace {

constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kRegisters = (kConsumers + 1) * 168;  // that one thread of each warpgroup has at the launch, together

template <typename S>
__global__ void __launch_bounds__(kThreads, 1) attention_prefill_sm90(const __grid_constant__ Params p) {
  if constexpr (Wgmma::kAvailable && S::kWidth > 0) {
    auto& shared = *reinterpret_cast<SharedStorage<S>*>(shared_memory());
    shared.job_pipeline.init(1, kConsumerWarps);
    shared.query_pipeline.init(kWarpgroup, kConsumerWarps);
    for (auto& pipeline : shared.pipelines) pipeline.init(kWarpgroup, kConsumerWarps);
    __syncthreads();
    if (const int role = warpgroup_id(); role == 0) {
      Wgmma::keep_registers<kRegisters - kConsumers * S::kConsumerRegisters>();
      Producer<S>(p, shared).run();
    } else {
      Wgmma::take_registers<S::kConsumerRegisters>();
      Consumer<S>(p, shared, role - 1).run();
    }
  }
}

template <typename S>
AttentionKernel kernel_of() {
  static_assert(sizeof(SharedStorage<S>) <= 227 * 1024);
  const auto start = [](const Params& p, const Device& device) {
    const int64_t blocks = std::min<int64_t>(p.query_tiles(kQueries) * p.groups, device.multiprocessors);
    launch(attention_prefill_sm90<S>, {blocks, kThreads, sizeof(SharedStorage<S>)}, device, p);
  };
  return {start, {kQueries, S::kKeys}};
}

template <typename T>
AttentionKernel of_type(int head_size) {
  if (head_size <= kTile) return kernel_of<Shape<T, 1>>();
  return head_size <= 2 * kTile ? kernel_of<Shape<T, 2>>() : kernel_of<Shape<T, 4>>();
}

}  // namespace
}  // namespace prefill

AttentionKernel prefill_kernel(const Params& p) {
  return (p.cache.dtype == DType::kBfloat16 ? prefill::of_type<bfloat16> : prefill::of_type<float16>)(p.head_size);
}

}  // namespace jax_ssm::attention
