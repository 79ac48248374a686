#include "ssd/sweep_carrier.cuh"
#include "ssd/sweep_loader.cuh"
#include "ssd/sweep_scorer.cuh"

namespace jax_ssm::ssd {
namespace {

// One warpgroup is both loader and scorer. Its copies run `ahead` of its scores, which run ahead of the carriers if
// there is a second stage.
template <typename T, int kSlices, bool kOutputs>
__global__ void __launch_bounds__((1 + kMaxCarriers) * kWarpgroup, 1)
    portable_sweep(const __grid_constant__ Pass pass) {
  const Work work(pass);
  const int role = warpgroup_id(), ahead = max(pass.stages - 2, 0);
  if (work.chunks < 0) return;
  const auto memory = SweepMemory<T, kSlices>::of(pass);
  memory.start(work.units);
  if (role > 0) {
    if (role <= work.units) carry<T, kSlices, MmaSync, kOutputs>(pass, work, role - 1);
  } else if (work.chunks > 0) {
    Loader<T, kSlices> loader(pass, work);
    PipelineState fetched, scored;
    for (int k = -ahead; k < work.chunks; ++k) {
      if (k + ahead < work.chunks) loader.fetch(k + ahead, fetched);
      ptx::commit_copies();
      fetched.advance(pass.stages);
      if (k < 0) continue;
      loader.weigh(k, scored.stage);
      wait_copies(ahead);
      meet_own_warpgroup();
      score<kOutputs, MmaSync>(work, memory, scored);
      scored.advance(pass.stages);
    }
    loader.finish();
  }
}

// The loader has a warpgroup of its own, because the scorer's fences would wait for its loads.
template <typename T, int kSlices, bool kOutputs>
__global__ void __launch_bounds__((2 + kMaxCarriers) * kWarpgroup, 1) hopper_sweep(const __grid_constant__ Pass pass) {
  using Mma = Wgmma;
  if constexpr (Mma::kAvailable && kSlices > 0) {
    const Work work(pass);
    const int role = warpgroup_id();
    if (work.chunks < 0) return;
    const auto memory = SweepMemory<T, kSlices>::of(pass);
    memory.start(work.units);
    PipelineState current;
    if (role == 0) {
      Mma::keep_registers<56>();
      if (work.chunks == 0) return;
      Loader<T, kSlices> loader(pass, work);
#pragma unroll 1
      for (int k = 0; k < work.chunks; ++k, current.advance(pass.stages)) {
        loader.fetch(k, current);
        memory.barriers().loaded[current.stage].arrive_after_copies();
        loader.weigh(k, current.stage);
        memory.barriers().loaded[current.stage].arrive();
      }
      loader.finish();
      ptx::commit_copies();
      ptx::wait_copies<0>();
    } else if (role == 1) {
      Mma::keep_registers<88>();
#pragma unroll 1
      for (int k = 0; k < work.chunks; ++k, current.advance(pass.stages)) {
        memory.barriers().loaded[current.stage].wait(current.phase);
        score<kOutputs, Mma>(work, memory, current);
      }
    } else {
      Mma::take_registers<184>();
      if (role - 2 < work.units) carry<T, kSlices, Mma, kOutputs>(pass, work, role - 2);
    }
  }
}

// The deepest pipeline that fits the card's shared memory.
template <typename T, int kSlices>
SweepMemory<T, kSlices> plan_memory(int units, const Device& device) {
  constexpr SweepMemory<T, kSlices> kPlans[] = {{2, kMaxStages, kMaxDepth}, {2, 2, 3}, {2, 2, 2}, {2, 1, 2}, {1, 1, 2}};
  for (auto plan : kPlans) {
    plan.carriers = std::min(plan.carriers, units);
    if (plan.bytes() <= device.shared_bytes) return plan;
  }
  throw std::runtime_error("the card has too little shared memory");
}

template <typename T, int kSlices, bool kOutputs>
void run_slices(Pass pass, const Device& device) {
  const SweepParams& params = pass.params;
  const auto memory = plan_memory<T, kSlices>(params.extents.units_per_group(), device);
  pass.carriers = memory.carriers, pass.stages = memory.stages, pass.depth = memory.depth;
  const int pieces =
      pass.summarizes ? params.pieces.slots_per_row : params.sequences.chunks_per_row(params.pieces.size);
  const int64_t jobs = int64_t{params.sequences.rows} * pieces * params.extents.groups * pass.blocks_per_group();
  const int last_wave = jobs % device.multiprocessors;
  const bool halves =
      !pass.summarizes && jobs > last_wave && last_wave <= std::min(device.multiprocessors / 2, params.halves.most);
  pass.jobs = jobs, pass.halved = halves ? last_wave : 0;
  if (pass.halved) clear({params.halves.flags, 1 + pass.halved * kMaxCarriers * 4}, device);
  const auto grid = [&](int others) -> Grid {
    return {jobs + pass.halved, (others + pass.carriers) * kWarpgroup, memory.bytes()};
  };
  if constexpr (sizeof(T) == 2) {
    if (device.hopper) return launch(hopper_sweep<T, kSlices, kOutputs>, grid(2), device, pass);
  }
  launch(portable_sweep<T, kSlices, kOutputs>, grid(1), device, pass);
}

void run(const SweepParams& params, bool summarizes, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    constexpr int kMost = slices_at_once(sizeof(T));
    const int slices = params.extents.n_slices();
    for (int first = 0; first < slices; first += kMost) {
      const Pass pass = {
          .params = params, .summarizes = summarizes, .first_slice = first, .last = first + kMost >= slices};
      if (first + kMost <= slices) {
        params.outputs ? run_slices<T, kMost, true>(pass, device) : run_slices<T, kMost, false>(pass, device);
      } else {
        params.outputs ? run_slices<T, 1, true>(pass, device) : run_slices<T, 1, false>(pass, device);
      }
    }
  });
}

}  // namespace

void sweep(const SweepParams& params, const Device& device) {
  if (params.pieces.states) {
    SweepParams summary = params;
    summary.outputs = summary.checkpoints = nullptr;
    summary.exact &= params.pieces.size < 16 * kChunk;  // past that, few of the borders between chunks end a piece
    run(summary, true, device);
    join_pieces(params, device);
  }
  const bool all_joined = params.pieces.states && !params.sequences.has_padding();
  if (params.outputs || params.checkpoints || !all_joined) run(params, false, device);
}

}  // namespace jax_ssm::ssd
