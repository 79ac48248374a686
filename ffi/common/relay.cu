#include "common/relay.h"

#include "common/dtype.h"
#include "common/launch.cuh"

namespace jax_ssm {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) clear_relay_kernel(const Relay relay) {
  if (const int64_t leg = int64_t{blockIdx.x} * kThreads + threadIdx.x; leg < relay.legs) relay.ready[leg] = 0;
}

}  // namespace

void clear(const Relay& relay, const Device& device) {
  if (relay) launch(clear_relay_kernel, {ceil_div(relay.legs, kThreads), kThreads}, device, relay);
}

}  // namespace jax_ssm
