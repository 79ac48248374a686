// The gradients of B, C, D and the decays, from the states that the two chunk scans of the backward pass have stored.
#include "ssd/gradients_across.cuh"
#include "ssd/gradients_within.cuh"

namespace jax_ssm::ssd {
namespace {

// The caller sums d_skip over all chunks, so a chunk that no sequence uses must write zeros.
__device__ void clear_d_skip(const GradientParams& params, const GradientWork& work) {
  if (!params.d_skip || work.part > 0) return;
  for (int head_slice = work.first_head_slice + threadIdx.x / kTile;
       head_slice < work.first_head_slice + work.head_slices; head_slice += kGradientThreads / kTile) {
    const int row = threadIdx.x % kTile;
    if (params.skip_per_channel) {
      if (float* target = d_skip_of_row(params, work.number, head_slice, row)) *target = 0.f;
    } else if (row == 0) {
      params.d_skip[int64_t{work.number} * params.extents.heads * params.extents.p_slices() + head_slice] = 0.f;
    }
  }
}

template <typename T, typename Mma>
__device__ __forceinline__ void chunk_gradients(const GradientPass& pass) {
  if constexpr (Mma::kAvailable) {
    const GradientWork work(pass);
    if (work.chunk.unused()) return clear_d_skip(pass.params, work);
    if (const int role = warpgroup_id(); role == 2) {
      Mma::template keep_registers<152>();
      sum_within<T, Mma>(pass, work);
    } else {
      Mma::template take_registers<176>();
      sum_across<T, Mma>(pass, work, role);
    }
  }
}

// On wgmma, for 16-bit types.
//
// Grid: a block for each chunk, group, head split and part of `n`. It loops over its head slices.
// Warps: warpgroup 0 accumulates d_C and warpgroup 1 d_B, as far as they pass through the states. Warpgroup 2
//   accumulates the gradient of G = C * transpose(B), which the other two multiply into theirs in the epilogue. There
//   is no producer: each warpgroup copies a part of each stage.
// Shared memory: GradientMemory, with up to four stages.
template <typename T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    ssd_chunk_gradients_sm90(const __grid_constant__ GradientPass pass) {
  chunk_gradients<T, Wgmma>(pass);
}

// The same grid, warps and shared memory on mma.sync, for cards other than Hopper and for float32.
template <typename T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    ssd_chunk_gradients_sm80(const __grid_constant__ GradientPass pass) {
  chunk_gradients<T, MmaSync>(pass);
}

}  // namespace

void compute_gradients(const GradientParams& params, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    GradientMemory<T> memory = {kMaxGradientStages};
    while (memory.stages > 1 && memory.bytes() > device.shared_bytes) --memory.stages;
    const GradientPass pass = {params, memory.stages, ceil_div(params.extents.n_slices(), GradientStage<T>::kSlices)};
    const int64_t chunks = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(kChunk);
    const Grid grid = {chunks * params.extents.groups * params.head_splits * pass.parts, kGradientThreads,
                       memory.bytes()};
    if constexpr (sizeof(T) == 2) {
      if (device.hopper) return launch(ssd_chunk_gradients_sm90<T>, grid, device, pass);
    }
    launch(ssd_chunk_gradients_sm80<T>, grid, device, pass);
  });
}

}  // namespace jax_ssm::ssd
