// The chunk scan: SSD's forward pass, and the two recurrences of its backward pass. docs/kernels/ssd.md describes it.
#include "ssd/chunk_scan_consumer.cuh"
#include "ssd/chunk_scan_jobs.cuh"
#include "ssd/chunk_scan_producer.cuh"
#include "ssd/chunk_scan_scorer.cuh"

namespace jax_ssm::ssd {
namespace {

// The chunk scan on mma.sync, for cards other than Hopper and for float32.
//
// Grid: a block for each job, and then one more for each job that is chained.
// Warps: warpgroup 0 is both producer and scorer, and each further warpgroup is a consumer. The copies run `ahead`
//   chunks before the scores, which run before the consumers if there is a second stage.
// Shared memory: ChunkScanMemory, with as many stages as fit.
template <typename T, int kSlices, bool kOutputs>
__global__ void __launch_bounds__((1 + kMaxConsumers) * kWarpgroup, 1)
    ssd_chunk_scan_sm80(const __grid_constant__ Pass pass) {
  const Work work(pass, block_index(pass));
  const int role = warpgroup_id(), ahead = max(pass.stages - 2, 0);
  if (work.chunks < 0) return;
  const auto memory = ChunkScanMemory<T, kSlices, kOutputs>{pass.consumers, pass.stages, pass.depth}.placed();
  memory.start(work.head_slices);
  if (role > 0) {
    PipelineState current;
    if (role <= work.head_slices) consume<MmaSync>(pass, work, memory, role - 1, current);
  } else if (work.chunks > 0) {
    Producer producer(pass, work, memory);
    PipelineState fetched, scored;
    for (int k = -ahead; k < work.chunks; ++k) {
      if (k + ahead < work.chunks) producer.fetch(k + ahead, fetched);
      ptx::commit_copies();
      fetched.advance(memory.stages);
      if (k < 0) continue;
      producer.weigh(k, scored.stage);
      wait_copies(ahead);
      sync_warpgroup();
      score<MmaSync>(work, memory, scored);
      scored.advance(memory.stages);
    }
    producer.finish();
  }
}

// The chunk scan on wgmma, for 16-bit types. It covers `kSlices` tiles of `n`.
//
// Grid: at most a block for each multiprocessor. A block takes jobs until none is left, and its pipeline runs on from
//   one into the next.
// Warps: warpgroup 0 is the producer, which copies keys and queries and computes weights. Warpgroup 1 is the scorer.
//   They are apart because the scorer's fences would wait for the producer's loads. Warpgroups 2 and 3 are consumers,
//   each with one head slice's state in its accumulators.
// Shared memory: ChunkScanMemory, at its largest.
template <typename T, int kSlices, bool kOutputs>
__global__ void __launch_bounds__((2 + kMaxConsumers) * kWarpgroup, 1)
    ssd_chunk_scan_sm90(const __grid_constant__ Pass pass) {
  using Mma = Wgmma;
  if constexpr (Mma::kAvailable && kSlices > 0) {
    const int role = warpgroup_id();
    const auto memory = ChunkScanMemory<T, kSlices, kOutputs>::largest().placed();
    memory.start(pass.consumers);
    Jobs jobs(pass, memory.barriers());
    PipelineState current;
    Work work;
    if (role == 0) {
      Mma::keep_registers<kOutputs ? 64 : 104>();
      while (jobs.hand_out(), jobs.receive(work)) {
        if (work.chunks == 0) continue;
        Producer producer(pass, work, memory);
#pragma unroll(kOutputs ? 1 : 2)
        for (int k = 0; k < work.chunks; ++k, current.advance(memory.stages)) {
          producer.fetch(k, current);
          memory.barriers().loaded[current.stage].arrive_after_copies();
          producer.weigh(k, current.stage);
          memory.barriers().loaded[current.stage].arrive();
        }
        producer.finish();
      }
      ptx::commit_copies();
      ptx::wait_copies<0>();
    } else if (role == 1) {
      Mma::keep_registers<kOutputs ? 80 : 40>();
      while (jobs.receive(work)) {
#pragma unroll 1
        for (int k = 0; k < work.chunks; ++k, current.advance(memory.stages)) {
          memory.barriers().loaded[current.stage].wait(current.phase);
          score<Mma>(work, memory, current);
        }
      }
    } else {
      Mma::take_registers<184>();
      while (jobs.receive(work)) {
        if (role - 2 < work.head_slices) {
          consume<Mma>(pass, work, memory, role - 2, current);
          continue;
        }
#pragma unroll 1
        for (int k = 0; k < work.chunks; ++k, current.advance(memory.stages)) {
          memory.pipeline().consumer_wait(current);
          memory.pipeline().consumer_release(current);
        }
      }
    }
  }
}

// The deepest pipeline that fits the card's shared memory.
template <typename Memory>
Memory plan_memory(int head_slices, const Device& device) {
  constexpr Memory kPlans[] = {Memory::largest(), {2, 2, 3}, {2, 2, 2}, {2, 1, 2}, {1, 1, 2}};
  for (auto plan : kPlans) {
    plan.consumers = std::min(plan.consumers, head_slices);
    if (plan.bytes() <= device.shared_bytes) return plan;
  }
  throw std::runtime_error("the card has too little shared memory");
}

template <typename T, int kSlices, bool kOutputs>
void run_slices(Pass pass, const Device& device) {
  const ChunkScanParams& params = pass.params;
  using Memory = ChunkScanMemory<T, kSlices, kOutputs>;
  const Extents& extents = params.extents;
  pass.per_group = extents.head_slices_per_group();
  const Memory memory = plan_memory<Memory>(pass.per_group, device);
  pass.consumers = memory.consumers, pass.stages = memory.stages, pass.depth = memory.depth;
  pass.jobs_per_group = ceil_div(pass.per_group, pass.consumers);
  pass.by_jobs_per_group = pass.jobs_per_group, pass.by_groups = extents.groups, pass.by_p_slices = extents.p_slices();
  const int time_splits =
      pass.summarizes ? params.time_splits.slots_per_row : params.sequences.chunks_per_row(params.time_splits.size);
  const int64_t jobs = int64_t{params.sequences.rows} * time_splits * extents.groups * pass.jobs_per_group;
  if (jobs >= 1 << 30) throw std::length_error("the call needs 2^30 blocks or more; split the batch");
  const int last_wave = jobs % device.multiprocessors;
  const bool chains = !pass.summarizes && jobs > last_wave &&
                      last_wave <= std::min(device.multiprocessors / 2, params.chained_blocks.most);
  pass.jobs = jobs, pass.chained = chains ? last_wave : 0;
  const int blocks = pass.jobs + pass.chained;
  const bool hopper = sizeof(T) == 2 && device.hopper;
  if (hopper && blocks > device.multiprocessors) pass.counter = params.chained_blocks.flags;
  if (pass.chained || pass.counter) clear({params.chained_blocks.flags, 1 + pass.chained * kMaxConsumers * 4}, device);
  if constexpr (sizeof(T) == 2) {
    const Grid grid = {std::min(blocks, device.multiprocessors), (2 + pass.consumers) * kWarpgroup,
                       Memory::largest().bytes()};
    if (hopper) return launch(ssd_chunk_scan_sm90<T, kSlices, kOutputs>, grid, device, pass);
  }
  launch(ssd_chunk_scan_sm80<T, kSlices, kOutputs>, {blocks, (1 + pass.consumers) * kWarpgroup, memory.bytes()}, device,
         pass);
}

void run(const ChunkScanParams& params, bool summarizes, const Device& device) {
  dispatch(params.dtype, [&]<typename T>(T) {
    constexpr int kMost = slices_at_once(sizeof(T));
    const int slices = params.extents.n_slices();
    for (int first = 0; first < slices; first += kMost) {
      const bool last = first + kMost >= slices;
      const Pass pass = {.params = params,
                         .summarizes = summarizes,
                         .first_slice = first,
                         .last = last,
                         .reads_to_store = first > 0 || (last && params.gate)};
      if (first + kMost <= slices) {
        params.outputs ? run_slices<T, kMost, true>(pass, device) : run_slices<T, kMost, false>(pass, device);
      } else {
        params.outputs ? run_slices<T, 1, true>(pass, device) : run_slices<T, 1, false>(pass, device);
      }
    }
  });
}

}  // namespace

void chunk_scan(const ChunkScanParams& params, const Device& device) {
  if (params.time_splits.states) {
    ChunkScanParams summary = params;
    summary.outputs = summary.checkpoints = nullptr;
    run(summary, true, device);
    join_time_splits(params, device);
  }
  const bool all_joined = params.time_splits.states && !params.sequences.has_padding();
  if (params.outputs || params.checkpoints || !all_joined) run(params, false, device);
}

}  // namespace jax_ssm::ssd
