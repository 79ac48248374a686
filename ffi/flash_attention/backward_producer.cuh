// The producer warpgroup of the backward pass. Its first warp is the loader, and the others are the cleaners.
#pragma once

#include "flash_attention/backward_block.cuh"
#include "flash_attention/loads.cuh"

namespace jax_ssm::flash_attention::backward {

// Takes jobs from the queue, and copies their operands to shared memory: by TMA on Hopper, and else by cp.async.
template <typename C>
class Loader {
 public:
  // The arrivals that fill a stage: one for each lane's stores, and one for its cp.async copies.
  static constexpr int kCommits = C::kHopper ? 32 : 64;

  __device__ __forceinline__ Loader(const GradientParams& p, BackwardStorage<C>& shared) : p_(p), shared_(shared) {}

  __device__ __forceinline__ void run() {
    uint32_t round = 0;
#pragma unroll 1
    for (uint32_t place = blockIdx.x; place < p_.jobs.count(); ++round) {
      load_job(p_.jobs.queue[place], shared_.job.at(round));
      place = gridDim.x + __shfl_sync(~0u, lane_id() == 0 ? atomicAdd(p_.job_counter, 1) : 0, 0);
    }
    announce({.steps = -1}, shared_.job.at(round));
    fill(shared_.job, shared_.job.at(round), 0, [](ptx::MBarrier*) {});
    fill_stage({.kind = StageHeader::kEnd}, 0, [](ptx::MBarrier*) {});
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  static constexpr int kOperandBytes = sizeof(typename C::Operand);

  __device__ __forceinline__ void load_job(uint32_t job, PipelineState state) {
    // Each lane describes the task of one consumer.
    const OwnedTile own = p_.jobs.tile_of(job, lane_id() % C::kConsumers);
    const Summary summary = summary_of(p_.jobs.owned, own.row, own.tile);
    const Range mine = tiles_of(summary.any);
    const Range tiles = {__reduce_min_sync(~0u, mine.low), __reduce_max_sync(~0u, mine.high)};
    const Range unmasked = {__reduce_max_sync(~0u, summary.all.low), __reduce_min_sync(~0u, summary.all.high)};
    const int count = max(0, tiles.high - tiles.low), heads = C::kOwnsQueries ? 1 : p_.jobs.streamed_heads();
    const int begin = mine.empty() ? 0 : C::kOwnsQueries ? mine.low - tiles.low : tiles.high - mine.high;
    announce({own, begin * heads, (begin + max(0, mine.high - mine.low)) * heads, count * heads, summary.real}, state);

    const auto copy_owned = [&](auto& operand, const Source& source, int consumer, ptx::MBarrier* barrier) {
      const Task& task = shared_.tasks[consumer];
      copy(operand, source, p_.jobs.owned, own.row, task.own.tile * kTile, task.own.head, task.real, barrier);
    };
    fill(shared_.job, state, sizeof(shared_.owned), [&](ptx::MBarrier* barrier) {
#pragma unroll 1
      for (int i = 0; i < C::kConsumers * C::kOwned; ++i) {
        copy_owned(shared_.owned[i / C::kOwned][i % C::kOwned], p_.owned<C>(i % C::kOwned), i / C::kOwned, barrier);
      }
    });
    if constexpr (C::kOwnsQueries) {  // each consumer's `out` goes ahead of the steps
#pragma unroll 1
      for (int consumer = 0; consumer < C::kConsumers; ++consumer) {
        fill_stage({}, kOperandBytes, [&](ptx::MBarrier* barrier) {
          copy_owned(shared_.stages[state_.stage], p_.out, consumer, barrier);
        });
      }
    }

    // Under a causal mask, neighbouring jobs share their first keys and their last queries. Starting from those keeps
    // the jobs in step, so that they find each other's tiles in the L2 cache.
    const auto tile_at = [&](int i) { return C::kOwnsQueries ? tiles.low + i : tiles.high - 1 - i; };
    const int group = C::kOwnsQueries ? own.head / p_.jobs.owned_heads() : own.head;
    uint64_t real_ahead = 0;  // of 32 tiles, one in each lane
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (i % 32 == 0) real_ahead = summary_of(p_.jobs.streamed, own.row, tile_at(i + lane_id())).real;
      const uint64_t real = __shfl_sync(~0u, real_ahead, i % 32);
      const int first = tile_at(i) * kTile;
      const bool whole = real == ~uint64_t{0} && unmasked.low <= first && first <= unmasked.high - kTile;
#pragma unroll 1
      for (int head = group * heads; head < (group + 1) * heads; ++head) {
        load_step(own.row, head, {real, first, whole ? StageHeader::kWhole : StageHeader::kBorder});
      }
    }
  }

