// A consumer of the staged chunk scan: the warpgroup whose accumulators hold one head slice's state. Weights has its
// equations. Each product's result is the next one's left operand, so the chain never leaves the registers.
#pragma once

#include "delta/chunk_scan_stages.cuh"

namespace jax_ssm::delta {

// Advances the state over one chunk, and replaces the inputs in `tokens` by the outputs.
template <typename T, int kSlices>
struct ChunkStep {
  using Mma = Wgmma;

  WarpTile<float> (&state)[kSlices];
  const ScanStage<T, kSlices>& stage;
  const HeadStage<T>& head;
  Tile<T>&tokens, &staging;
  Tile<T>* checkpoint;
  const Weights& weights = head.weights;

  __device__ __forceinline__ void to_outputs() const {
    // Read from the state with the keys and the queries.
    WarpTile<T> rounded[kSlices];
    WarpTile<float> residuals, outputs;
    start_reading<false>(residuals, rounded);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) Mma::multiply<kAsStored>(outputs, rounded[s], stage.queries[s], s > 0);
    Mma::commit();
    Mma::wait<1>(residuals);
    weigh_and_add(residuals, weights.read, load_inputs());
    Mma::wait(outputs);  // the rounded state must leave its registers to the next operand

    start_solving<kTransposed>(residuals);
    outputs = weighted<float>(outputs, weights.query);
    Mma::wait(residuals);

    // Add what the chunk's own tokens give to the outputs, and store those while the state takes its part.
    WarpTile<T> solved = round_to<T>(residuals);
    Mma::begin(outputs, solved);
    Mma::multiply<kAsStored>(outputs, solved, head.scores, true);
    Mma::commit();
    start_writing(weighted<T>(residuals, weights.write), stage.keys);
    Mma::wait<1>(outputs);
    store_outputs(round_to<T>(outputs));
    Mma::wait(state);
  }

  __device__ __forceinline__ void to_residuals() const {
    WarpTile<T> rounded[kSlices];
    WarpTile<float> residuals;
    start_reading<true>(residuals, rounded);
    const WarpTile<T> inputs = load_inputs();
    Mma::wait(residuals);

    weigh_and_add(residuals, weights.read, inputs);
    start_solving<kTransposed>(residuals);
    Mma::wait(residuals);

    start_writing(weighted<T>(residuals, weights.write), stage.keys);
    store_outputs(round_to<T>(residuals));
    Mma::wait(state);
  }

  __device__ __forceinline__ void to_gradients() const {
    // Read from the state. It is then free to take what the queries give it.
    WarpTile<T> rounded[kSlices];
    WarpTile<float> d_updates;
    start_reading<true>(d_updates, rounded);
    WarpTile<T> inputs = load_inputs();
    start_writing(weighted<T>(inputs, weights.query), stage.queries);
    Mma::wait<1>(d_updates);

    d_updates = weighted<float>(d_updates, weights.read);
    Mma::begin(d_updates, inputs);
    Mma::multiply<kTransposed>(d_updates, inputs, head.scores, true);
    Mma::commit();
    Mma::wait(d_updates, state);
    start_solving<kAsStored>(d_updates);
    Mma::wait(d_updates);

    start_writing(weighted<T>(d_updates, weights.write), stage.keys);
    store_outputs(weighted<T>(d_updates, weights.held));
    Mma::wait(state);
  }

  // Starts read = state * transpose(keys), and meanwhile stores the rounded state and decays the true one.
  template <bool kCheckpoints>
  __device__ __forceinline__ void start_reading(WarpTile<float>& read, WarpTile<T> (&rounded)[kSlices]) const {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      rounded[s] = round_to<T>(state[s]);
      if (kCheckpoints) stage_checkpoint(rounded[s], staging);
      Mma::begin(rounded[s]);
      Mma::multiply<kAsStored>(read, rounded[s], stage.keys[s], s > 0);
      if (s == kSlices - 1) {
        Mma::commit();
        each_element(state, [kept = weights.kept](float& value) { value *= kept; });
      }
      if (kCheckpoints && checkpoint) store_checkpoint(staging, checkpoint[s]);
    }
  }

  // Starts to solve the chunk's triangular system in place. What is on its diagonal is never rounded.
  template <Layout kLayout>
  __device__ __forceinline__ void start_solving(WarpTile<float>& x) const {
    WarpTile<T> operand = weighted<T>(x, weights.beta);
    Mma::begin(x, operand);
    Mma::multiply<kLayout>(x, operand, head.inverse, true);
    Mma::commit();
  }

  // Starts state += operand * tiles.
  __device__ __forceinline__ void start_writing(WarpTile<T> operand, const Tile<T> (&tiles)[kSlices]) const {
    Mma::begin(state, operand);
    if constexpr (kSlices == 2) {
      Mma::multiply<kTransposed>(state, operand, tiles, true);
    } else {
      Mma::multiply<kTransposed>(state[0], operand, tiles[0], true);
    }
    Mma::commit();
  }

  // A warp's outputs take the place of its own inputs, so it waits for no other warp.
  __device__ __forceinline__ WarpTile<T> load_inputs() const {
    return load_warp_tile<kTransposed>(tokens, warp_tile_row());
  }

  __device__ __forceinline__ void store_outputs(const WarpTile<T>& outputs) const {
    store_warp_tile<kTransposed>(outputs, tokens, warp_tile_row());
  }
};

template <typename T, int kSlices, Yield kYield>
__device__ __forceinline__ void consume_chunks(const StagedPass& pass, const ScanWork& work, int consumer) {
  auto& memory = ScanMemory<T, kSlices>::get();
  const HeadSlice slice(work.problem.extents, work.first_head_slice + consumer);
  const int head = slice.head - BlockSlices(work).first.head;
  WarpTile<float> state[kSlices];
  slice.load_state(state, work);
  PipelineState current;
#pragma unroll 1
  for (int k = 0; k < work.chunks; ++k, current.advance(pass.stages)) {
    ScanStage<T, kSlices>& stage = memory.stage(pass, current);
    const ChunkStep<T, kSlices> step = {
        state, stage, stage.head(head), stage.tokens[consumer], memory.staging[consumer], slice.checkpoint<T>(work, k)};
    memory.pipeline.consumer_wait(current);
    if constexpr (kYield == Yield::kOutputs) step.to_outputs();
    if constexpr (kYield == Yield::kResiduals) step.to_residuals();
    if constexpr (kYield == Yield::kGradients) step.to_gradients();
    memory.pipeline.consumer_release(current);
  }
  slice.store_state(state, work);
}

}  // namespace jax_ssm::delta
