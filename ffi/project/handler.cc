#include <string>

#include "common/call.h"
#include "project/params.h"

namespace jax_ssm::project {

void serve(const Call& call, Pdl pdl, int prefetch_bytes) {
  const Buffer x = call.operand("x");
  const int k = call.operand("kernel0").dim(0);
  Params params = {.rows = static_cast<int>(x.size() / k),
                   .k = k,
                   .x = x.floats(),
                   .gate = call.operand("gate").floats(),
                   .scale = call.operand("scale").floats(),
                   .groups = static_cast<int>(call.integer("groups")),
                   .epsilon = call.real("epsilon"),
                   .offset = call.real("offset"),
                   .prepared = call.result("prepared").floats(),
                   .exchange = call.result("exchange").as<uint32_t>(),
                   .multiplier = call.real("multiplier"),
                   .residual = call.operand("residual").floats(),
                   .rounding = call.flag("to_bfloat16")  ? DType::kBfloat16
                               : call.flag("to_float16") ? DType::kFloat16
                                                         : DType::kFloat32,
                   .pdl = pdl,
                   .prefetch_bytes = prefetch_bytes};
  for (; params.count < kMaxMatrices; ++params.count) {
    const std::string suffix = std::to_string(params.count);
    const Buffer kernel = call.operand("kernel" + suffix);
    if (!kernel) break;
    params.matrices[params.count] = {.kernel = kernel.floats(),
                                     .bias = call.operand("bias" + suffix).floats(),
                                     .y = call.result("y" + suffix).floats(),
                                     .columns = kernel.dim(1)};
  }
  forward(params, call.device);
}

namespace {

void handle(const Call& call) { serve(call, {}); }

// A gated MLP. Its second projection starts to read its matrix before the first has ended.
void mlp(const Call& call) {
  const Buffer gate = call.result("gate"), up = call.result("up");
  const bool overlaps = call.device.hopper;
  serve(call.part("in_", {{"y0", gate}, {"y1", up}}),
        {.launches_dependents = overlaps, .leaves_room = overlaps && call.result("out_prepared")});
  serve(call.part("out_", {{"x", up}, {"gate", gate}, {"y0", call.result("y")}}), {.starts_early = overlaps});
}

const Register<handle> kForward("project_forward");
const Register<mlp> kMlp("project_mlp");

}  // namespace
}  // namespace jax_ssm::project
