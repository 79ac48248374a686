// The forward pass on Hopper, after Shah and others, "FlashAttention-3".
//
// Grid: one persistent block for each multiprocessor, which takes tiles of queries from a counter. A tile has 64 rows
// for each consumer. Its rows are as many heads of one group as divide evenly, so that it spans few tokens.
//
// Warps: a producer warpgroup (forward_producer.cuh), and two consumer warpgroups (forward_consumer.cuh), or three for
// heads of up to 64 features.
//
// Shared memory: four pipelines, of jobs, queries, keys and values, and for heads of up to 128 features a panel for
// each consumer's output. That is 190 to 227 KiB.
#include <bit>

#include "common/launch.cuh"
#include "flash_attention/forward_consumer.cuh"
#include "flash_attention/forward_producer.cuh"

namespace jax_ssm::flash_attention {
namespace forward {
namespace {

template <typename S>
__global__ void __launch_bounds__((S::kConsumers + 1) * kWarpgroup, 1)
    flash_attention_forward_sm90(const __grid_constant__ HopperParams p) {
  if constexpr (Wgmma::kAvailable && S::kWidth > 0) {
    constexpr int kConsumerWarps = 4 * S::kConsumers;
    auto& shared = *reinterpret_cast<SharedStorage<S>*>(shared_memory());
    shared.job_pipeline.init(32, 32 * (kConsumerWarps + 2));
    shared.query_pipeline.init(1, kWarpgroup);
    shared.key_pipeline.init(32, 32 * kConsumerWarps);
    shared.value_pipeline.init(1, kConsumerWarps);
    if (threadIdx.x == 0) shared.padded_values.init(1);
    ptx::fence_async_proxy();
    __syncthreads();
    if (const int role = warpgroup_id(); role == 0) {
      Wgmma::keep_registers<S::kConsumers == 2 ? 40 : 32>();
      produce(p, shared);
    } else {
      Wgmma::take_registers<S::kConsumers == 2 ? 232 : 160>();
      Consumer<S>(p, shared, role - 1).run();
    }
  }
}

template <typename S>
void start(const ForwardParams& params, const Device& device) {
  static_assert(sizeof(SharedStorage<S>) <= 227 * 1024);
  const Inputs& in = params.in;
  const int head_bits = std::countr_zero(uint32_t(in.heads_per_group() | kTile));
  const int heads = 1 << head_bits, tokens = kTile / heads;
  const int64_t stride = int64_t{in.queries.heads} * in.head_size;
  const HopperParams p = {params,
                          make_tensor_map(in.q, in.head_size,
                                          {{in.queries.heads, in.head_size, heads},
                                           {in.queries.tokens, stride, tokens},
                                           {in.rows, in.queries.tokens * stride, 1}},
                                          device),
                          TokenMap::of(in.k, in, in.keys, S::kKeys, 1, device),
                          TokenMap::of(in.v, in, in.keys, S::kKeys, 1, device),
                          TileOrder(in, S::kConsumers * tokens, heads),
                          Scale(in.scale),
                          head_bits};
  const int blocks = std::min<int>(p.order.size(), device.multiprocessors);
  launch(flash_attention_forward_sm90<S>, {blocks, (S::kConsumers + 1) * kWarpgroup, sizeof(SharedStorage<S>)}, device,
         p);
}

}  // namespace
}  // namespace forward

void forward_sm90(const ForwardParams& params, const Device& device) {
  dispatch_heads(params.in,
                 [&]<typename T, int kWidth>() { forward::start<forward::Shape<T, kWidth>>(params, device); });
}

}  // namespace jax_ssm::flash_attention
