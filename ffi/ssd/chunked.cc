// The handlers of the chunked kernels. jax_ssm/_ops/ssd/chunked.py lists the buffers.
#include "ssd/chunked.h"

#include <stdexcept>

#include "common/call.h"

namespace jax_ssm::ssd {
namespace {

DecayParams decay_params(const Call& call) {
  const Buffer rate = call.operand("A");
  return {.sequences = sequences_of(call),
          .heads = call.operand("x").dim(2),
          .step_size = step_size_of(call),
          .dt = call.operand("dt").floats(),
          .bias = call.operand("dt_bias").floats(),
          .rate = rate.floats(),
          .rate_per_token = rate.rank() == 3,
          .decays = static_cast<Decays*>(call.result("decays").vectors())};
}

// A forward chunk scan that starts from the call's state and writes nothing.
ChunkScanParams chunk_scan_params(const Call& call, const DecayParams& decay) {
  const Buffer x = call.operand("x"), keys = call.operand("B"), skip = call.operand("D"), kept = call.result("kept");
  const Buffer chained = call.result("chained_blocks");
  if (x.dim(2) >= 1 << 21) throw std::length_error("x has 2^21 heads or more");
  return {.sequences = decay.sequences,
          .extents = extents_of(call, keys),
          .time_splits = {.size = static_cast<int>(call.integer("time_split_size")),
                          .slots_per_row = kept ? kept.dim(1) : 0,
                          .states = call.result("time_splits").as<float>(),
                          .kept = kept.as<float>(),
                          .queue = call.result("queue").as<TimeSplit>()},
          .chained_blocks = {.most = chained ? chained.dim(0) : 0,
                             .states = static_cast<float4*>(chained.vectors()),
                             .flags = call.result("flags").as<int>()},
          .dtype = x.dtype,
          .decays = decay.decays,
          .inputs = x.vectors(),
          .keys = keys.vectors(),
          .queries = call.operand("C").vectors(),
          .skip = skip.floats(),
          .skip_per_channel = skip.rank() == 2,
          .initial = call.operand("state").floats(),
          .gate = call.operand("z").vectors()};
}

void serve_forward(const Call& call) {
  const DecayParams decay = decay_params(call);
  ChunkScanParams params = chunk_scan_params(call, decay);
  params.outputs = call.result("y").vectors();
  params.final = call.result("state").floats();
  compute_decays(decay, call.device);
  queue_time_splits(params, call.device);
  chunk_scan(params, call.device);
  clear_padding(decay.sequences, call.result("y"), call.device);
}

// The gradients of B, C, D, dt, dt_bias and A.
void sum_over_channels(const Call& call, const DecayParams& decay, const ChunkScanParams& forward,
                       const ChunkScanParams& backward) {
  const Buffer d_keys = call.result("d_B"), d_queries = call.result("d_C"), slopes = call.result("slopes");
  compute_gradients({.sequences = decay.sequences,
                     .extents = forward.extents,
                     .dtype = forward.dtype,
                     .decays = decay.decays,
                     .tokens = {backward.inputs, forward.inputs},
                     .checkpoints = {forward.checkpoints, backward.checkpoints},
                     .factors = {forward.queries, forward.keys},
                     .d_factors = {{d_queries.vectors(), d_queries.dtype}, {d_keys.vectors(), d_keys.dtype}},
                     .head_splits = d_keys.dim(2),
                     .slopes = static_cast<Slopes*>(slopes.vectors()),
                     .d_skip = call.result("d_D").as<float>(),
                     .skip_per_channel = forward.skip_per_channel},
                    call.device);
  compute_decay_gradients({.in = decay,
                           .slopes = slopes.as<Slopes>(),
                           .parts = slopes.dim(3),
                           .d_dt = call.result("d_dt").data,
                           .d_rate = call.result("d_A").as<float>(),
                           .d_bias = call.result("d_dt_bias").as<float>()},
                          call.device);
  if (decay.rate_per_token) clear_padding(decay.sequences, call.result("d_A"), call.device);
}

void serve_backward(const Call& call) {
  const DecayParams decay = decay_params(call);
  compute_decays(decay, call.device);

  ChunkScanParams forward = chunk_scan_params(call, decay), backward = forward;
  queue_time_splits(forward, call.device);
  forward.checkpoints = call.result("states").vectors();
  forward.exact = backward.exact = forward.checkpoints;
  backward.inputs = call.operand("d_y").vectors();
  if (forward.gate) {
    forward.outputs = call.result("d_z").vectors();
    forward.d_gated = backward.inputs;
    backward.inputs = forward.d_ungated = call.result("d_ungated").vectors();
  }
  if (forward.checkpoints || forward.outputs) chunk_scan(forward, call.device);

  backward.backwards = true;
  std::swap(backward.keys, backward.queries);
  backward.gate = nullptr;
  backward.initial = call.operand("d_state").floats();
  backward.final = call.result("d_state").floats();
  backward.outputs = call.result("d_x").vectors();
  backward.checkpoints = call.result("d_states").vectors();
  chunk_scan(backward, call.device);

  if (forward.checkpoints) sum_over_channels(call, decay, forward, backward);
  for (const char* name : {"d_x", "d_z", "d_B", "d_C", "d_dt"})
    clear_padding(decay.sequences, call.result(name), call.device);
}

const Register<serve_forward> kForward("ssd_forward");
const Register<serve_backward> kBackward("ssd_backward");

}  // namespace
}  // namespace jax_ssm::ssd
