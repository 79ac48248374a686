#include <string>

#include "add_norm/params.h"
#include "common/call.h"

namespace jax_ssm::add_norm {
namespace {

Constants constants_of(const Call& call, const Buffer& normed, int parts) {
  return {
      .shape = {.batch = normed.dim(0), .rows = normed.dim(1), .groups = 1, .width = normed.dim(-1), .parts = parts},
      .scale = call.operand("scale").floats(),
      .offset = call.real("offset"),
      .least = call.real("least"),
      .multiplier = call.real("multiplier")};
}

void serve_forward(const Call& call) {
  const Buffer normed = call.result("normed");
  forward({.in = constants_of(call, normed, call.integer("parts")),
           .epsilon = call.real("epsilon"),
           .x = call.operand("x").floats(),
           .y = call.operand("y").floats(),
           .total = call.result("total").floats(),
           .normed = normed.floats(),
           .factor = call.result("factor").as<float>()},
          call.device);
}

void serve_backward(const Call& call) {
  const Buffer normed = call.operand("normed"), d_scale = call.result("d_scale");
  BackwardParams params = {.in = constants_of(call, normed, d_scale.dim(1)),
                           .normed = normed.floats(),
                           .factor = call.operand("factor").as<float>(),
                           .d_total = call.operand("d_total").floats(),
                           .d_factor = call.operand("d_factor").as<float>(),
                           .d_x = call.result("d_x").floats(),
                           .d_y = call.result("d_y").floats(),
                           .d_scale = d_scale.floats()};
  for (int i = 0; i < kMostTerms; ++i) params.d_normed[i] = call.operand("d_normed" + std::to_string(i)).floats();
  backward(params, call.device);
}

const Register<serve_forward> kForward("add_norm_forward");
const Register<serve_backward> kBackward("add_norm_backward");

}  // namespace
}  // namespace jax_ssm::add_norm
