// A layer's decoding kernels in one call, where each can start before the previous one has ended.
#include <stdexcept>
#include <string>

#include "common/call.h"
#include "experts_step/params.h"

namespace jax_ssm::experts_step {
namespace {

// An operand that the kernels load sixteen bytes at a time.
Floats vectors(const Call& call, std::string_view name) {
  const Buffer buffer = call.operand(name);
  return {buffer.vectors(), buffer.dtype};
}

float* scratch(const Call& call, std::string_view name) { return static_cast<float*>(call.result(name).vectors()); }

Dense dense(const Call& call, const std::string& name) {
  const Buffer kernel = call.operand(name);
  return {vectors(call, name), kernel ? kernel.dim(1) : 0, scratch(call, name + "_y")};
}

Input input_of(const Call& call) {
  const Buffer normed = call.result("normed");
  return {.tokens = normed.dim(0),
          .width = normed.dim(1),
          .x = vectors(call, "x"),
          .scale = vectors(call, "scale"),
          .epsilon = call.real("epsilon"),
          .offset = call.real("offset"),
          .router = dense(call, "router"),
          .shared_gate = dense(call, "shared_gate"),
          .shared_up = dense(call, "shared_up"),
          .latent = dense(call, "latent_in"),
          .gate_kernel = vectors(call, "gate"),
          .gate = scratch(call, "gate_y"),
          .normed = scratch(call, "normed")};
}

// With a latent width, the routed experts' sum is not yet the output. It goes beside the shared expert's activation
// in "mixed", and the last kernel runs again on those, with `latent_out` as its one expert.
void step(const Call& call) {
  const Input input = input_of(call);
  const Buffer out_kernel = call.operand("out_kernel");
  const route::Rule rule = route::Rule::of(call, input.router.columns);
  const int hidden = out_kernel.dim(1), width = out_kernel.dim(2), shared = input.shared_up.columns;
  if ((input.width | rule.count | hidden | width | shared) % kMultiple) {
    throw std::invalid_argument("experts_step: a size is not a multiple of 8");
  }
  float *activations = scratch(call, "activations"), *mixed = scratch(call, "mixed");
  const int stride = call.result("activations").dim(1);

  run(input, call.device);
  run(Up{.tokens = input.tokens,
         .width = width,
         .hidden = hidden,
         .gated = call.flag("gated"),
         .rule = rule,
         .logits = input.router.y,
         .x = mixed ? input.latent.y : input.normed,
         .kernel = vectors(call, "in_kernel"),
         .y = activations,
         .stride = stride,
         .shared = shared,
         .shared_gate = input.shared_gate.y,
         .shared_up = input.shared_up.y,
         .gate = input.gate,
         .shared_y = mixed ? mixed + width : activations + rule.top_k * hidden,
         .shared_stride = mixed ? width + shared : stride},
      call.device);

  Down last = {.tokens = input.tokens,
               .width = input.width,
               .hidden = hidden,
               .shared = shared,
               .rule = rule,
               .logits = input.router.y,
               .x = activations,
               .kernel = vectors(call, "out_kernel"),
               .shared_kernel = vectors(call, "shared_out"),
               .rounding = call.flag("to_bfloat16")  ? DType::kBfloat16
                           : call.flag("to_float16") ? DType::kFloat16
                                                     : DType::kFloat32,
               .multiplier = call.real("multiplier"),
               .residual = call.operand("residual").floats(),
               .y = call.result("y").floats(),
               .stride = input.width};
  if (mixed) {
    Down routed = last;
    routed.width = width, routed.shared = 0, routed.y = {mixed}, routed.stride = width + shared;
    routed.rounding = DType::kFloat32, routed.multiplier = 1.f, routed.residual = {};
    run(routed, call.device);
    last.hidden = width, last.rule.top_k = 1, last.logits = nullptr;
    last.x = mixed, last.kernel = vectors(call, "latent_out");
  }
  last.upcoming = start_of(call.operand("upcoming"));
  run(last, call.device);
}

const Register<step> kStep("experts_step_layer");

}  // namespace
}  // namespace jax_ssm::experts_step
