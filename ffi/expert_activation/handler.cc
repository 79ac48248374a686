#include "common/call.h"
#include "expert_activation/params.h"

namespace jax_ssm::expert_activation {
namespace {

void serve_with(const Call& call, const Buffer& y) {
  serve({.rows = y.dim(0),
         .hidden = y.dim(1),
         .gated = call.flag("gated"),
         .places = call.operand("places").as<int>(),
         .weights = call.operand("weights").as<float>(),
         .x = call.operand("x").floats(),
         .y = y.floats(),
         .d_x = call.result("d_x").floats(),
         .d_weights = call.result("d_weights").as<float>()},
        call.device);
}

void serve_forward(const Call& call) { serve_with(call, call.result("y")); }
void serve_backward(const Call& call) { serve_with(call, call.operand("d_y")); }

const Register<serve_forward> kForward("expert_activation_forward");
const Register<serve_backward> kBackward("expert_activation_backward");

}  // namespace
}  // namespace jax_ssm::expert_activation
