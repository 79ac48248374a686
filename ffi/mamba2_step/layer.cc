// A Mamba-2 layer's three decoding kernels in one call, where each can start before the previous one has ended.
#include "mamba2_step/mixer.h"

#include "common/call.h"
#include "project/params.h"

namespace jax_ssm {
namespace {

constexpr int kPrefetchBytes = 3 << 20;  // of the output matrix, while the mixer runs; more is slower

void layer(const Call& call) {
  const bool overlaps = call.device.hopper;
  project::serve_first(call, {"z", "x", "B", "C", "dt"});
  mixer::serve(call.part("", {{"x", call.result("x")},
                              {"B", call.result("B")},
                              {"C", call.result("C")},
                              {"dt", call.result("dt")},
                              {"y", call.result("mixed")}}),
               {.starts_early = overlaps, .launches_dependents = overlaps});
  project::serve_last(call, "mixed", "z", kPrefetchBytes);
}

const Register<layer> kLayer("mamba2_step_layer");

}  // namespace
}  // namespace jax_ssm
