#include <string>

#include "common/call.h"
#include "project/params.h"

namespace jax_ssm::project {
namespace {

void handle(const Call& call) {
  const Buffer x = call.operand("x");
  Params params = {.rows = x.dim(0),
                   .k = x.dim(1),
                   .x = x.floats(),
                   .gate = call.operand("gate").floats(),
                   .scale = call.operand("scale").floats(),
                   .groups = static_cast<int>(call.integer("groups")),
                   .epsilon = call.real("epsilon"),
                   .residual = call.operand("residual").floats(),
                   .rounding = call.flag("to_bfloat16")  ? DType::kBfloat16
                               : call.flag("to_float16") ? DType::kFloat16
                                                         : DType::kFloat32};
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

const Register<handle> kForward("project_forward");

}  // namespace
}  // namespace jax_ssm::project
