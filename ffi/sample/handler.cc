#include "common/call.h"
#include "sample/params.h"

namespace jax_ssm::sample {
namespace {

void serve_forward(const Call& call) {
  const Buffer logits = call.operand("logits"), counts = call.operand("counts"), ranges = call.result("ranges");
  forward({.rows = logits.dim(0),
           .vocabulary = logits.dim(1),
           .count_rows = counts ? counts.dim(0) : 0,
           .parts = ranges.dim(1),
           .part_size = static_cast<int>(call.integer("part_size")),
           .overlaps = call.device.hopper,
           .logits = logits.as<float>(),
           .settings = call.operand("settings").as<Settings>(),
           .positions = call.operand("positions").as<int>(),
           .given = call.operand("given").as<int>(),
           .counts = counts.as<int>(),
           .slots = call.operand("slots").as<int>(),
           .penalized = call.result("penalized").as<float>(),
           .ranges = ranges.data,
           .tokens = call.result("tokens").as<int>(),
           .logprobs = call.result("logprobs").as<float>(),
           .top_tokens = call.result("top_tokens").as<int>(),
           .top_logprobs = call.result("top_logprobs").as<float>()},
          call.device);
}

const Register<serve_forward> kForward("sample_forward");

}  // namespace
}  // namespace jax_ssm::sample
