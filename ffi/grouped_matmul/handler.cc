#include "common/call.h"
#include "grouped_matmul/params.h"

namespace jax_ssm::grouped_matmul {
namespace {

void serve(const Call& call, Kind kind, const Buffer& other) {
  const Buffer x = call.operand("x"), sizes = call.operand("group_sizes");
  const Buffer out = call.result("out"), queue = call.result("queue");
  const Params params = {.kind = kind,
                         .dtype = x.dtype,
                         .rows = x.dim(0),
                         .groups = sizes.dim(0),
                         .x_width = x.dim(1),
                         .out_width = out.dim(-1),
                         .x = x.data,
                         .other = other.data,
                         .out = out.data,
                         .group_sizes = sizes.as<int>(),
                         .queue = static_cast<Queue*>(queue.vectors()),
                         .most_ranges = queue.dim(0) - 1};
  const auto address = [](const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); };
  const bool aligned =
      (params.x_width | params.out_width) % 8 == 0 && (address(x) | address(other) | address(out)) % 16 == 0;
  if (!call.device.hopper || x.dtype == DType::kFloat32 || !aligned) return multiply_sm80(params, call.device);
  (kind == Kind::kWeightsGradient ? weights_gradient_sm90 : product_sm90)(params, call.device);
}

void serve_product(const Call& call) {
  serve(call, call.flag("transposed") ? Kind::kTransposedProduct : Kind::kProduct, call.operand("weights"));
}

void serve_weights_gradient(const Call& call) { serve(call, Kind::kWeightsGradient, call.operand("d_y")); }

const Register<serve_product> kProduct("grouped_matmul_product");
const Register<serve_weights_gradient> kWeightsGradient("grouped_matmul_weights_gradient");

}  // namespace
}  // namespace jax_ssm::grouped_matmul
