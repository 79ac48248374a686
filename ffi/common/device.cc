#include "common/device.h"

#include <mutex>
#include <set>
#include <stdexcept>
#include <tuple>

namespace jax_ssm {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;  // a kernel must opt in to more

std::mutex loads_mutex;
std::set<std::tuple<const void*, int, bool>> loaded;  // kernel, card, and whether it has opted in
Loads loads;

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not inherit it
  throw std::runtime_error(cudaGetErrorString(status));
}

int current_ordinal() {
  int ordinal;
  return cudaGetDevice(&ordinal) == cudaSuccess ? ordinal : cudaInvalidDeviceId;
}

Device current_device(cudaStream_t stream, bool portable) {
  int ordinal;
  check(cudaGetDevice(&ordinal));
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, ordinal));
    return value;
  };
#ifdef JAX_SSM_BUILT_FOR_HOPPER
  const bool hopper = attribute(cudaDevAttrComputeCapabilityMajor) == 9;
#else
  const bool hopper = false;
#endif
  return {.stream = stream,
          .ordinal = ordinal,
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = portable ? kPortableSharedBytes : attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .hopper = hopper && !portable,
          .clusters = hopper && !portable};
}

void load_kernel(const void* kernel, int shared_bytes, const Device& device) {
  const bool opts_in = shared_bytes > kDefaultSharedBytes;
  const std::tuple key(kernel, device.ordinal, opts_in);
  if (const std::lock_guard lock(loads_mutex); loaded.contains(key)) return;

  // Loading may wait for the card, so the lock is not held: another card's thread must be free to go on.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));  // NVIDIA's documented way to force a lazy load
  if (opts_in) {
    const int limit = current_device(device.stream, false).shared_bytes;  // the card's own, which serves every launch
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  }
  const std::lock_guard lock(loads_mutex);
  if (loaded.insert(key).second) ++(device.loads_only ? loads.ahead : loads.late);
}

Loads count_loads() {
  const std::lock_guard lock(loads_mutex);
  return loads;
}

}  // namespace jax_ssm
