#include <climits>
#include <stdexcept>

#include "common/call.h"
#include "route/params.h"

namespace jax_ssm::route {
namespace {

void serve_forward(const Call& call) {
  const Buffer logits = call.operand("logits"), places = call.result("places"), counts = call.result("counts");
  if (places.size() > INT_MAX / 2) throw std::length_error("route: tokens * top_k is 2^30 or more; split the batch");
  forward({.rule = Rule::of(call, logits.dim(1)),
           .tokens = logits.dim(0),
           .blocks = counts.dim(0),
           .logits = logits.as<float>(),
           .real = call.operand("real").as<bool>(),
           .experts = call.result("experts").as<int>(),
           .weights = call.result("weights").as<float>(),
           .places = places.as<int>(),
           .sizes = call.result("sizes").as<int>(),
           .counts = counts.as<int>()},
          call.device);
}

void serve_backward(const Call& call) {
  const Buffer logits = call.operand("logits");
  backward({.rule = Rule::of(call, logits.dim(1)),
            .tokens = logits.dim(0),
            .logits = logits.as<float>(),
            .experts = call.operand("experts").as<int>(),
            .d_weights = call.operand("d_weights").as<float>(),
            .d_logits = call.result("d_logits").as<float>()},
           call.device);
}

const Register<serve_forward> kForward("route_forward");
const Register<serve_backward> kBackward("route_backward");

}  // namespace
}  // namespace jax_ssm::route
