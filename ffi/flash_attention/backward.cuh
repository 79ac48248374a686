// The backward pass of attention. One kernel computes d_q, and a second d_k and d_v, so no two blocks add to the same
// element. Heads of more than 128 features take a kernel for each of the three, since two sums would not fit in
// registers.
//
// Grid: one persistent block for each multiprocessor. A block takes jobs from a queue until none is left.
//
// Warps: a producer warpgroup, which has a loader and three cleaners, and two consumer warpgroups. With mma.sync and
// heads of more than 64 features there is one consumer. Each consumer owns 64 tokens and their gradients.
//
// Shared memory: the consumers' owned operands, and a pipeline with as many stages as fit. A stage holds one operand
// of 64 streamed tokens.
#pragma once

#include "common/launch.cuh"
#include "flash_attention/backward_consumer.cuh"
#include "flash_attention/backward_producer.cuh"

namespace jax_ssm::flash_attention::backward {

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1) flash_attention_backward(const __grid_constant__ GradientParams p) {
  using Mma = typename C::Mma;
  if constexpr (Mma::kAvailable) {
    auto& shared = *reinterpret_cast<BackwardStorage<C>*>(shared_memory());
    shared.job.init(Loader<C>::kCommits, C::kConsumers * kWarpgroup);
    shared.stream.init(Loader<C>::kCommits, C::kConsumers * kWarpgroup);
    if (threadIdx.x < C::kStages) shared.cleaned[threadIdx.x].init(32 * kCleanerWarps);
    Mma::publish();
    __syncthreads();
    if (const int role = warpgroup_id(); role == 0) {
      Mma::template keep_registers<40>();
      if (warp_id() == 0) {
        Loader<C>(p, shared).run();
      } else {
        clean(shared);
      }
    } else {
      Mma::template take_registers<232>();
      Consumer<C>(p, shared, role - 1).run();
    }
  }
}

inline Source source_of(const void* data, const Inputs& in, const Side& side, const Device& device) {
  if (!device.hopper) return {.data = data};
  const int64_t token = int64_t{side.heads} * in.head_size, row = side.tokens * token;
  return {make_tensor_map(data, in.head_size,
                          {{side.heads, in.head_size, 1}, {side.tokens, token, kTile}, {in.rows, row, 1}}, device),
          data};
}

template <typename Mma, typename T, int kWidth>
void start_kernels(const BackwardParams& p, const Device& device) {
  using enum Gradients;
  constexpr int kConsumers = Config<Mma, T, kWidth, kQueries>::kConsumers;
  const Inputs& in = p.in;
  const Jobs of_queries = Jobs::of(p, true, kConsumers), of_keys = Jobs::of(p, false, kConsumers);
  queue_jobs(of_queries, of_keys, device);

  GradientParams params = {.q = source_of(in.q, in, in.queries, device),
                           .k = source_of(in.k, in, in.keys, device),
                           .v = source_of(in.v, in, in.keys, device),
                           .out = source_of(p.out, in, in.queries, device),
                           .d_out = source_of(p.d_out, in, in.queries, device),
                           .call = p};
  const auto start_kernel = [&]<Gradients kGradients>(int counter) {
    using C = Config<Mma, T, kWidth, kGradients>;
    static_assert(sizeof(BackwardStorage<C>) <= C::kSharedBytes);
    params.jobs = C::kOwnsQueries ? of_queries : of_keys;
    params.job_counter = p.job_counters + counter;
    const int64_t blocks = std::min<int64_t>(params.jobs.count(), device.multiprocessors);
    launch(flash_attention_backward<C>, {blocks, C::kThreads, sizeof(BackwardStorage<C>)}, device, params);
  };
  start_kernel.template operator()<kQueries>(0);
  if constexpr (kWidth <= 2) {
    start_kernel.template operator()<kKeysAndValues>(1);
  } else {
    start_kernel.template operator()<kValues>(1);
    start_kernel.template operator()<kKeys>(2);
  }
}

template <typename Mma>
void start(const BackwardParams& p, const Device& device) {
  if (int64_t{p.in.rows} * p.in.queries.heads * p.in.keys.summaries_per_row() > INT_MAX) {
    throw std::length_error("the call has more than 2^31 tiles; split the batch");
  }
  dispatch_heads(p.in, [&]<typename T, int kWidth>() { start_kernels<Mma, T, kWidth>(p, device); });
}

}  // namespace jax_ssm::flash_attention::backward
