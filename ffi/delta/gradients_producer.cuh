// The producer of the gradient kernel, which finds the block's jobs and fills the stages of both pipelines.
#pragma once

#include "common/ptx/tma.cuh"
#include "delta/gradients.cuh"

namespace jax_ssm::delta {

template <typename T, typename Mma, int kSlices>
class GradientProducer {
 public:
  __device__ __forceinline__ explicit GradientProducer(const GradientPass& pass) : pass(pass) {}

  // A whole warpgroup calls this.
  __device__ __forceinline__ void run() {
    for (uint32_t job = blockIdx.x; job < uint32_t(pass.jobs); job += gridDim.x) {
      number = job / extents.groups, group = job % extents.groups;
      const Chunk chunk = Chunk::numbered(params.sequences, number);
      if (chunk.unused()) continue;
      chunk.find_tokens(moved_row(), 16, rows.indices);
      fetch_job();
    }
    control().tokens.producer_acquire(token_item);
    if (thread == 0) control().headers[token_item.stage].group = -1;
    commit_tokens();
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  // Whether checkpoints come by TMA. Otherwise each thread copies its share.
  static constexpr bool kCopiesInBulk = std::is_same_v<Mma, Wgmma>;

  // The order here is the order in which the consumers wait.
  __device__ __forceinline__ void fetch_job() {
    const int heads = extents.heads_per_group(), slices = extents.n_slices();
    for (int k = 0; k < heads; ++k) {
      for (int p_slice = 0; p_slice < extents.p_slices(); ++p_slice) {
        const int head = group * heads + k;
        fetch_tokens(head, p_slice);
        if (k == 0 && p_slice == 0) fetch_all_vectors();
#pragma unroll 1
        for (int s = 0; s < slices; ++s) {
          if constexpr (!kKeepsVectors<Mma, kSlices>) fetch_vectors(s);
          fetch_states(checkpoint_tile(extents, number, head, p_slice) + s);
        }
      }
    }
    if constexpr (!kKeepsVectors<Mma, kSlices>) fetch_all_vectors(), fetch_all_vectors();
  }

  __device__ __forceinline__ void fetch_tokens(int head, int p_slice) {
    TokenStage<T>& stage = memory.tokens(token_item.stage);
    TokenHeader& header = control().headers[token_item.stage];
    const int column = p_slice * kTile + moved_column();
    const auto fetch = [&](Tile<T>& tile, const void* array) {
      rows.fetch(tile.elements + offset, static_cast<const T*>(array) + (head * extents.p + column),
                 extents.heads * extents.p * sizeof(T), column < extents.p);
    };
    control().tokens.producer_acquire(token_item);
    if (moved_column() == 0) {
#pragma unroll
      for (int r = 0; r < 4; ++r) header.tokens[moved_row() + 16 * r] = rows.indices[r];
    }
    if (thread == 0) header.head = head, header.group = group;
    static_assert(sizeof(Factors) <= kWarpgroup * sizeof(float4));
    if (thread < sizeof(Factors) / sizeof(float4)) {
      const Factors* factors = params.factors + (int64_t{number} * extents.heads + head);
      ptx::copy_async(reinterpret_cast<float4*>(&header.factors) + thread,
                      reinterpret_cast<const float4*>(factors) + thread);
    }
    fetch(stage.cotangents[0], params.d_outputs);
    fetch(stage.cotangents[1], params.d_updates);
    fetch(stage.residuals, params.residuals);
    commit_tokens();
  }

  // A thread commits twice, for its stores and for its copies.
  __device__ __forceinline__ void commit_tokens() {
    control().tokens.producer_commit(token_item);
    control().tokens.producer_commit_after_copies(token_item);
    token_item.advance(pass.token_stages);
  }

  // Slice `s` of q and k.
  __device__ __forceinline__ void fetch_vectors(int s) {
    StateStage<T>& stage = memory.states(state_item.stage);
    const int column = s * kTile + moved_column();
    const auto fetch = [&](Tile<T>& tile, const void* array) {
      rows.fetch(tile.elements + offset, static_cast<const T*>(array) + (group * extents.n + column),
                 extents.groups * extents.n * sizeof(T), column < extents.n);
    };
    control().states.producer_acquire(state_item);
    fetch(stage.tiles[0], params.queries);
    fetch(stage.tiles[1], params.keys);
    control().states.producer_commit_after_copies(state_item);
    state_item.advance(pass.state_stages);
  }

  __device__ __forceinline__ void fetch_all_vectors() {
#pragma unroll 1
    for (int s = 0; s < extents.n_slices(); ++s) fetch_vectors(s);
  }

  __device__ __forceinline__ void fetch_states(int64_t tile) {
    StateStage<T>& stage = memory.states(state_item.stage);
    const Tile<T>* const sources[2] = {static_cast<const Tile<T>*>(params.states) + tile,
                                       static_cast<const Tile<T>*>(params.d_states) + tile};
    control().states.producer_acquire(state_item);
    if constexpr (!kCopiesInBulk) {
#pragma unroll
      for (int e = 0; e < kTile * kTile; e += kWarpgroup * Tile<T>::kVector) {
        const int index = e + thread * Tile<T>::kVector;
        ptx::copy_async(stage.tiles[0].elements + index, sources[0]->elements + index);
        ptx::copy_async(stage.tiles[1].elements + index, sources[1]->elements + index);
      }
      control().states.producer_commit_after_copies(state_item);
    } else if (thread == 0) {
      ptx::MBarrier& full = control().states.producer_commit_after_bytes(state_item, sizeof(stage));
      ptx::copy_bytes<sizeof(Tile<T>)>(&stage.tiles[0], sources[0], full);
      ptx::copy_bytes<sizeof(Tile<T>)>(&stage.tiles[1], sources[1], full);
    } else {
      control().states.producer_commit(state_item);
    }
    state_item.advance(pass.state_stages);
  }

  __device__ __forceinline__ GradientControl& control() const { return memory.control(); }

  const GradientPass& pass;
  const GradientParams& params = pass.params;
  const Extents& extents = params.extents;
  const GradientMemory<T> memory = {pass.token_stages, shared_memory()};
  const int thread = threadIdx.x % kWarpgroup, offset = moved_offset<T>();
  PipelineState token_item, state_item;
  int number, group;  // of the job
  Rows rows;
};

}  // namespace jax_ssm::delta
