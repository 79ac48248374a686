// A consumer of the chunk scan: the warpgroup whose accumulators hold one head slice's state, as a p x n matrix. It
// transposes its inputs and outputs to p x chunk, so that the state is a left operand and never leaves the registers.
#pragma once

#include "ssd/chunk_scan_head_slice.cuh"

namespace jax_ssm::ssd {

// Starts to add `weighted` times the keys to the state.
template <typename Mma, typename T, int kSlices>
__device__ __forceinline__ void write_state(WarpTile<float> (&state)[kSlices], const WarpTile<T>& weighted,
                                            const Tile<T>* keys) {
#pragma unroll
  for (int s = 0; s < kSlices; ++s) Mma::template multiply<kTransposed>(state[s], weighted, keys[s], true);
  Mma::commit();
}

// The weighted inputs are rounded to 16 bits before they reach the state. This adds the rounding error back. Doing so
// in the last chunk before each checkpoint halves the variance of the error in d_A.
template <typename Mma, typename T, int kSlices>
__device__ __forceinline__ void write_remainders(WarpTile<float> (&state)[kSlices], const WarpTile<T>& inputs,
                                                 const Weights& weights, const Tile<T>* keys) {
  WarpTile<T> remainders;
  for_each_pair([&](int j, int i) {
    const float2 x = unpack<T>(inputs.pair(j, i)), store = weights_at(weights.store, j);
    const float2 rounded = unpack<T>(pack<T>({x.x * store.x, x.y * store.y}));
    remainders.pair(j, i) = pack<T>({fmaf(x.x, store.x, -rounded.x), fmaf(x.y, store.y, -rounded.y)});
  });
  Mma::begin(state, remainders);
  write_state<Mma>(state, remainders, keys);
  Mma::wait(state);
}

// Advances the state over one chunk, and leaves the last product running. With `kOutputs`, the outputs replace the
// inputs in `tile`. `head` says whose weights and scores in the stage to use.
template <typename Mma, typename T, int kSlices, bool kOutputs>
__device__ __forceinline__ void advance(WarpTile<float> (&state)[kSlices], WarpTile<T> (&rounded)[kSlices],
                                        Tile<T>& tile, const ChunkScanMemory<T, kSlices, kOutputs>& memory, int stage,
                                        int head, const float (&skip)[2], bool exact) {
  const Weights& weights = memory.weights(stage, head);

  // Read from the incoming state, and meanwhile decay it.
  WarpTile<float> outputs;
  if constexpr (kOutputs) {
    Mma::begin(rounded);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      Mma::template multiply<kAsStored>(outputs, rounded[s], memory.queries(stage)[s], s > 0);
    }
    Mma::commit();
  }
  WarpTile<T> inputs = load_warp_tile<kTransposed>(tile, warp_tile_row()), stored;
  each_element(state, [kept = weights.kept](float& value) { value *= kept; });
  if constexpr (kOutputs) Mma::wait(outputs, state);
  if (sizeof(T) == 2 && exact) write_remainders<Mma>(state, inputs, weights, memory.keys(stage));

  // Weigh the inputs and what was read.
  for_each_pair([&](int j, int i) {
    const float2 x = unpack<T>(inputs.pair(j, i)), store = weights_at(weights.store, j);
    stored.pair(j, i) = pack<T>({x.x * store.x, x.y * store.y});
    if constexpr (kOutputs) {
      const float2 carry = weights_at(weights.carry, j), y = outputs.pair(j, i);
      outputs.pair(j, i) = {y.x * carry.x + skip[i] * x.x, y.y * carry.y + skip[i] * x.y};
    }
  });

  // Add what the chunk's own tokens give to the outputs, and then to the state.
  if constexpr (kOutputs) {
    Mma::begin(outputs, inputs, state, stored);
    Mma::template multiply<kAsStored>(outputs, inputs, memory.scores(stage, head), true);
    Mma::commit();
  } else {
    Mma::begin(state, stored);
  }
  write_state<Mma>(state, stored, memory.keys(stage));
  if constexpr (kOutputs) {
    Mma::template wait<1>(outputs);
    store_warp_tile<kTransposed>(round_to<T>(outputs), tile, warp_tile_row());
  }
}

