#include <stdexcept>

#include "common/call.h"
#include "conv/params.h"

namespace jax_ssm::conv {
namespace {

constexpr int kFewTokens = 4;  // up to here, most of a chunk would be wasted

Inputs inputs_of(const Call& call) {
  const Buffer x = call.operand("x"), weight = call.operand("weight");
  if (x.dim(2) >= 1 << 30) throw std::length_error("x has 2^30 columns or more");
  return {.sequences = sequences_of(call),
          .width = weight.dim(0),
          .channels = weight.dim(1),
          .stride = x.dim(2),
          .silu = call.flag("silu"),
          .x = {x.as<char>() + call.integer("start") * size_of(x.dtype), x.dtype},
          .weight = weight.floats(),
          .bias = call.operand("bias").floats(),
          .state = call.operand("state").floats()};
}

void serve_forward(const Call& call) {
  const Buffer y = call.result("y");
  const ForwardParams params = {.in = inputs_of(call), .y = y.floats(), .state = call.result("state").floats()};
  const Sequences& sequences = params.in.sequences;
  if (!y || sequences.tokens <= kFewTokens || sequences.write_each) return step(params, call.device);
  forward(params, call.device);
}

void serve_backward(const Call& call) {
  const Buffer d_x = call.result("d_x"), d_weight = call.result("d_weight");
  const BackwardParams params = {.in = inputs_of(call),
                                 .d_y = call.operand("d_y").floats(),
                                 .d_final = call.operand("d_state").floats(),
                                 .d_x = d_x.floats(),
                                 .d_state = call.result("d_state").floats(),
                                 .parts = d_x ? d_weight.dim(1) : 1,
                                 .d_weight = d_weight.as<float>(),
                                 .d_bias = call.result("d_bias").as<float>()};
  backward(params, call.device);
}

const Register<serve_forward> kForward("conv_forward");
const Register<serve_backward> kBackward("conv_backward");

}  // namespace
}  // namespace jax_ssm::conv
