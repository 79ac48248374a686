#include <stdexcept>

#include "common/call.h"
#include "softmax/params.h"

namespace jax_ssm::softmax {
namespace {

void* aligned(const Buffer& buffer) {
  if (reinterpret_cast<uintptr_t>(buffer.data) % 16) throw std::invalid_argument("a buffer is not aligned to 16 bytes");
  return buffer.data;
}

Rows rows_of(const Call& call, const Buffer& array) {
  const Buffer partials = call.result("partials");
  return {.count = static_cast<int>(array.size() / array.dim(-1)),
          .width = array.dim(-1),
          .dtype = array.dtype,
          .parts = partials ? partials.dim(1) : 1,
          .partials = partials.as<float>()};
}

// The mask and the slopes have the rank of x. Neighbouring axes that broadcast alike become one.
Broadcast broadcast_of(const Buffer& x, const Buffer& mask, const Buffer& slopes) {
  Broadcast found = {};
  if (!mask) return found;
  int64_t mask_size = mask.dim(-1);
  uint32_t slopes_size = 1;
  for (int i = x.rank() - 2; i >= 0; --i) {
    const uint32_t extent = x.dim(i);
    if (extent == 1) continue;
    const bool in_mask = mask.dim(i) > 1, in_slopes = slopes && slopes.dim(i) > 1;
    Broadcast::Axis* inner = found.rank ? &found.axes[found.rank - 1] : nullptr;
    if (inner && (inner->mask_stride > 0) == in_mask && (inner->slope_stride > 0) == in_slopes) {
      inner->extent *= extent;
    } else {
      if (found.rank == kMaxAxes) throw std::length_error("x has too many axes");
      found.axes[found.rank++] = {extent, in_slopes ? slopes_size : 0, in_mask ? mask_size : 0};
    }
    if (in_mask) mask_size *= extent;
    if (in_slopes) slopes_size *= extent;
  }
  return found;
}

void serve_forward(const Call& call) {
  const Buffer x = call.operand("x"), mask = call.operand("mask"), slopes = call.operand("slopes");
  forward({.rows = rows_of(call, x),
           .x = aligned(x),
           .y = aligned(call.result("y")),
           .scale = call.real("scale"),
           .mask = {.data = aligned(mask), .dtype = mask.dtype, .step = mask && mask.dim(-1) > 1},
           .slopes = slopes.floats(),
           .broadcast = broadcast_of(x, mask, slopes)},
          call.device);
}

void serve_backward(const Call& call) {
  const Buffer y = call.operand("y");
  backward({.rows = rows_of(call, y),
            .y = aligned(y),
            .d_y = aligned(call.operand("d_y")),
            .d_x = aligned(call.result("d_x")),
            .scale = call.real("scale")},
           call.device);
}

const Register<serve_forward> kForward("softmax_forward");
const Register<serve_backward> kBackward("softmax_backward");

}  // namespace
}  // namespace jax_ssm::softmax
