// A Gated DeltaNet layer's three decoding kernels in one call, where each can start before the previous one has ended.
#include "common/call.h"
#include "delta_step/mixer.h"
#include "project/params.h"

namespace jax_ssm::delta_step {
namespace {

void layer(const Call& call) {
  const Buffer x = call.result("x"), k = call.result("k"), q = call.result("q"), z = call.result("z");
  const Buffer a = call.result("a"), b = call.result("b"), mixed = call.result("mixed");
  const bool overlaps = call.device.hopper;
  project::serve_first(call, {"x", "k", "q", "z", "a", "b"});
  serve(call.part("", {{"x", x}, {"k", k}, {"q", q}, {"z", z}, {"a", a}, {"b", b}, {"y", mixed}}),
        {.starts_early = overlaps, .launches_dependents = overlaps});
  project::serve_last(call, "mixed");
}

const Register<layer> kLayer("delta_step_layer");

}  // namespace
}  // namespace jax_ssm::delta_step
