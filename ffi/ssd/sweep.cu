#include "ssd/sweep_carrier.cuh"
#include "ssd/sweep_feeder.cuh"

namespace jax_ssm::ssd {
namespace {

template <typename T, int kSlices, typename Products>
__global__ void __launch_bounds__((1 + kMaxCarriers) * kWarpgroup, 1) sweep_kernel(const __grid_constant__ Pass pass) {
  if constexpr (Products::kAvailable) {
    const Work work(pass);
    const int role = warpgroup_id();
    if (work.chunks < 0) return;
    if (role == 0) {
      Products::template keep_registers<104>();
      feed<T, kSlices, Products>(pass, work);
    } else {
      Products::template take_registers<200>();
      if (role <= work.units) carry<T, kSlices, Products>(pass, work, role - 1);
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

template <typename T, int kSlices>
void run_slices(Pass pass, const Device& device) {
  const SweepParams& params = pass.params;
  const auto memory = plan_memory<T, kSlices>(params.extents.units_per_group(), device);
  pass.carriers = memory.carriers, pass.stages = memory.stages, pass.depth = memory.depth;
  const int64_t pieces = int64_t{params.sequences.rows} * params.sequences.chunks_per_row(params.pieces.size);
  const Grid grid = {pieces * params.extents.groups * pass.blocks_per_group(), (1 + pass.carriers) * kWarpgroup,
                     memory.bytes()};
  if constexpr (sizeof(T) == 2) {
    if (device.hopper) return launch(sweep_kernel<T, kSlices, HopperProducts>, grid, device, pass);
  }
  launch(sweep_kernel<T, kSlices, PortableProducts>, grid, device, pass);
}

void run(const SweepParams& params, bool summarizes, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    constexpr int kMost = slices_at_once(sizeof(T));
    const int slices = params.extents.n_slices();
    for (int first = 0; first < slices; first += kMost) {
      const Pass pass = {
          .params = params, .summarizes = summarizes, .first_slice = first, .last = first + kMost >= slices};
      first + kMost <= slices ? run_slices<T, kMost>(pass, device) : run_slices<T, 1>(pass, device);
    }
  });
}

}  // namespace

void sweep(const SweepParams& params, const Device& device) {
  if (params.pieces.states) {
    SweepParams summary = params;
    summary.outputs = summary.checkpoints = nullptr;
    run(summary, true, device);
    join_pieces(params, device);
  }
  const bool all_joined = params.pieces.states && !params.sequences.has_padding();
  if (params.outputs || params.checkpoints || !all_joined) run(params, false, device);
}

}  // namespace jax_ssm::ssd
