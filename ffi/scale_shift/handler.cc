#include "common/call.h"
#include "scale_shift/params.h"

namespace jax_ssm::scale_shift {
namespace {

void serve_forward(const Call& call) {
  const Buffer x = call.operand("x");
  forward({.size = x.size(),
           .x = x.floats(),
           .y = call.result("y").floats(),
           .scale = call.operand("scale").as<float>(),
           .shift = call.operand("shift").as<float>()},
          call.device);
}

const Register<serve_forward> kForward("scale_shift_forward");

}  // namespace
}  // namespace jax_ssm::scale_shift
