// The warpgroup of a sweep that holds one unit's state, as a p x n matrix. Its inputs and outputs are transposed in
// registers, p x chunk, so that the state is a left operand and never leaves them.
#pragma once

#include "ssd/sweep_tokens.cuh"
#include "ssd/sweep_unit.cuh"

namespace jax_ssm::ssd {

__device__ __forceinline__ float2 weights_at(const float* weights, int j) {
  return *reinterpret_cast<const float2*>(weights + block_column(j));
}

// Advances the state over one chunk. With `kOutputs`, the outputs replace the inputs in `tile`.
template <bool kOutputs, typename Products, typename T, int kSlices>
__device__ __forceinline__ void advance(Strip<float> (&state)[kSlices], Strip<T> (&rounded)[kSlices], Tile<T>& tile,
                                        const SweepMemory<T, kSlices>& memory, int stage, int carrier,
                                        const float (&skip)[2]) {
  const Weights& weights = memory.weights(stage, carrier);

  Unit<T, kSlices>::each_element(state, [kept = weights.kept](float& value) { value *= kept; });
  Strip<T> stored = load_strip<kTransposed>(tile, strip_row());
  for_each_pair([&](int j, int i) {
    const float2 x = unpack<T>(stored.pair(j, i)), store = weights_at(weights.store, j);
    stored.pair(j, i) = pack<T>({x.x * store.x, x.y * store.y});
  });

  // Read from the incoming state, and add the chunk to the decayed one.
  Strip<float> outputs;
  if constexpr (kOutputs) {
    Products::begin(rounded, state, stored);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      Products::template multiply<kAsStored>(outputs, rounded[s], memory.queries(stage)[s], s > 0);
    }
    Products::commit();
  } else {
    Products::begin(state, stored);
  }
#pragma unroll
  for (int s = 0; s < kSlices; ++s)
    Products::template multiply<kTransposed>(state[s], stored, memory.keys(stage)[s], true);
  Products::commit();

  // Weigh what was read, and add what the chunk's own tokens give.
  if constexpr (kOutputs) {
    Products::template wait<1>(outputs);
    Strip<T> inputs = load_strip<kTransposed>(tile, strip_row());
    for_each_pair([&](int j, int i) {
      const float2 x = unpack<T>(inputs.pair(j, i)), carry = weights_at(weights.carry, j), y = outputs.pair(j, i);
      outputs.pair(j, i) = {y.x * carry.x + skip[i] * x.x, y.y * carry.y + skip[i] * x.y};
    });
    Products::begin(outputs, inputs);
    Products::template multiply<kAsStored>(outputs, inputs, memory.scores(stage, carrier), true);
    Products::commit();
    Products::wait(outputs, state);
    store_strip<kTransposed>(round_to<T>(outputs), tile, strip_row());
  } else {
    Products::wait(state);
  }
}

template <bool kOutputs, typename Products, typename T, int kSlices>
__device__ __forceinline__ void carry(const Pass& pass, const Work& work, const SweepMemory<T, kSlices>& memory,
                                      int carrier) {
  const SweepParams& params = pass.params;
  const Unit<T, kSlices> unit(pass, work.first_unit + carrier);
  const auto tokens = Tokens<T>::of(pass, moved_offset<T>(), work.first_unit + carrier);

  const bool whole = work.slot < 0;
  const Floats slots = {params.pieces.states, DType::kFloat32};
  const Ends ends(params, work.sequence, work.index);
  const int read = whole ? ends.read : pass.summarizes ? kNoRow : work.slot;
  Strip<float> state[kSlices];
  unit.each_element(state, [&](float& value) { value = whole ? ends.blank : 0.f; });
  if (work.half == Half::kSecond) {
    unit.relay(state, work.job, carrier, false);
  } else if (read >= 0) {
    unit.load_state(state, whole ? params.initial : slots, read);
  }
  const float skip[2] = {unit.skip(0), unit.skip(1)};

#pragma unroll 1
  for (int k = 0, stage = 0, phase = 0; k < work.chunks; ++k) {
    Strip<T> rounded[kSlices];
#pragma unroll
    for (int s = 0; s < kSlices; ++s) rounded[s] = round_to<T>(state[s]);
    if (params.checkpoints) unit.store_checkpoint(rounded, work.number(k));

    ptx::barrier(stage_ready(stage, carrier), 2 * kWarpgroup);
    if constexpr (std::is_same_v<Products, HopperProducts>) memory.header(stage).has_inputs.wait(phase);
    Tile<T>& tile = memory.tokens(stage, carrier);
    advance<kOutputs, Products>(state, rounded, tile, memory, stage, carrier, skip);
    if constexpr (kOutputs) {
      const Rows rows = memory.header(stage).rows[moved_row()];
      ptx::barrier(own_warpgroup(1 + carrier), kWarpgroup);
      tokens.reads_to_store() ? tokens.finish_outputs(tile, rows) : tokens.copy_outputs(tile, rows);
    }

    if (k + memory.stages < work.chunks) ptx::arrive(stage_free(stage), (1 + work.units) * kWarpgroup);
    stage = next_in_ring(stage, memory.stages);
    phase += stage == 0;
  }

  if (work.half == Half::kFirst) return unit.relay(state, work.job, carrier, true);
  const int write = whole ? ends.write : pass.summarizes ? work.slot : kNoRow;
  if (write < 0) return;
  if (whole && ends.erase) unit.each_element(state, [](float& value) { value = 0.f; });
  unit.store_state(state, whole ? params.final : slots, write);
}

}  // namespace jax_ssm::ssd
