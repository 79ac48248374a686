#include <string>

#include "common/call.h"
#include "project/params.h"

namespace jax_ssm::project {

void serve(const Call& call, Pdl pdl) {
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
                   .residual = call.operand("residual").floats(),
                   .rounding = call.flag("to_bfloat16")  ? DType::kBfloat16
                               : call.flag("to_float16") ? DType::kFloat16
                                                         : DType::kFloat32,
                   .pdl = pdl};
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

const Register<handle> kForward("project_forward");

}  // namespace
}  // namespace jax_ssm::project
