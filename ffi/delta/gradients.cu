// The gradients of q, k, beta and the decays, from what the two chunk scans of the backward pass have stored.
#include <algorithm>

#include "delta/gradients_consumer.cuh"
#include "delta/gradients_producer.cuh"

namespace jax_ssm::delta {
namespace {

template <typename T, typename Mma, int kSlices>
__device__ __forceinline__ void chunk_gradients(const GradientPass& pass) {
  if constexpr (Mma::kAvailable) {
    GradientControl& control = GradientMemory<T>{pass.token_stages, shared_memory()}.control();
    control.tokens.init(2 * kWarpgroup, kGradientConsumerThreads);
    control.states.init(kWarpgroup, kGradientConsumerThreads);
    Mma::publish();
    __syncthreads();
    if (const int role = warpgroup_id(); role == 2) {
      Mma::template keep_registers<56>();
      GradientProducer<T, Mma, kSlices>(pass).run();
    } else {
      Mma::template take_registers<224>();
      GradientConsumer<T, Mma, kSlices>(pass, role).run();
    }
  }
}

// On wgmma, for 16-bit types.
//
// Grid: a block for each multiprocessor. It takes jobs in turn, and a job is one chunk of one group.
// Warps: warpgroup 0 accumulates dq and warpgroup 1 dk, over the group's head slices. Warpgroup 2 is the producer, and
//   runs ahead from one job into the next.
// Shared memory: GradientMemory, which has one pipeline of token stages and one of state stages.
template <typename T, int kSlices>
__global__ void __launch_bounds__(kGradientThreads, 1)
    delta_chunk_gradients_sm90(const __grid_constant__ GradientPass pass) {
  chunk_gradients<T, Wgmma, kSlices>(pass);
}

// The same grid, warps and shared memory on mma.sync, for cards other than Hopper and for float32.
template <typename T, int kSlices>
__global__ void __launch_bounds__(kGradientThreads, 1)
    delta_chunk_gradients_sm80(const __grid_constant__ GradientPass pass) {
  chunk_gradients<T, MmaSync, kSlices>(pass);
}

// Fills shared memory with stages, so that both pipelines reach about equally far ahead.
template <typename T>
void add_stages(GradientPass& pass, bool keeps_vectors, int shared_bytes) {
  const auto add = [&](int tokens, int states) {
    tokens += pass.token_stages, states += pass.state_stages;
    if (tokens > kMaxTokenStages || states > kMaxStateStages) return false;
    if (GradientMemory<T>{tokens}.bytes(states, keeps_vectors) > shared_bytes) return false;
    pass.token_stages = tokens, pass.state_stages = states;
    return true;
  };
  const auto states_lead = [&] { return pass.state_stages >= pass.token_stages * pass.params.extents.n_slices(); };
  while ((states_lead() && add(1, 0)) || add(0, 1)) continue;
}

template <typename T, typename Mma, int kSlices>
void launch_gradients(void (*kernel)(GradientPass), GradientPass pass, const Device& device) {
  add_stages<T>(pass, kKeepsVectors<Mma, kSlices>, device.shared_bytes);
  const int bytes = GradientMemory<T>{pass.token_stages}.bytes(pass.state_stages, kKeepsVectors<Mma, kSlices>);
  launch(kernel, {std::min(pass.jobs, device.multiprocessors), kGradientThreads, bytes}, device, pass);
}

template <typename T, int kSlices>
void launch_for_card(const GradientPass& pass, const Device& device) {
  if constexpr (sizeof(T) == 2) {
    if (device.hopper) return launch_gradients<T, Wgmma, kSlices>(delta_chunk_gradients_sm90<T, kSlices>, pass, device);
  }
  launch_gradients<T, MmaSync, kSlices>(delta_chunk_gradients_sm80<T, kSlices>, pass, device);
}

}  // namespace

void gradients(const GradientParams& params, const Device& device) {
  const int64_t jobs = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(kChunk) * params.extents.groups;
  if (jobs > INT_MAX) throw std::length_error("the call has more than 2^31 chunks of groups; split the batch");
  const GradientPass pass = {params, static_cast<int>(jobs), 1, 1, params.scale == 0.f ? 0.f : 1.f / params.scale};
  dispatch(params.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (params.extents.n_slices() <= kFewSlices) return launch_for_card<T, kFewSlices>(pass, device);
    }
    launch_for_card<T, kMostSlices>(pass, device);
  });
}

}  // namespace jax_ssm::delta
