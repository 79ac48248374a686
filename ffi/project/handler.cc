#include <algorithm>
#include <string>

#include "common/call.h"
#include "project/params.h"

namespace jax_ssm::project {
namespace {

Params params_of(const Call& call, Pdl pdl) {
  const Buffer x = call.operand("x"), partials = call.result("partials");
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
                   .partials = partials.as<float>(),
                   .partial_count = partials ? partials.dim(0) : 0,
                   .multiplier = call.real("multiplier"),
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
  return params;
}

}  // namespace

void serve(const Call& call, Pdl pdl) { forward(params_of(call, pdl), call.device); }

void serve_first(const Call& call, std::initializer_list<std::string_view> outputs, bool leaves_room) {
  constexpr std::string_view kNames[kMaxMatrices] = {"y0", "y1", "y2", "y3", "y4", "y5", "y6", "y7"};
  Call::Buffers buffers;
  for (const std::string_view output : outputs) buffers.emplace(kNames[buffers.size()], call.result(output));
  const bool overlaps = call.device.hopper;
  serve(call.part("in_", buffers), {.launches_dependents = overlaps, .leaves_room = overlaps && leaves_room});
}

void serve_last(const Call& call, std::string_view input, std::string_view gate, int prefetch_bytes) {
  const Call::Buffers buffers = {
      {"x", call.result(input)}, {"gate", gate.empty() ? Buffer{} : call.result(gate)}, {"y0", call.result("y")}};
  Params params = params_of(call.part("out_", buffers), {.starts_early = call.device.hopper});
  params.prefetch_bytes = prefetch_bytes;
  params.upcoming = start_of(call.operand("out_upcoming"));
  forward(params, call.device);
}

namespace {

void handle(const Call& call) { serve(call, {}); }

// A gated MLP. Its second projection starts to read its matrix before the first has ended.
void mlp(const Call& call) {
  serve_first(call, {"gate", "up"}, /*leaves_room=*/bool{call.result("out_prepared")});
  serve_last(call, "up", "gate");
}

const Register<handle> kForward("project_forward");
const Register<mlp> kMlp("project_mlp");

}  // namespace
}  // namespace jax_ssm::project
