#include "common/call.h"
#include "dispatch/params.h"

namespace jax_ssm::dispatching {
namespace {

Params params_of(const Call& call, const Buffer& by_token, const Buffer& by_row) {
  const Buffer places = call.operand("places");
  return {.tokens = places.dim(0),
          .top_k = places.dim(1),
          .width = by_token.dim(1),
          .places = places.as<int>(),
          .by_token = by_token.floats(),
          .by_row = by_row.floats()};
}

void serve_forward(const Call& call) { to_rows(params_of(call, call.operand("x"), call.result("y")), call.device); }
void serve_combine(const Call& call) { to_tokens(params_of(call, call.result("y"), call.operand("x")), call.device); }

const Register<serve_forward> kForward("dispatch_forward");
const Register<serve_combine> kCombine("dispatch_combine");

}  // namespace
}  // namespace jax_ssm::dispatching
