// The handlers of the chunked kernels. jax_ssm/_ops/delta/chunked.py lists the buffers.
#include "delta/chunked.h"

#include <stdexcept>

#include "common/call.h"

namespace jax_ssm::delta {
namespace {

// Writes each chunk's Factors and Inverse, and the queue. Returns the parameters of a launch that has no scans yet.
ScanParams prepare(const Call& call) {
  const Buffer x = call.operand("x"), keys = call.operand("k"), key_scales = call.operand("k_scales");
  if (x.dim(2) >= 1 << 21) throw std::length_error("v has 2^21 heads or more");
  const Problem problem = {.sequences = sequences_of(call),
                           .extents = extents_of(call, keys),
                           .dtype = x.dtype,
                           .normalize = call.flag("normalize") && !key_scales,
                           .scale = call.real("scale"),
                           .queries = call.operand("q").vectors(),
                           .keys = keys.vectors(),
                           .factors = static_cast<Factors*>(call.result("factors").vectors()),
                           .inverses = call.result("inverses").vectors()};
  invert({.problem = problem,
          .log_decay = call.operand("log_decay").floats(),
          .beta = call.operand("beta").floats(),
          .query_scales = call.operand("q_scales").as<float>(),
          .key_scales = key_scales.as<float>()},
         call.device);
  const ScanParams params = {.problem = problem, .queue = call.result("queue").as<int>()};
  queue_sequences(params, call.device);
  return params;
}

void chunk_scan(const ScanParams& params, const Device& device) {
  const bool staged = device.hopper && size_of(params.problem.dtype) == 2 && params.problem.extents.n_slices() <= 2;
  staged ? staged_chunk_scan(params, device) : streamed_chunk_scan(params, device);
}

void serve_forward(const Call& call) {
  const Buffer y = call.result("y");
  ScanParams params = prepare(call);
  params.first = {.yield = y ? Yield::kOutputs : Yield::kResiduals,
                  .inputs = call.operand("x").vectors(),
                  .outputs = y.vectors(),
                  .initial = call.operand("state").floats(),
                  .final = call.result("state").floats()};
  chunk_scan(params, call.device);
  clear_padding(params.problem.sequences, y, call.device);
}

// The gradients of q, k, beta and log_decay.
void sum_over_channels(const Call& call, const ScanParams& params) {
  const Problem& problem = params.problem;
  const Scan &backward = params.first, &forward = params.second;
  gradients({.sequences = problem.sequences,
             .extents = problem.extents,
             .dtype = problem.dtype,
             .normalize = call.flag("normalize"),
             .scale = problem.scale,
             .factors = problem.factors,
             .queries = problem.queries,
             .keys = problem.keys,
             .d_outputs = backward.inputs,
             .residuals = forward.outputs,
             .d_updates = backward.outputs,
             .states = forward.checkpoints,
             .d_states = backward.checkpoints,
             .d_queries = call.result("d_q").vectors(),
             .d_keys = call.result("d_k").vectors(),
             .d_beta = call.result("d_beta").floats(),
             .d_log_decay = call.result("d_log_decay").floats()},
            call.device);
}

void serve_backward(const Call& call) {
  const Buffer states = call.result("states");
  ScanParams params = prepare(call);
  params.first = {.yield = Yield::kGradients,  // the slower scan starts first
                  .inputs = call.operand("d_y").vectors(),
                  .outputs = call.result("d_x").vectors(),
                  .checkpoints = call.result("d_states").vectors(),
                  .initial = call.operand("d_state").floats(),
                  .final = call.result("d_state").floats()};
  if (states) {
    params.second = {.yield = Yield::kResiduals,
                     .inputs = call.operand("x").vectors(),
                     .outputs = call.result("residuals").vectors(),
                     .checkpoints = states.vectors(),
                     .initial = call.operand("state").floats()};
  }
  chunk_scan(params, call.device);
  if (states) sum_over_channels(call, params);
  finish_value_gradients({params.problem, params.first.outputs}, call.device);
  for (const char* name : {"d_x", "d_q", "d_k", "d_beta", "d_log_decay"}) {
    clear_padding(params.problem.sequences, call.result(name), call.device);
  }
}

const Register<serve_forward> kForward("delta_forward");
const Register<serve_backward> kBackward("delta_backward");

}  // namespace
}  // namespace jax_ssm::delta
