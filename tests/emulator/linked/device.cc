// Stands in for ffi/common/device.cc, and for the few functions of the CUDA runtime that launchers call.
#include "common/device.h"

#include <cstdlib>
#include <cstring>
#include <set>
#include <stdexcept>

namespace jax_ssm {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error("a call of the CUDA runtime failed");
}

// Each number of multiprocessors is a card of its own, and serves as its ordinal.
int current_ordinal() {
  const char* multiprocessors = std::getenv("JAX_SSM_EMULATED_MULTIPROCESSORS");
  return multiprocessors ? std::atoi(multiprocessors) : 4;
}

Device current_device(cudaStream_t stream, bool portable) {
  return {.stream = stream,
          .ordinal = current_ordinal(),
          .multiprocessors = current_ordinal(),
          .shared_bytes = portable ? kPortableSharedBytes : 227 * 1024,
          .hopper = !portable,
          .clusters = false};
}

void load_kernel(const void* kernel, int, const Device& device) {
  static std::set<const void*> loaded;
  if (device.loads_only) loaded.insert(kernel);
  if (!loaded.contains(kernel)) throw std::logic_error("the initialize stage did not load this kernel");
}

}  // namespace jax_ssm

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  if (bytes) std::memmove(target, source, bytes);
  return cudaSuccess;
}
