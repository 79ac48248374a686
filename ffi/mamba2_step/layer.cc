// A Mamba-2 layer's three decoding kernels in one call, where each can start before the previous one has ended.
#include "mamba2_step/mixer.h"

#include "common/call.h"
#include "project/params.h"

namespace jax_ssm {
namespace {

constexpr int kPrefetchBytes = 6 << 20;  // of the output matrix, while the mixer runs; more is slower

void step(const Call& call) {
  const Buffer z = call.result("z"), x = call.result("x"), B = call.result("B"), C = call.result("C");
  const Buffer dt = call.result("dt"), mixed = call.result("mixed");
  const bool overlaps = call.device.hopper;
  project::serve(call.part("in_", {{"y0", z}, {"y1", x}, {"y2", B}, {"y3", C}, {"y4", dt}}),
                 {.launches_dependents = overlaps});
  mixer::serve(call.part("", {{"x", x}, {"B", B}, {"C", C}, {"dt", dt}, {"y", mixed}}),
               {.starts_early = overlaps, .launches_dependents = overlaps});
  project::serve(call.part("out_", {{"x", mixed}, {"gate", z}, {"y0", call.result("y")}}), {.starts_early = overlaps},
                 kPrefetchBytes);
}

const Register<step> kStep("mamba2_step_layer");

}  // namespace
}  // namespace jax_ssm
