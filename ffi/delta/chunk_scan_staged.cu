// The chunk scan on Hopper, for 16-bit types and up to two slices of `n`. docs/kernels/delta.md describes it.
#include <algorithm>

#include "delta/chunk_scan_consumer.cuh"

namespace jax_ssm::delta {
namespace {

// When the consumers release a stage, stores the outputs that they left in it, and refills it. A thread overwrites only
// the outputs that it has itself stored.
template <typename T, int kSlices>
__device__ __forceinline__ void produce_chunks(const StagedPass& pass, const ScanWork& work) {
  auto& memory = ScanMemory<T, kSlices>::get();
  const TileMover<T> mover(work);
  const BlockSlices slices(work);
  const Extents& extents = work.problem.extents;
  const int columns[] = {keep_in_register(slices.first.column(extents)), keep_in_register(slices.last.column(extents))};
  PipelineState current;
#pragma unroll 1
  for (int k = 0; k < work.chunks + pass.stages; ++k, current.advance(pass.stages)) {
    ScanStage<T, kSlices>& stage = memory.stage(pass, current);
    const bool fetches = k < work.chunks, stores = k >= pass.stages;
    const Rows fetched = fetches ? work.rows(k) : Rows{}, stored = stores ? work.rows(k - pass.stages) : Rows{};
    memory.pipeline.producer_acquire(current);
    if (fetches) {
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        mover.fetch_slice(stage.keys[s], work.problem.keys, s, fetched);
        if (work.scan.reads_queries()) mover.fetch_slice(stage.queries[s], work.problem.queries, s, fetched);
      }
#pragma unroll 1
      for (int i = 0; i < slices.heads(); ++i) {
        const uint32_t record = work.record(k, slices.first.head + i);
        mover.fetch_factors(stage.head(i).factors, record);
        mover.fetch_inverse(stage.head(i).inverse, record);
      }
      memory.loaded[current.stage].arrive_after_copies();
    }
#pragma unroll
    for (int consumer = 0; consumer < kScanConsumers; ++consumer) {
      if (consumer >= work.head_slices) continue;
      if (stores) mover.store_outputs(stage.tokens[consumer], columns[consumer], stored);
      if (fetches) mover.fetch_inputs(stage.tokens[consumer], columns[consumer], fetched);
    }
    if (fetches) memory.pipeline.producer_commit_after_copies(current);
  }
}

// Adds the weights and scores of each head to a stage that is loaded, and commits it. Scorers take chunks in turn.
template <typename T, int kSlices, bool kScores>
__device__ __forceinline__ void score_chunks(const StagedPass& pass, const ScanWork& work, int scorer) {
  using Mma = Wgmma;
  auto& memory = ScanMemory<T, kSlices>::get();
  const BlockSlices slices(work);
  const int weighed = threadIdx.x % kWarpgroup / kChunk;
  PipelineState current;
#pragma unroll 1
  for (int k = 0; k < work.chunks; ++k, current.advance(pass.stages)) {
    if (pass.consumers == 1 && k % 2 != scorer) continue;
    ScanStage<T, kSlices>& stage = memory.stage(pass, current);
    memory.loaded[current.stage].wait(current.phase);
    Mma::publish();
    WarpTile<float> g;
    if constexpr (kScores) {
      Mma::begin();
#pragma unroll
      for (int s = 0; s < kSlices; ++s) Mma::multiply<kAsStored>(g, stage.queries[s], stage.keys[s], s > 0);
      Mma::commit();
    }
    if (weighed < slices.heads()) {
      weigh(stage.head(weighed).weights, stage.head(weighed).factors, threadIdx.x % kChunk, work);
    }
    if constexpr (kScores) {
      QueryNorms norms;
      if (work.problem.normalize) {
#pragma unroll
        for (int i = 0; i < 4 * kSlices; ++i) {
          norms.add(load_fragment<kAsStored>(stage.queries[i / 4], warp_tile_row(), 16 * (i % 4)));
        }
      }
      const float2 scales = norms.scales(work.problem);
      sync_warpgroup();
      Mma::wait(g);
#pragma unroll 1
      for (int i = 0; i < slices.heads(); ++i) write_scores(stage.head(i).scores, stage.head(i).weights, g, scales);
      Mma::publish();
      memory.pipeline.producer_commit(current);
      keep_query_scales(work, k, slices.first, scales);
      if (slices.heads() > 1) keep_query_scales(work, k, slices.last, scales);
    } else {
      memory.pipeline.producer_commit(current);
    }
  }
}

// Grid: a block for each scan, sequence, group, and one or two of the group's head slices.
// Warps: warpgroup 0 is the producer, which does all copies but those of states. Warpgroup 1 is a scorer. They are
//   apart because the scorer's fences would wait for the producer's loads. Warpgroup 2 is a consumer. Warpgroup 3 is
//   a second consumer or, since one consumer alone is faster than one scorer, a second scorer.
// Shared memory: ScanMemory, with as many stages as fit.
template <typename T, int kSlices>
__global__ void __launch_bounds__((2 + kScanConsumers) * kWarpgroup, 1)
    delta_chunk_scan_sm90(const __grid_constant__ StagedPass pass) {
  if constexpr (Wgmma::kAvailable && kSlices > 0) {
    const ScanWork work(pass.params, pass.consumers);
    auto& memory = ScanMemory<T, kSlices>::get();
    memory.pipeline.init(2 * kWarpgroup, work.head_slices * kWarpgroup);
    if (threadIdx.x < kMaxScanStages) memory.loaded[threadIdx.x].init(kWarpgroup);
    __syncthreads();
    if (const int role = warpgroup_id(); role == 0) {
      Wgmma::keep_registers<48>();
      produce_chunks<T, kSlices>(pass, work);
    } else if (role == 1 || role - 2 == pass.consumers) {
      Wgmma::keep_registers<64>();
      work.scan.reads_queries() ? score_chunks<T, kSlices, true>(pass, work, role / 2)
                                : score_chunks<T, kSlices, false>(pass, work, role / 2);
    } else {
      Wgmma::take_registers<200>();
      if (role - 2 >= work.head_slices) return;
      switch (work.scan.yield) {
        case Yield::kOutputs:
          return consume_chunks<T, kSlices, Yield::kOutputs>(pass, work, role - 2);
        case Yield::kResiduals:
          return consume_chunks<T, kSlices, Yield::kResiduals>(pass, work, role - 2);
        case Yield::kGradients:
          return consume_chunks<T, kSlices, Yield::kGradients>(pass, work, role - 2);
      }
    }
  }
}

template <typename T, int kSlices>
void run_staged(const ScanParams& params, const Device& device) {
  const Extents& extents = params.problem.extents;
  const bool few = ScanWork::blocks(params, 1) <= device.multiprocessors;
  const int consumers = few ? 1 : std::min(kScanConsumers, extents.head_slices_per_group());
  const int heads = extents.p_slices() % 2 && extents.heads_per_group() > 1 ? consumers : 1;
  const int fixed_bytes = sizeof(ScanMemory<T, kSlices>);
  const int stage_bytes = sizeof(ScanStage<T, kSlices>) + heads * sizeof(HeadStage<T>);
  const int stages = std::min(kMaxScanStages, (device.shared_bytes - fixed_bytes) / stage_bytes);
  launch(delta_chunk_scan_sm90<T, kSlices>,
         {ScanWork::blocks(params, consumers), (2 + kScanConsumers) * kWarpgroup, fixed_bytes + stages * stage_bytes},
         device, {params, consumers, stages, stage_bytes});
}

}  // namespace

void staged_chunk_scan(const ScanParams& params, const Device& device) {
  dispatch(params.problem.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      params.problem.extents.n_slices() == 1 ? run_staged<T, 1>(params, device) : run_staged<T, 2>(params, device);
    }
  });
}

}  // namespace jax_ssm::delta
