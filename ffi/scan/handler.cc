#include <algorithm>
#include <array>

#include "common/call.h"
#include "scan/params.h"

namespace jax_ssm::scan {
namespace {

Weights weights_of(const Buffer& buffer) {
  return {.values = buffer.floats(), .groups = buffer.rank() == 2 ? 0 : buffer.rank() == 3 ? 1 : buffer.dim(2)};
}

Inputs inputs_of(const Call& call) {
  const Buffer A = call.operand("A");
  const Weights B = weights_of(call.operand("B")), C = weights_of(call.operand("C"));
  return {.sequences = sequences_of(call),
          .channels = A.dim(0),
          .state_size = A.dim(1),
          .groups = std::max({1, B.groups, C.groups}),
          .step_size = step_size_of(call),
          .x = call.operand("x").floats(),
          .dt = call.operand("dt").floats(),
          .z = call.operand("z").floats(),
          .A = A.floats(),
          .B = B,
          .C = C,
          .D = call.operand("D").floats(),
          .dt_bias = call.operand("dt_bias").floats()};
}

bool is_aligned(const Floats& array) { return reinterpret_cast<uintptr_t>(array.data) % 16 == 0; }

// `further` are the pass's own arrays of shape [token, d].
template <typename... Arrays>
Plan plan_of(const Call& call, const Inputs& in, const Arrays&... further) {
  const int width = in.channels / in.groups;
  const auto moves_whole = [&](const Weights& weights) {
    return weights.constant() ||
           (is_aligned(weights.values) && in.state_size * size_of(weights.values.dtype) % 16 == 0);
  };
  return {
      .tiles = in.groups * ceil_div(width, kTile),
      .time_split_size = static_cast<int>(call.integer("time_split_size")),
      .longest_whole = static_cast<int>(call.integer("longest_whole")),
      .column = 0,
      .aligned_tokens = width % 8 == 0 && std::ranges::all_of(std::array{in.x, in.dt, in.z, further...}, is_aligned),
      .aligned_weights = moves_whole(in.B) && moves_whole(in.C),
      .queue = call.result("queue").as<int>()};
}

Carry carry_of(const Call& call, std::string_view name) {
  return {.from = call.operand(name).floats(),
          .to = call.result(name).floats(),
          .starts = call.result("starts").as<float>(),
          .decays = call.result("decays").as<float>()};
}

Checkpoints checkpoints_of(const Buffer& buffer) {
  return {.states = buffer.as<float>(), .width = buffer ? buffer.dim(-1) : 0};
}

void serve_step(const Call& call) {
  const Buffer y = call.result("y");
  const StepParams params = {.in = inputs_of(call),
                             .from = call.operand("state").floats(),
                             .to = call.result("state").floats(),
                             .y = y.floats()};
  step(params, call.device);
  clear_padding(params.in.sequences, y, call.device);
}

void serve_forward(const Call& call) {
  const Inputs in = inputs_of(call);
  const Buffer y = call.result("y"), checkpoints = call.result("checkpoints"), chain = call.result("chain_flags");
  ForwardParams params = {.in = in,
                          .plan = plan_of(call, in, y.floats()),
                          .carry = carry_of(call, "state"),
                          .chain = {chain.as<int>(), chain.size(), call.device.multiprocessors},
                          .checkpoints = checkpoints_of(checkpoints),
                          .y = y.floats(),
                          .sums = call.result("sums").as<float>()};
  const bool only_state = !y && !checkpoints;
  queue_time_splits(in, params.plan, call.device);
  for (; params.plan.column < in.state_size; params.plan.column += kSlice) {
    if (params.carry.starts && !chain) carry_forward({in, params.plan, params.carry, {}, only_state}, call.device);
    if (!only_state) forward(params, call.device);
  }
  clear_padding(in.sequences, y, call.device);
}

void serve_backward(const Call& call) {
  const Inputs in = inputs_of(call);
  const Floats d_y = call.operand("d_y").floats();
  const Buffer d_x = call.result("d_x"), d_dt = call.result("d_dt"), d_z = call.result("d_z");
  const Buffer checkpoints = call.operand("checkpoints"), chain = call.result("chain_flags");
  BackwardParams params = {.in = in,
                           .plan = plan_of(call, in, d_y, d_x.floats(), d_dt.floats(), d_z.floats()),
                           .carry = carry_of(call, "d_state"),
                           .chain = {chain.as<int>(), chain.size(), call.device.multiprocessors},
                           .checkpoints = checkpoints_of(checkpoints),
                           .d_y = d_y,
                           .d_x = d_x.floats(),
                           .d_dt = d_dt.floats(),
                           .d_z = d_z.floats(),
                           .d_B = call.result("d_B").floats(),
                           .d_C = call.result("d_C").floats(),
                           .d_A = call.result("d_A").as<float>(),
                           .d_D = call.result("d_D").as<float>(),
                           .d_dt_bias = call.result("d_dt_bias").as<float>(),
                           .d_weights = call.result("d_weights").as<float>(),
                           .sums = call.result("sums").as<float>()};
  const bool only_state = !checkpoints;
  queue_time_splits(in, params.plan, call.device);
  for (; params.plan.column < in.state_size; params.plan.column += kSlice) {
    if (params.carry.starts && !chain) carry_backward({in, params.plan, params.carry, d_y, only_state}, call.device);
    if (!only_state) backward(params, call.device);
  }
  for (const Buffer& gradient : {d_x, d_dt, d_z}) clear_padding(in.sequences, gradient, call.device);
}

const Register<serve_step> kStep("scan_step");
const Register<serve_forward> kForward("scan_forward");
const Register<serve_backward> kBackward("scan_backward");

}  // namespace
}  // namespace jax_ssm::scan
