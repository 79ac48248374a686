// The gradients of B, C, D and the decays, from the states that the two chunk scans of the backward pass have stored.
#include "ssd/gradients_across.cuh"
#include "ssd/gradients_producer.cuh"
#include "ssd/gradients_within.cuh"

namespace jax_ssm::ssd {
namespace {

// The whole block calls this first, and goes on if it returns true. The caller sums d_skip over all chunks, so a chunk
// that no sequence uses must write zeros.
template <typename T, typename Mma>
__device__ __forceinline__ bool start(const GradientPass& pass) {
  const GradientParams& params = pass.params;
  const GradientWork work(pass, GradientStage<T>::kSpan);
  if (work.chunk.unused()) {
    const int row = threadIdx.x % kTile;
    for (int k = threadIdx.x / kTile; work.d_skip && k < work.head_slices; k += blockDim.x / kTile) {
      if (!params.skip_per_channel) {
        if (row == 0) work.d_skip[work.first_head_slice + k] = 0.f;
      } else if (float* target = work.d_skip_of_row(params.extents, k, row)) {
        *target = 0.f;
      }
    }
    return false;
  }
  GradientMemory<T>& memory = GradientMemory<T>::get();
  if (threadIdx.x == 0) memory.work = work;
  memory.pipeline.init(GradientProducer<T, Mma>::kCommits, kGradientConsumerThreads);
  Mma::publish();
  __syncthreads();
  return true;
}

// On wgmma, for 16-bit types.
//
// Grid: a block for each span, group, head split, part of `n` and chunk of the span. It loops over its head slices.
//   Partners are a cluster, only so that they run at the same time and find each other's tiles in L2. A shared address
//   then has the block's rank in its high bits, which matrix_descriptor() lets into the offset of the next 64 columns.
//   So no product here may be wider than one tile.
// Warps: warpgroups 0 and 1 are the far and the near side, which accumulate d_C and d_B. Warpgroup 2 accumulates the
//   gradient of G = C * transpose(B), which those two multiply into theirs in the epilogue. Warpgroup 3 is the
//   producer.
// Shared memory: GradientMemory, with three stages.
template <typename T>
__global__ void __launch_bounds__(kGradientConsumerThreads + kWarpgroup, 1)
    ssd_chunk_gradients_sm90(const __grid_constant__ GradientPass pass) {
  using Mma = Wgmma;
  if constexpr (Mma::kAvailable && sizeof(T) == 2) {
    if (!start<T, Mma>(pass)) return;
    if (const int role = warpgroup_id(); role == 0) {
      Mma::take_registers<192>();
      SideConsumer<T, Mma, true>(pass).run();
    } else if (role == 1) {
      Mma::take_registers<160>();
      SideConsumer<T, Mma, false>(pass).run();
    } else if (role == 2) {
      Mma::keep_registers<112>();
      sum_within<T, Mma>(pass, [] {});
    } else {
      Mma::keep_registers<48>();
      GradientProducer<T, Mma> producer(pass);
#pragma unroll 1
      while (!producer.done()) producer.produce();
      producer.finish();
    }
  }
}

// On mma.sync, for cards other than Hopper and for float32.
//
// Grid: as for ssd_chunk_gradients_sm90, without clusters.
// Warps: likewise, but warpgroup 2 is also the producer.
// Shared memory: GradientMemory, with as many stages as fit.
template <typename T>
__global__ void __launch_bounds__(kGradientConsumerThreads, 1)
    ssd_chunk_gradients_sm80(const __grid_constant__ GradientPass pass) {
  if (!start<T, MmaSync>(pass)) return;
  if (const int role = warpgroup_id(); role == 0) {
    SideConsumer<T, MmaSync, true>(pass).run();
  } else if (role == 1) {
    SideConsumer<T, MmaSync, false>(pass).run();
  } else {
    GradientProducer<T, MmaSync> producer(pass);
    int calls = pass.stages;  // before the first item, and then one before each
    sum_within<T, MmaSync>(pass, [&] {
#pragma unroll 1
      for (; calls > 0; --calls) producer.produce();
      calls = 1;
    });
    producer.finish();
  }
}

}  // namespace

void compute_gradients(const GradientParams& params, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    constexpr int kSpan = GradientStage<T>::kSpan;
    int stages = kMaxGradientStages;
    while (stages > 1 && GradientMemory<T>::bytes(stages) > device.shared_bytes) --stages;
    GradientPass pass = {params, stages, ceil_div(params.extents.n_slices(), GradientStage<T>::kSlices)};
    const int64_t spans = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(kSpan * kChunk);
    Grid grid = {spans * params.extents.groups * params.head_splits * pass.parts * kSpan, kGradientConsumerThreads,
                 GradientMemory<T>::bytes(stages)};
    if constexpr (sizeof(T) == 2) {
      if (device.hopper) {
        const Extents& extents = params.extents;
        const int64_t slice = int64_t{extents.p} * kTile;
        for (int side = 0; side < 2; ++side) {
          pass.checkpoints[side] = make_tensor_map(params.checkpoints[side], kTile,
                                                   {{extents.p, kTile, kTile},
                                                    {extents.n_slices(), slice, 1},
                                                    {spans * extents.heads, slice * extents.n_slices(), 1}},
                                                   device);
        }
        grid.threads += kWarpgroup, grid.cluster_blocks = kSpan;
        return launch(ssd_chunk_gradients_sm90<T>, grid, device, pass);
      }
    }
    launch(ssd_chunk_gradients_sm80<T>, grid, device, pass);
  });
}

}  // namespace jax_ssm::ssd
