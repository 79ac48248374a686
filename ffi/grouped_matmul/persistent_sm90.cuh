// What the two Hopper kernels share: the roles of a block's warps, and the loop over a tile's stages.
//
// Grid: one persistent block for each multiprocessor, which claims jobs from a counter.
//
// Warps: in the first warpgroup, one thread claims jobs and another starts TMA copies. Two consumer warpgroups then
// each multiply half of the tile, and store it through a staging buffer of their own.
//
// A kernel is a class `Work` with these members:
//   Stage, kStages   what the copies of one step fill
//   kPending         1 if a consumer starts a stage's products before the last stage's have ended, and otherwise 0
//   Staging, kShape  a consumer's buffer, and the job's shape
//   steps(job)       how many stages the job takes
//   load(job, step, stage, commit)   starts a stage's copies, on the barrier that commit(bytes) returns
//   consume(job, consumer)
#pragma once

#include "common/launch.cuh"
#include "common/mma/panel.cuh"
#include "common/mma/pipeline.cuh"
#include "common/ptx/pdl.cuh"
#include "grouped_matmul/jobs.cuh"
#include "grouped_matmul/maps.cuh"

namespace jax_ssm::grouped_matmul {

constexpr int kConsumers = 2;

__device__ __forceinline__ bool leads_warpgroup() { return warp_in_warpgroup() == 0 && ptx::elect_one(); }

template <typename Work>
struct SharedStorage {
  typename Work::Stage stages[Work::kStages];
  typename Work::Staging staging[kConsumers];
  Pipeline<Work::kStages> pipeline;
  Pipeline<1> job_pipeline;
  Job job;
};

// A consumer warpgroup's side of the pipeline, and its staging buffer.
template <typename Work>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(SharedStorage<Work>& shared, int index) : index(index), shared_(shared) {}

  // Calls multiply(stage) for each of `steps` stages, which starts products that add to `sums`. Waits for them all.
  template <typename Sums, typename F>
  __device__ __forceinline__ void accumulate(Sums& sums, int steps, F multiply) {
    PipelineState previous = state_;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      shared_.pipeline.consumer_wait(state_);
      Wgmma::begin(sums);
      multiply(shared_.stages[state_.stage]);
      Wgmma::commit();
      Wgmma::wait<Work::kPending>();
      if (step >= Work::kPending) release(Work::kPending ? previous : state_);
      previous = state_;
      state_.advance(Work::kStages);
    }
    Wgmma::wait(sums);
    if (Work::kPending && steps > 0) release(previous);
  }

  // Lets `steps` stages pass, for a half of the tile that lies outside the result.
  __device__ __forceinline__ void skip(int steps) {
    for (int step = 0; step < steps; ++step, state_.advance(Work::kStages)) {
      shared_.pipeline.consumer_wait(state_);
      __syncwarp();
      release(state_);
    }
  }

  // All threads call write(staging), and then one calls store(staging), which starts the copies to global memory.
  template <typename Write, typename Store>
  __device__ __forceinline__ void store_through(Write write, Store store) {
    finish_stores();
    ptx::barrier(1 + index, kWarpgroup);
    write(shared_.staging[index]);
    Wgmma::publish();
    ptx::barrier(1 + index, kWarpgroup);
    if (leads_warpgroup()) store(shared_.staging[index]);
    __syncwarp();
  }

  __device__ __forceinline__ void finish_stores() {
    if (leads_warpgroup()) ptx::wait_box_stores();
    __syncwarp();
  }

  const int index;

 private:
  __device__ __forceinline__ void release(PipelineState state) {
    if (lane_id() == 0) shared_.pipeline.consumer_release(state);
    __syncwarp();
  }

  SharedStorage<Work>& shared_;
  PipelineState state_;
};

// Publishes the next job as soon as all have read the last, so that its latency is hidden. The last one does not exist.
template <typename Work>
__device__ __forceinline__ void claim_jobs(const Params& p, SharedStorage<Work>& shared) {
  ptx::pdl_wait();
  const int ranges = p.queue->ranges;
  for (PipelineState state;; state.advance(1)) {
    shared.job_pipeline.producer_acquire(state);
    const int index = state.phase == 0 ? blockIdx.x : gridDim.x + atomicAdd(&p.queue->claimed_jobs, 1);
    const Job job = shared.job = find_job(p, Work::kShape, ranges, index);
    shared.job_pipeline.producer_commit(state);
    if (!job.exists()) return;
  }
}

template <typename Work, typename F>
__device__ __forceinline__ void for_each_job(SharedStorage<Work>& shared, F f) {
  for (PipelineState state;; state.advance(1)) {
    shared.job_pipeline.consumer_wait(state);
    const Job job = shared.job;
    shared.job_pipeline.consumer_release(state);
    if (!job.exists()) return;
    f(job);
  }
}

template <typename Work>
__device__ __forceinline__ void produce(const Work& work, SharedStorage<Work>& shared) {
  PipelineState state;
  for_each_job(shared, [&](const Job& job) {
#pragma unroll 1
    for (int step = 0, steps = work.steps(job); step < steps; ++step, state.advance(Work::kStages)) {
      shared.pipeline.producer_acquire(state);
      work.load(job, step, shared.stages[state.stage],
                [&](int bytes) -> ptx::MBarrier& { return shared.pipeline.producer_commit_after_bytes(state, bytes); });
    }
  });
}

// The body of a kernel.
template <typename Work>
__device__ __forceinline__ void run_block(const Work& work) {
  auto& shared = *reinterpret_cast<SharedStorage<Work>*>(shared_memory());
  shared.pipeline.init(1, 4 * kConsumers);
  shared.job_pipeline.init(1, 1 + kConsumers * kWarpgroup);
  ptx::fence_async_proxy();
  __syncthreads();
  if (const int role = warpgroup_id(); role == 0) {
    Wgmma::keep_registers<24>();
    if (leads_warpgroup()) produce(work, shared);
    if (threadIdx.x == 32) claim_jobs(work.p, shared);
  } else {
    Wgmma::take_registers<240>();
    Consumer<Work> consumer(shared, role - 1);
    for_each_job(shared, [&](const Job& job) { work.consume(job, consumer); });
    consumer.finish_stores();
  }
}

constexpr int kPersistentThreads = (1 + kConsumers) * kWarpgroup;

template <typename Work>
void start(void (*kernel)(Work), const Work& work, const Device& device) {
  static_assert(sizeof(SharedStorage<Work>) <= 227 * 1024);
  const int64_t blocks = std::min<int64_t>(fill_queue(work.p, Work::kShape, device), device.multiprocessors);
  launch(kernel,
         {.blocks = blocks,
          .threads = kPersistentThreads,
          .shared_bytes = sizeof(SharedStorage<Work>),
          .starts_early = true},
         device, work);
}

}  // namespace jax_ssm::grouped_matmul