  __device__ __forceinline__ void load_step(int row, int head, StageHeader header) {
    const auto copy_streamed = [&](const Source& source, ptx::MBarrier* barrier) {
      copy(shared_.stages[state_.stage], source, p_.jobs.streamed, row, header.first_token, head, header.real, barrier);
    };
    // The first operand needs cleaning only if it enters a sum.
    fill_stage(C::kSums == 2 ? header : StageHeader{}, kOperandBytes,
               [&](ptx::MBarrier* barrier) { copy_streamed(p_.streamed<C>(0), barrier); });
    fill_stage(header, kOperandBytes + (C::kOwnsQueries ? 0 : sizeof(TileStatistics)), [&](ptx::MBarrier* barrier) {
      copy_streamed(p_.streamed<C>(1), barrier);
      if constexpr (!C::kOwnsQueries) {
        copy(shared_.statistics[state_.stage], p_.statistics_of(row, head, header.first_token / kTile), barrier);
      }
    });
  }

  __device__ __forceinline__ void announce(Task task, PipelineState state) {
    shared_.job.producer_acquire(state);
    __syncwarp();
    if (lane_id() < C::kConsumers) shared_.tasks[lane_id()] = task;
    __syncwarp();
  }

  template <typename F>
  __device__ __forceinline__ void fill_stage(StageHeader header, int bytes, F start_copies) {
    shared_.stream.producer_acquire(state_);
    __syncwarp();
    if (lane_id() == 0) shared_.headers[state_.stage] = header;
    fill(shared_.stream, state_, bytes, start_copies);
    state_.advance(C::kStages);
  }

  // Calls start_copies(barrier) in the lanes that copy, and commits when the copies have landed.
  template <int kStages, typename F>
  __device__ __forceinline__ static void fill(Pipeline<kStages>& pipeline, PipelineState state, int bytes,
                                              F start_copies) {
    if constexpr (C::kHopper) {
      if (lane_id() > 0) return pipeline.producer_commit(state);
      start_copies(&pipeline.producer_commit_after_bytes(state, bytes));
    } else {
      start_copies(nullptr);
      pipeline.producer_commit_after_copies(state);
      pipeline.producer_commit(state);
    }
  }

  __device__ __forceinline__ void copy(typename C::Operand& operand, const Source& source, const Side& side, int row,
                                       int first, int head, uint64_t real, ptx::MBarrier* barrier) const {
    if constexpr (C::kHopper) {
#pragma unroll
      for (int n = 0; n < C::kWidth; ++n)
        ptx::copy_box(&operand[n], source.map, {n * kTile, head, first, row}, *barrier);
    } else {
      copy_tiles<32>(operand, source.data, p_.call.in, side, row, first, head, real, lane_id());
    }
  }

  __device__ __forceinline__ static void copy(TileStatistics& target, const TileStatistics* source,
                                              ptx::MBarrier* barrier) {
    if constexpr (C::kHopper) {
      ptx::copy_bytes<sizeof(TileStatistics)>(&target, source, *barrier);
    } else {
      for (uint32_t i = lane_id(); i < sizeof(TileStatistics) / sizeof(uint4); i += 32) {
        ptx::copy_async(reinterpret_cast<uint4*>(&target) + i, reinterpret_cast<const uint4*>(source) + i);
      }
    }
  }

  const GradientParams& p_;
  BackwardStorage<C>& shared_;
  PipelineState state_;
};

// Has the sign bit set in each element of the pair that is NaN or infinite.
template <typename T>
__device__ __forceinline__ uint32_t non_finite(uint32_t pair) {
  constexpr uint32_t kBoth = 0x10001, kSigns = 0x8000 * kBoth;
  constexpr uint32_t kLowestExponentBits = (std::is_same_v<T, bfloat16> ? 1 << 7 : 1 << 10) * kBoth;
  return ((pair & (kSigns - kLowestExponentBits)) + kLowestExponentBits) & kSigns;  // a full exponent carries
}

// A masked pair has the weight 0, but the tensor cores still multiply that by the streamed token, which may be NaN in
// padding or in another sequence. So the cleaners set to zero whatever is not finite in a tile on a border. The tokens
// that do meet a NaN still get one, through the queries' statistics.
template <typename C>
__device__ __forceinline__ void clean(BackwardStorage<C>& shared) {
  using T = typename C::T;
  constexpr int kVectors = sizeof(typename C::Operand) / sizeof(Vector<T>);
#pragma unroll 1
  for (PipelineState state;; state.advance(C::kStages)) {
    shared.stream.consumer_wait(state);
    const StageHeader::Kind kind = shared.headers[state.stage].kind;
    if (kind == StageHeader::kEnd) return;
    if (kind == StageHeader::kBorder) {
      auto* vectors = reinterpret_cast<Vector<T>*>(shared.stages[state.stage]);
      uint32_t found = 0;
#pragma unroll 4
      for (int i = threadIdx.x - 32; i < kVectors; i += 32 * kCleanerWarps) {
        const Vector<T> vector = vectors[i];
        for (const uint32_t pair : vector.pairs) found |= non_finite<T>(pair);
      }
      if (found) {
#pragma unroll 1
        for (int i = threadIdx.x - 32; i < kVectors; i += 32 * kCleanerWarps) {
          for (uint32_t& pair : vectors[i].pairs) pair &= ~((non_finite<T>(pair) >> 15) * 0xffff);
        }
        C::Mma::publish();
      }
    }
    shared.cleaned[state.stage].arrive();
  }
}

}  // namespace jax_ssm::flash_attention::backward