template <typename Mma, typename T, int kSlices, bool kOutputs>
__device__ __forceinline__ void consume(const Pass& pass, const Work& work,
                                        const ChunkScanMemory<T, kSlices, kOutputs>& memory, int consumer,
                                        PipelineState& current) {
  const ChunkScanParams& params = pass.params;
  const HeadSlice<T, kSlices> head_slice(pass, work.first_head_slice + consumer);
  Tile<T>* const input_tiles = memory.input_tiles(consumer);
  const int moved_place = work.moved_place();
  // Only wgmma runs on while the consumer moves its tiles, and has the registers for a shortcut in whole chunks.
  constexpr bool kAsync = std::is_same_v<Mma, Wgmma>;
  const int64_t step = int64_t{16 * work.step * work.sequence.step} * head_slice.stride_bytes();
  int64_t first = int64_t{work.sequence.first + (work.start * kChunk + moved_place) * work.sequence.step} *
                      head_slice.stride_bytes() +
                  head_slice.column * int{sizeof(T)};
#pragma unroll 1
  for (int k = 0; k < memory.depth; ++k) {
    if (k < work.chunks) head_slice.fetch_inputs(input_tiles[k], work.rows(k, moved_place));
    ptx::commit_copies();
  }

  // Prologue: load the starting state into the accumulators.
  const bool whole = work.slot < 0;
  const Floats slots = {params.time_splits.states, DType::kFloat32};
  const Ends ends(params.initial, params.final, params.backwards, work.sequence, work.index);
  const int read = whole ? ends.read : pass.summarizes ? kNoRow : work.slot;
  WarpTile<float> state[kSlices];
  each_element(state, [&](float& value) { value = whole ? ends.blank : 0.f; });
  if (work.chained_block == ChainedBlock::kSecond) {
    head_slice.pass_state(state, work.job, consumer, false);
  } else if (read >= 0) {
    head_slice.state_slice().load(state, whole ? params.initial : slots, read);
  }

  const float skip[2] = {head_slice.skip(0), head_slice.skip(1)};
  const int head = keep_in_register(work.one_head ? 0 : consumer);
  constexpr int kSpan = chunks_per_span(sizeof(T));
  const int first_span = kSpan == 1 ? work.number_of_chunk_zero : work.number_of_span_zero;

  // The main loop. `place` is the input tile of chunk k, and `first` its offset if it is whole.
  wait_copies(memory.depth - 1);
  sync_warpgroup();
#pragma unroll 1
  for (int k = 0, place = 0; k < work.chunks; ++k, first += 4 * step) {
    Tile<T>& tile = input_tiles[place];
    if (kOutputs && pass.reads_to_store) head_slice.prefetch_for_store(work.rows(k, moved_place));
    WarpTile<T> rounded[kSlices];
    const bool stores = params.checkpoints && work.enters_span<kSpan>(k);
#pragma unroll
    for (int s = 0; s < kSlices && (kOutputs || stores); ++s) rounded[s] = round_to<T>(state[s]);
    if (stores) head_slice.store_checkpoint(rounded, first_span + uint32_t(work.place(k)) / kSpan);
    const bool exact = params.exact && (pass.summarizes ? k + 1 == work.chunks : work.enters_span<kSpan>(k + 1));
    memory.pipeline().consumer_wait(current);
    advance<Mma>(state, rounded, tile, memory, current.stage, head, skip, exact);
    if (!kAsync) memory.pipeline().consumer_release(current);

    // Past this barrier all four warps have staged this chunk's outputs, and have the next one's inputs.
    wait_copies(memory.depth - 2);
    sync_warpgroup();
    if constexpr (kOutputs) {
      kAsync&& work.whole(k) && !pass.reads_to_store ? head_slice.store_outputs(tile, first, step)
                                                     : head_slice.store_outputs(tile, work.rows(k, moved_place));
    }
    if (const int next = k + memory.depth; next < work.chunks) {
      kAsync&& work.whole(next) ? head_slice.fetch_inputs(tile, first + 4 * memory.depth * step, step)
                                : head_slice.fetch_inputs(tile, work.rows(next, moved_place));
    }
    ptx::commit_copies();

    Mma::wait(state);
    if (kAsync) memory.pipeline().consumer_release(current);
    current.advance(memory.stages);
    place = next_stage(place, memory.depth);
  }

  // Epilogue: store the final state, or pass it to the second chained block.
  if (work.chained_block == ChainedBlock::kFirst) return head_slice.pass_state(state, work.job, consumer, true);
  const int write = whole ? ends.write : pass.summarizes ? work.slot : kNoRow;
  if (write < 0) return;
  if (whole && ends.erase) each_element(state, [](float& value) { value = 0.f; });
  head_slice.state_slice().store(state, whole ? params.final : slots, write);
}

}  // namespace jax_ssm::ssd
