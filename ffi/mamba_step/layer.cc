// A Mamba-1 layer's four decoding kernels in one call, where each can start before the previous one has ended.
#include "common/call.h"
#include "mamba_step/params.h"
#include "project/params.h"

namespace jax_ssm::mamba_step {
namespace {

Params params_of(const Call& call) {
  const Buffer taps = call.operand("conv_kernel"), dt_proj = call.operand("dt_proj"), A_log = call.operand("A_log");
  const Buffer partials = call.result("partials");
  return {
      .conv = {.sequences = sequences_of(call),
               .width = taps.dim(0),
               .channels = taps.dim(1),
               .stride = taps.dim(1),
               .silu = true,
               .x = call.operand("x").floats(),
               .weight = taps.floats(),
               .bias = call.operand("conv_bias").floats(),
               .state = call.result("conv_state").floats()},
      .rank = dt_proj.dim(0),
      .state_size = A_log.dim(1),
      .tile = static_cast<int>(call.integer("tile")),
      .tiles = partials.dim(1),
      .step_size = step_size_of(call),
      .normalizes = call.flag("normalizes"),
      .epsilon = call.real("epsilon"),
      .scales = {call.operand("dt_scale").floats(), call.operand("B_scale").floats(), call.operand("C_scale").floats()},
      .x_proj = call.operand("x_proj").floats(),
      .dt_proj = dt_proj.floats(),
      .A_log = A_log.floats(),
      .D = call.operand("D").floats(),
      .dt_bias = call.operand("dt_bias").floats(),
      .z = call.result("z").floats(),
      .state = call.result("state").floats(),
      .convolved = call.result("convolved").floats(),
      .partials = partials.as<float>(),
      .y = call.result("mixed").floats()};
}

void layer(const Call& call) {
  project::serve_first(call, {"x", "z"}, /*leaves_room=*/true);
  mix(params_of(call.part("", {{"x", call.result("x")}})), call.device);
  project::serve_last(call, "mixed");
}

const Register<layer> kLayer("mamba_step_layer");

}  // namespace
}  // namespace jax_ssm::mamba_step
