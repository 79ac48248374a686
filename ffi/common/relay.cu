#include "common/relay.h"

#include "common/dtype.h"
#include "common/launch.cuh"

namespace jax_ssm {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) clear_relay_kernel(const Relay relay) {
  if (const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < relay.flags) relay.ready[i] = 0;
}

}  // namespace

void clear(const Relay& relay, const Device& device) {
  if (relay) launch(clear_relay_kernel, {ceil_div(relay.flags, kThreads), kThreads}, device, relay);
}

}  // namespace jax_ssm
