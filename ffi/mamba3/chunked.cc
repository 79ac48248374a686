// The handlers of the chunked kernels. jax_ssm/_ops/mamba3_scan/cuda.py lists the buffers.
#include "mamba3/chunked.h"

#include "common/call.h"

namespace jax_ssm::mamba3 {
namespace {

// What both passes share. The forward pass writes `saved`, and the backward pass reads it.
Params params_of(const Call& call, Buffer (Call::*saved)(std::string_view) const) {
  const Buffer x = call.operand("x"), B = call.operand("B"), frequency = call.operand("frequency");
  return {.sequences = sequences_of(call),
          .extents = {.heads = x.dim(2),
                      .groups = B.dim(3),
                      .rank = x.dim(3),
                      .p = x.dim(4),
                      .n = B.dim(4),
                      .angles = frequency.dim(2),
                      .places = kRows / x.dim(3),
                      .p_slices = ceil_div(x.dim(4), kRows),
                      .parts = ceil_div(B.dim(4), kRows * slices_at_once(size_of(x.dtype))),
                      .rotated_slices = ceil_div(frequency.dim(2), kPairs)},
          .dtype = x.dtype,
          .log_decay = call.operand("log_decay").as<float>(),
          .dt = call.operand("dt").as<float>(),
          .now = call.operand("now").as<float>(),
          .later = call.operand("later").as<float>(),
          .frequency = frequency.as<float>(),
          .skip = call.operand("D").as<float>(),
          .inputs = x.vectors(),
          .factors = {B.vectors(), call.operand("C").vectors()},
          .biases = {call.operand("B_bias").vectors(), call.operand("C_bias").vectors()},
          .weights = static_cast<Weights*>((call.*saved)("weights").vectors()),
          .angles = (call.*saved)("angles").vectors(),
          .checkpoints = (call.*saved)("checkpoints").vectors()};
}

void serve_forward(const Call& call) {
  Params params = params_of(call, &Call::result);
  params.initial = {call.operand("state").vectors()};
  params.outputs = call.result("y").vectors();
  params.final = {call.result("state").vectors()};
  compute_weights(params, call.device);
  chunk_scan(params, call.device);
  clear_padding(params.sequences, call.result("y"), call.device);
}

void serve_backward(const Call& call) {
  Params params = params_of(call, &Call::operand);
  params.initial = {call.operand("d_state").vectors()};
  params.final = {call.result("d_state").vectors()};
  params.outputs = call.result("d_x").vectors();
  params.d_outputs = call.operand("d_y").vectors();
  params.slopes = call.result("slopes").as<Slopes>();
  params.angle_slopes = static_cast<AngleSlopes*>(call.result("angle_slopes").vectors());
  for (int side = 0; side < 2; ++side) {
    params.d_factors_by_head[side] = call.result(side ? "d_queries" : "d_keys").vectors();
    params.d_factors[side] = call.result(side ? "d_C" : "d_B").vectors();
    params.d_biases[side] = call.result(side ? "d_C_bias" : "d_B_bias").as<float>();
  }
  params.d_log_decay = call.result("d_log_decay").as<float>();
  params.d_dt = call.result("d_dt").as<float>();
  params.d_now = call.result("d_now").as<float>();
  params.d_later = call.result("d_later").as<float>();
  params.d_frequency = call.result("d_frequency").as<float>();
  params.d_skip = call.result("d_D").as<float>();
  chunk_gradients(params, call.device);
  compute_weight_gradients(params, call.device);
  sum_factor_gradients(params, call.device);
  for (const char* name : {"d_x", "d_B", "d_C", "d_log_decay", "d_dt", "d_now", "d_later", "d_frequency"})
    clear_padding(params.sequences, call.result(name), call.device);
}

const Register<serve_forward> kForward("mamba3_scan_forward");
const Register<serve_backward> kBackward("mamba3_scan_backward");

}  // namespace
}  // namespace jax_ssm::mamba3
