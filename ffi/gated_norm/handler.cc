#include "common/call.h"
#include "gated_norm/params.h"

namespace jax_ssm::gated_norm {
namespace {

Inputs inputs_of(const Call& call, int parts) {
  const Buffer x = call.operand("x");
  return {.shape = {.batch = x.dim(0), .rows = x.dim(1), .groups = x.dim(2), .width = x.dim(3), .parts = parts},
          .epsilon = call.real("epsilon"),
          .norm_before_gate = call.flag("norm_before_gate"),
          .x = x.floats(),
          .z = call.operand("z").floats(),
          .scale = call.operand("scale").floats()};
}

void serve_forward(const Call& call) {
  forward({.in = inputs_of(call, call.integer("parts")), .y = call.result("y").floats()}, call.device);
}

void serve_backward(const Call& call) {
  const Buffer d_scale = call.result("d_scale");
  backward({.in = inputs_of(call, d_scale.dim(1)),
            .d_y = call.operand("d_y").floats(),
            .d_x = call.result("d_x").floats(),
            .d_z = call.result("d_z").floats(),
            .d_scale = d_scale.floats(),
            .y = call.result("y").floats()},
           call.device);
}

const Register<serve_forward> kForward("gated_norm_forward");
const Register<serve_backward> kBackward("gated_norm_backward");

}  // namespace
}  // namespace jax_ssm::gated_norm
