#include "ssd/gradients_across.cuh"
#include "ssd/gradients_within.cuh"

namespace jax_ssm::ssd {
namespace {

// A chunk's number that no sequence uses still has its terms in the sum for D.
__device__ void clear_d_skip(const GradientParams& params, const GradientWork& work) {
  if (!params.d_skip || work.part > 0) return;
  for (int unit = work.first_unit + threadIdx.x / kTile; unit < work.first_unit + work.units;
       unit += kGradientThreads / kTile) {
    const int row = threadIdx.x % kTile;
    if (params.skip_per_channel) {
      if (float* target = d_skip_of_row(params, work.number, unit, row)) *target = 0.f;
    } else if (row == 0) {
      params.d_skip[int64_t{work.number} * params.extents.heads * params.extents.p_slices() + unit] = 0.f;
    }
  }
}

template <typename T, typename Mma>
__global__ void __launch_bounds__(kGradientThreads, 1) gradients_kernel(const __grid_constant__ GradientPass pass) {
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

}  // namespace

void compute_gradients(const GradientParams& params, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    GradientMemory<T> memory = {kMaxGradientStages};
    while (memory.stages > 1 && memory.bytes() > device.shared_bytes) --memory.stages;
    const GradientPass pass = {params, memory.stages, ceil_div(params.extents.n_slices(), GradientStage<T>::kSlices)};
    const int64_t chunks = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(kChunk);
    const Grid grid = {chunks * params.extents.groups * params.splits * pass.parts, kGradientThreads, memory.bytes()};
    if constexpr (sizeof(T) == 2) {
      if (device.hopper) return launch(gradients_kernel<T, Wgmma>, grid, device, pass);
    }
    launch(gradients_kernel<T, MmaSync>, grid, device, pass);
  });
}

}  // namespace jax_ssm::ssd
